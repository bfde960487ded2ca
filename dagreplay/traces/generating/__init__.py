"""Invents plays from a profile, which is a few distributions, and fits a profile to a trace."""
