"""Journals and branch logs, and their lowering to a graph."""
