"""From runs to decisions: sweeps, capacity searches and calibration."""

from dagreplay.own_packages import claim_own_packages

# A sweep's worker processes begin here, and not at a public name.
claim_own_packages()
