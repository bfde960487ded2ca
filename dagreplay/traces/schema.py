"""Decodes one JSON document into a format's struct, as strictly as is safe.

A clean row takes one typed pass. Any other is tidied first: nulls and unknown keys go, aliases are
resolved, and a key that looks like a misspelling is refused, since ignoring it would change the run.
"""

import re
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec import inspect as types

from dagreplay.traces.reading import RowError

ABSENT = Raw()

_NULL = Raw(b"null")
_LOOKS_LIKE_MISSING_KEY = 0.8
_LOOKS_LIKE_PRESENT_KEY = 0.9
_NOT_FINITE = re.compile(rb"-?(NaN|Inf|nan|inf)")
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_array = msgspec.json.Decoder(list[Raw]).decode


def is_given(value: Raw) -> bool:
    return value != ABSENT and value != _NULL


def given_fields(text: str) -> dict[str, Raw]:
    """An object's fields that are not null, undecoded."""
    try:
        return {key: value for key, value in _decode_object(text).items() if is_given(value)}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise explain(error, text) from None


class Schema(Struct, forbid_unknown_fields=True, gc=False):
    """One kind of JSON object in a trace file."""

    aliases: ClassVar[Mapping[str, str]] = {}
    unused: ClassVar[frozenset[str]] = frozenset()
    """Keys of the format that replay has no use for."""
    lookalikes: ClassVar[Mapping[str, str]] = {}
    """Keys that are easily written for a real one without resembling it."""


class OpenSchema(Schema, forbid_unknown_fields=False):
    """An object that only programs write, and to which each of their versions adds keys. Those draw no note."""


_Decoded = TypeVar("_Decoded", bound=Schema)


class RowDecoder(Generic[_Decoded]):
    def __init__(self, schema: type[_Decoded], note: Callable[[str], None]) -> None:
        self._decode = _decoder(schema).decode
        self._schema = schema
        self._note = note

    def __call__(self, text: str | Raw) -> _Decoded:
        row: _Decoded
        try:
            try:
                row = self._decode(text)
            except msgspec.ValidationError:
                whole = msgspec.json.decode(text, type=Raw)
                row = self._decode(msgspec.json.encode(self._tidy(whole, _type_info(self._schema))))
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise explain(error, text) from None
        return row

    def _tidy(self, value: Raw, expected: types.Type, name: str = "") -> object:
        kinds = expected.types if isinstance(expected, types.UnionType) else (expected,)
        opener = bytes(memoryview(value)[:1])
        if opener == b"{" and (structs := [kind for kind in kinds if isinstance(kind, types.StructType)]):
            return self._tidy_object(_decode_object(value), structs)
        choices = [choice for kind in kinds if isinstance(kind, types.LiteralType) for choice in kind.values]
        if choices and msgspec.json.decode(value) not in choices:
            shown = bytes(value)[:60].decode(errors="replace")
            raise RowError(f"{name!r} is {shown}. Make it one of: {', '.join(map(str, choices))}.")
        if opener == b"[" and (lists := [kind for kind in kinds if isinstance(kind, types.ListType)]):
            return [self._tidy(item, lists[0].item_type) for item in _decode_array(value)]
        if (opener.isdigit() or opener == b"-") and any(isinstance(kind, types.StrType) for kind in kinds):
            return bytes(value).decode().removesuffix(".0")  # A data frame saves the id "7" as 7 or 7.0.
        return value

    def _tidy_object(self, fields: dict[str, Raw], structs: list[types.StructType]) -> object:
        struct = structs[0]
        tidy: dict[str, object] = {}
        if struct.tag_field:
            tag = msgspec.json.decode(fields.pop(struct.tag_field, b"null"))
            matching = [candidate for candidate in structs if candidate.tag == tag]
            if not matching:
                known_tags = ", ".join(str(candidate.tag) for candidate in structs)
                raise RowError(f"{struct.tag_field!r} is {tag!r:.40}. Make it one of: {known_tags}.")
            struct = matching[0]
            tidy[struct.tag_field or ""] = tag
        schema: type[Schema] = struct.cls  # type: ignore[assignment]
        expected = _field_types(schema)
        for key, value in fields.items():
            name = schema.aliases.get(key, key)
            if key in schema.unused or not is_given(value):
                continue
            if name not in expected:
                if not issubclass(schema, OpenSchema):
                    self._ignore(key, schema, fields)
            elif tidy.setdefault(name, item := self._tidy(value, expected[name], name)) != item:
                raise RowError(f"{name!r} and its alias are both given, and differ. Keep one.")
        return tidy

    def _ignore(self, key: str, schema: type[Schema], present: Mapping[str, Raw]) -> None:
        real, likeness = _nearest_key(key[:80], schema)
        if real in present or schema.aliases.get(real) in present:
            misspelt = likeness >= _LOOKS_LIKE_PRESENT_KEY and (likeness == 1 or abs(len(key) - len(real)) <= 1)
        else:
            misspelt = likeness >= _LOOKS_LIKE_MISSING_KEY
        if misspelt:
            raise RowError(f"unknown key {key!r}. Did you mean {real!r}? Correct it, or remove it.")
        self._note(f"ignored the unknown key {key[:80]!r}.")


