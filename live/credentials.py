"""The one place that says what a credential is, and keeps those out of files and off the screen."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "***"
_UNMISTAKABLE_CHARS = 8
_PLAIN_WORD = re.compile("[a-z]{1,12}")
_PLAIN_RUN = re.compile("[A-Za-z0-9]+")

PROMPT_KEYS = frozenset(
    {"messages", "prompt", "system", "input", "instructions", "suffix", "prediction", "documents", "logit_bias"}
)
"""The fields of a body that the model reads. Nothing under them is touched."""
_SCHEMA_KEYS = {"function", "functions", "custom", "schema", "json_schema", "guided_json", "json"}
_SCHEMA_KEYS |= {"input_schema", "output_schema", "input_examples"}
"""A tool may well have a parameter called `password`, so nothing under these is touched either."""

# Matched against a key's words, joined by underscores.
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|authorization|cookie|bearer|jwt)(key)?(_|$)"
    r"|(_|api|access|private)keys?(_id|_\d+)?$|(^|_|api|access|auth)token(_\d+)?$|connection_string$|(^|_)auth$"
)
_HARMLESS_NAME = re.compile(
    r"(cache|routing|idempotency|sort|partition|group|session|public)_keys?$"
    r"|(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|think|thinking|image|audio|video)_token$"
)
_CREDENTIAL_HOLDER = re.compile(r"(^|_)(authentication|headers|query|params)$")
_CREDENTIAL_IN_HOLDER = re.compile(r"(^|_)(key|sig|signature)$")
_CREDENTIAL_VALUE = re.compile(
    r"\w[\w+.-]*://[^\s/@]*:[^\s/@]+@|Bearer \S{8,}$"
    r"|\w+://\S*[?&](?i:([\w-]*([-_]|api))?(key|token|sig|secret|password))="
)


@lru_cache(4096)
def _names_credential(key: str, holder: str) -> bool:
    key, holder = (re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower() for name in (key, holder))
    in_holder = _CREDENTIAL_HOLDER.search(holder) and _CREDENTIAL_IN_HOLDER.search(key)
    return bool((in_holder or _CREDENTIAL_NAME.search(key)) and not _HARMLESS_NAME.search(key))


def _is_credential(key: str, value: Any, holder: str) -> bool:
    if isinstance(value, str) and _CREDENTIAL_VALUE.match(value):
        return True
    return not isinstance(value, int | float | None) and _names_credential(key, holder)


def credentials_among(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """The values of the headers or query parameters that are named like a credential."""
    return [value for name, value in pairs if _names_credential(name, "headers")]


def _entry(item: Any, holder: str) -> tuple[str, Any]:
    """A list's item as a name and a value. Headers are often listed as pairs, or as objects with a name."""
    if holder.lower().endswith("headers"):
        if isinstance(item, list | tuple) and len(item) == 2:
            return str(item[0]), item[1]
        if isinstance(item, Mapping) and "value" in item:
            return str(item.get("name", item.get("key"))), item["value"]
    return "", item


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and value.keys() >= {"name", "value"}:  # The rest only says where it is used.
        yield from _texts(value["value"])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def split_credentials(body: Mapping[str, Any], *, mask: bool = False) -> tuple[dict[str, Any], list[str]]:
    """A request body without its credentials, at any depth, and those credentials. With `mask`, their places stay."""
    found: list[str] = []

    def kept(name: str, value: Any, whole: Any, holder: str) -> Iterator[Any]:
        if _is_credential(name, value, holder):
            found.extend(_texts(value))
            yield from [HIDDEN] * mask
        else:
            yield cleaned(whole, name or holder)

    def cleaned(value: Any, key: str) -> Any:
        if isinstance(value, list | tuple):
            return [rest for item in value for rest in kept(*_entry(item, key), item, key)]
        if not isinstance(value, Mapping):
            return value
        exempt = _SCHEMA_KEYS | PROMPT_KEYS if value is body else _SCHEMA_KEYS
        exempt = exempt | {"parameters"} if key == "tools" else exempt
        return {
            name: rest
            for name, item in value.items()
            for rest in ([item] if name in exempt else kept(str(name), item, item, key))
        }

    return cleaned(body, ""), found


class Redactor:
    """Hides secrets in text that came from a server or a library, however it was quoted there."""

    def __init__(self, secrets: Iterable[str]) -> None:
        parts = {part for secret in secrets for part in (secret, *secret.split()[1:]) if part.strip()}
        ordered = sorted(parts, key=len, reverse=True)
        long = [_however_quoted(part) for part in ordered if len(part) >= _UNMISTAKABLE_CHARS]
        short = [
            rf"(?<![^\W_]){_however_quoted(part)}(?![^\W_])" for part in ordered if len(part) < _UNMISTAKABLE_CHARS
        ]
        self._in_errors = re.compile("|".join([*long, *short]) or "(?!)")
        self._in_replies = re.compile("|".join(long) or "(?!)")

    def error(self, text: str) -> str:
        return self._in_errors.sub(HIDDEN, text)

    def reply(self, text: str) -> str:
        """A short value, such as the 1 of `X-Debug: 1`, is in a model's reply only by chance."""
        return self._in_replies.sub(HIDDEN, text)


def without_secrets(reply: bytes, secrets: Iterable[str]) -> bytes:
    """A reply's bytes, unchanged unless the server has echoed a secret.

    A plain word, such as the `anything` that people give a local server as its key, is in a reply only by chance.
    """
    # No encoder escapes a letter or a digit, so this cheap search spares nearly every reply the slow one.
    suspects = [
        secret
        for secret in secrets
        if max(_PLAIN_RUN.findall(secret.rpartition(" ")[2]), key=len, default="").encode() in reply
        and not _PLAIN_WORD.fullmatch(secret.rpartition(" ")[2])
    ]
    if not suspects:
        return reply
    return Redactor(suspects).reply(reply.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _however_quoted(secret: str) -> str:
    """A pattern in which each character may be plain, percent-encoded or escaped, since libraries mix those."""

    def forms(character: str) -> str:
        percent = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape"))
        plain = [character, json.dumps(character)[1:-1], f"\\{character}", *("+" * (character == " "))]
        return f"(?:(?i:{percent})|{'|'.join(map(re.escape, dict.fromkeys(plain)))})"

    return "".join(map(forms, secret))
