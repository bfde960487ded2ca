"""One module or package for each trace format."""
