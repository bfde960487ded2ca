"""Estimates a server file for a model on a GPU, with no measurement of one's own."""
