"""Questions about finished runs: where the time went, and how two runs differ."""
