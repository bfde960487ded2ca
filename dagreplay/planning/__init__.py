"""From runs to decisions: sweeps, capacity searches and calibration."""
