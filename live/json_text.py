"""JSON that msgspec refuses and servers take: a string with half of a surrogate pair.

JavaScript writes one whenever it cuts a text in the middle of an emoji, as agents do to long tool results.
"""

import re
from typing import TypeVar

import msgspec
from msgspec import Raw

_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)
_Value = TypeVar("_Value")
_STAND_IN = b"\xff"
"""For the backslash of such an escape. UTF-8 never has this byte, and msgspec passes over it in a raw value."""
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_entries = msgspec.json.Decoder(list[Raw]).decode


def decode_fields(data: bytes) -> dict[str, Raw]:
    """An object's values, each with its own bytes."""
    try:
        return _decode_fields(data)
    except msgspec.DecodeError:
        return {key: Raw(_restored(value)) for key, value in _decode_fields(_disguised(data)).items()}


def decode_entries(data: bytes | Raw) -> list[bytes]:
    """An array's values, each with its own bytes."""
    try:
        return list(map(bytes, _decode_entries(data)))
    except msgspec.DecodeError:
        return list(map(_restored, _decode_entries(_disguised(bytes(data)))))


def decode_readable(data: bytes | Raw, kind: type[_Value]) -> _Value:
    """For reading, not for sending on."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.json.decode(without_half_pairs(bytes(data)), type=kind)


def without_half_pairs(data: bytes) -> bytes:
    """Each becomes the replacement character."""
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def _disguised(data: bytes) -> bytes:
    if _STAND_IN in data:
        raise msgspec.DecodeError("JSON is malformed: it is not UTF-8")
    return _ESCAPE.sub(lambda escape: _STAND_IN + escape[1] if escape[1] else escape[0], data)


def _restored(value: Raw) -> bytes:
    return bytes(value).replace(_STAND_IN, b"\\")
