"""The command line. Each command parses its options and calls one function of the package."""

from dagreplay.own_packages import claim_own_packages

claim_own_packages()
