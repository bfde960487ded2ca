"""Time is integer nanoseconds everywhere but in files and options."""

NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000


def ms_to_ns(ms: float) -> int:
    # Whole milliseconds apart: a Unix time in nanoseconds does not fit a float.
    whole = int(ms)
    return whole * NS_PER_MS if whole == ms else whole * NS_PER_MS + round((ms - whole) * NS_PER_MS)


def s_to_ns(seconds: float) -> int:
    whole = int(seconds)
    return whole * NS_PER_S + round((seconds - whole) * NS_PER_S)
