"""The graph and its deadlines. No clock, I/O or randomness: time is an argument."""
