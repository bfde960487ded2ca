"""Small helps for messages."""


def counted(number: int, noun: str) -> str:
    """As in "1 play" and "1,200 plays"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")
