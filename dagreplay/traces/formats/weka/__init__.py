"""Weka plays: recorded Claude Code sessions, lowered to a graph from their times and hash ids."""
