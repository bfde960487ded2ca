"""Bounds on a graph, set well above real use so that nonsense is refused quickly."""

MAX_TOKENS = 50_000_000
"""In one prompt or one reply."""

MAX_REQUESTS = 20_000_000

MAX_TIME_NS = 4 * 10**18
"""About 126 years: Unix times fit, and so does the sum of two in 64 bits."""

MAX_BLOCKS = 60_000_000
"""Distinct ones, in one input. A small file can ask for many, since some formats give only lengths."""
