"""Reads every supported trace format into the one graph, and writes it back as v2."""
