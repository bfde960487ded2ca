"""Gives a command a flag for each option that its groups declare."""

import inspect
import tomllib
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Annotated, Any

import attrs
import msgspec
from cyclopts import Group, Parameter

from dagreplay.support.keywords import keyword_parameter
from dagreplay.support.start_up import flag_name
from graphcore.declaring import Declaration, declarations
from graphcore.errors import InputError

Command = Callable[..., int | None]
_heading = cache(Group.create_ordered)


def with_flags(groups: dict[type, str]) -> Callable[[Command], Command]:
    """`groups` has each class of options, with its heading in the help. The command gets them as `**options`."""
    by_alias: dict[str, tuple[attrs.Attribute[Any], Declaration, str]] = {}
    for group, heading in groups.items():
        for field, declaration in declarations(group):
            by_alias.setdefault(field.alias, (field, declaration, heading))
    declared = list(by_alias.values())

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_parsed(*arguments: Any, **keywords: Any) -> int | None:
            for field, declaration, _ in declared:
                if keywords.get(field.alias) is not None:
                    keywords[field.alias] = _parsed(keywords[field.alias], _flag(field, declaration), declaration)
            return command(*arguments, **keywords)

        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *(_parameter(*entry) for entry in declared)]
        with_parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del with_parsed.__wrapped__
        return with_parsed

    return decorate


def _flag(field: "attrs.Attribute[Any]", declaration: Declaration) -> str:
    return flag_name(declaration.text_name or field.alias)


def _parameter(field: "attrs.Attribute[Any]", declaration: Declaration, heading: str) -> inspect.Parameter:
    parameter, form, flag = keyword_parameter(field), declaration.text_form, _flag(field, declaration)
    kind: Any = field.type if form == "value" else str | None if form in ("text", "json") else list[str] | None
    if form != "value" and parameter.default is not parameter.empty:
        parameter = parameter.replace(default=None)
    text = declaration.help + (f" As in {flag} {declaration.example}." if declaration.example else "")
    look = Parameter(name=flag, help=text, group=_heading(heading))
    return parameter.replace(annotation=Annotated[kind, look])


def _parsed(given: Any, flag: str, declaration: Declaration) -> object:
    match declaration.text_form:
        case "pairs":
            return _pairs(given, flag, declaration, "=")
        case "headers":
            return _pairs(given, flag, declaration, ":")
        case "settings":
            return {key: _value(text) for key, text in _pairs(given, flag, declaration, "=").items()}
        case "axes":
            lists = _pairs(given, flag, declaration, "=")
            return {key: [_value(text) for text in texts.split(",")] for key, texts in lists.items()}
        case "json":
            try:
                return msgspec.json.decode(given or "{}", type=dict[str, Any])
            except msgspec.DecodeError as error:
                raise InputError(
                    f"{flag} is not a JSON object ({error}). Write it like {declaration.example}."
                ) from None
    return given


def _pairs(items: Iterable[str], flag: str, declaration: Declaration, separator: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for item in items:
        key, found, value = item.partition(separator)
        if not (found and key.strip()):
            example = f"{flag} {declaration.example}"
            raise InputError(f"{flag} needs {separator!r} between a name and its value, as in {example}.")
        if parsed.setdefault(key.strip(), value.strip()) != value.strip():
            raise InputError(f"{flag} gives {key.strip()} twice. Keep one.")
    return parsed


def _value(text: str) -> object:
    """A value from the command line: a TOML value, or else a bare word."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
