"""How an option is declared: once, as a field of an attrs class.

Its check, its place in a Python signature, its help, its form on a command line and its entry in a
run's manifest all follow from that field.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs

from graphcore.errors import require_choice
from graphcore.wording import option

_Options = TypeVar("_Options")
Check = Callable[[str, Any], None]
"""Takes the option's name as the user wrote it, and its value."""
TextForm = Literal["value", "text", "repeated", "pairs", "headers", "settings", "axes", "json"]
"""How to write the option where there is only text. A `value` has the field's own type."""


@attrs.frozen
class Declaration:
    help: str
    text_form: TextForm
    text_name: str | None
    """Its name there, if that is not its keyword."""
    example: str


def declared(
    help_text: str,
    default: Any = None,
    *,
    check: Check | None = None,
    text_form: TextForm = "value",
    text_name: str | None = None,
    example: str = "",
    **field_options: Any,
) -> Any:
    """An attrs field. One whose type is a `Literal` is checked against it."""

    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        kinds = (field.type, *get_args(field.type))
        choices = tuple(choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind))
        if choices and not (value is None and field.default is None):
            require_choice(option(field.alias), value, choices)
        if check:
            check(option(field.alias), value)

    metadata = {Declaration: Declaration(help_text, text_form, text_name, example)}
    return attrs.field(default=default, validator=validate, metadata=metadata, **field_options)


def declarations(options: type) -> "list[tuple[attrs.Attribute[Any], Declaration]]":
    return [(field, field.metadata[Declaration]) for field in attrs.fields(options) if Declaration in field.metadata]


def stored_as(options: type[_Options], stored: Mapping[str, Any]) -> _Options:
    """One group of options from a manifest. An option that is newer than the manifest has its default."""
    return options(**{field.alias: stored[field.name] for field, _ in declarations(options) if field.name in stored})
