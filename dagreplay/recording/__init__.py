"""Frozen inputs: the journal, the recording proxy, branch logs, and their lowering to a graph."""
