"""Small helps for messages."""

from collections.abc import Callable


def counted(number: int, noun: str) -> str:
    """As in "1 play" and "1,200 plays"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def _as_keyword(keyword: str, value: object) -> str:
    return keyword if value is None else f"{keyword}={value}"


_spell: Callable[[str, object], str] = _as_keyword


def spell_options_with(spell: Callable[[str, object], str]) -> None:
    """For a front end whose users write options in another way than as keyword arguments."""
    global _spell
    _spell = spell


def option(keyword: str, value: object = None) -> str:
    """An option, with its value if one is given, as the user would write it."""
    return _spell(keyword, value)