@cache
def _decoder(schema: type[Schema]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(schema, strict=False)  # Takes 128.0 for 128.


_type_info = cache(types.type_info)


@cache
def _field_types(schema: type[Schema]) -> dict[str, types.Type]:
    info = _type_info(schema)
    assert isinstance(info, types.StructType)
    return {field.encode_name: field.type for field in info.fields}


@lru_cache(maxsize=1024)
def _nearest_key(key: str, schema: type[Schema]) -> tuple[str, float]:
    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", name).lower()

    if key in schema.lookalikes:
        return schema.lookalikes[key], 1.0
    known = [*_field_types(schema), *schema.aliases]
    likeness = {name: SequenceMatcher(None, letters(key), letters(name)).ratio() for name in known}
    nearest = max(known, key=likeness.__getitem__)
    return nearest, likeness[nearest]


def explain(error: Exception, text: str | Raw) -> RowError:
    """A decoder's error as a cause and a remedy."""
    if isinstance(error, UnicodeError):
        return RowError("this line is not UTF-8. Save the file as UTF-8.")
    if isinstance(error, RecursionError):
        return RowError("the JSON is nested too deeply to be a trace. Remove the nested value.")
    message = str(error)
    if isinstance(error, msgspec.ValidationError):
        cause, _, where = message.partition(" - at `$")
        subject = where.strip("`.") or "the row"
        if missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
            return RowError(f"{subject} has no {missing[1]!r}. Add it.")
        if cause == "Number out of range" or cause.startswith("Expected `float` >="):
            return RowError(f"{subject} is negative or not finite. Give a finite number, 0 or more.")
        return RowError(f"{subject} is wrong: {cause[0].lower()}{cause[1:200]}. Correct that value.")
    data = text.encode() if isinstance(text, str) else bytes(text)
    position = re.search(r"\(byte (\d+)\)", message)
    at = int(position[1]) if position else len(data.rstrip())
    lines_in = data.count(b"\n", 0, min(at, len(data.rstrip())))
    if _NOT_FINITE.search(data[max(0, at - 2) : at + 4]):
        return RowError("a number is NaN or infinite. Give a finite number.", lines_in)
    if not data.lstrip().startswith(b"{"):
        return RowError("this line is not a JSON object. Delete it.")
    if "truncated" in message or not data.rstrip().endswith((b"}", b"},")):
        return RowError("the JSON is cut off before its end. Restore the rest, or delete the line.", lines_in)
    nearby = data[max(0, at - 20) : at + 20].decode(errors="replace").strip()
    return RowError(f"{message}, near {nearby!r}. Write one JSON object to a line.", lines_in)
