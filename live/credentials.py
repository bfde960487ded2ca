"""The one place that says what a credential is, and keeps those out of files and off the screen."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "***"
_UNMISTAKABLE_CHARS = 8

MODEL_INPUT_KEYS = frozenset(
    {"messages", "prompt", "suffix", "prediction", "documents", "tools", "functions", "tool_choice", "logit_bias"}
    | {"response_format", "json_schema", "guided_json", "structured_outputs", "schema"}
)
"""What the model reads. A tool may well have a parameter called `password`, so nothing under these is touched."""

# Matched against a key's words, joined by underscores. `max_tokens`, `eos_token` and `prompt_cache_key` must not match.
_CREDENTIAL_NAME = re.compile(
    r"""(^|_)(secret|password|passwd|passphrase|credentials?|authorization|cookie|bearer|jwt|apikey)(_|$)
    | (api|access|private|subscription|account|auth|master|virtual|license|functions?|service_role)_?keys?(_id)?$
    | (^|(api|access|auth|refresh|session|security|identity|id|ad|hf|sas|iam|github|oauth|watsonx)_?)token$
    | connection_string$ | (^|_)auth$""",
    re.VERBOSE,
)
_CREDENTIAL_HOLDER = re.compile(r"(^|_)(authentication|headers)$")
_CREDENTIAL_IN_HOLDER = re.compile(r"(^|_)(key|token|signature)(_id)?$")
_CREDENTIAL_VALUE = re.compile(r"\w[\w+.-]*://[^\s/@]*:[^\s/@]+@|\w+://\S*[?&](api[-_]?key|key|token|sig)=|Bearer \S+$")


@lru_cache(4096)
def _words(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", key).lower()


@lru_cache(4096)
def _names_credential(key: str, holder: str) -> bool:
    if _CREDENTIAL_HOLDER.search(_words(holder)) and _CREDENTIAL_IN_HOLDER.search(_words(key)):
        return True
    return bool(_CREDENTIAL_NAME.search(_words(key)))


def split_credentials(value: Any, *, mask: bool = False) -> tuple[Any, list[str]]:
    """A JSON value without its credentials, at any depth, and those credentials. With `mask`, their keys stay."""
    found: list[str] = []

    def collect(secret: Any) -> None:
        if isinstance(secret, Mapping | list | tuple):
            for item in secret.values() if isinstance(secret, Mapping) else secret:
                collect(item)
        elif secret is not None:
            found.append(str(secret))

    def cleaned(item: Any, holder: str) -> Any:
        if isinstance(item, list | tuple):
            return [cleaned(member, holder) for member in item]
        if not isinstance(item, Mapping):
            return item
        kept = {}
        for key, member in item.items():
            if key in MODEL_INPUT_KEYS or member is None or isinstance(member, int | float):
                kept[key] = member
            elif _names_credential(str(key), holder) or (isinstance(member, str) and _CREDENTIAL_VALUE.match(member)):
                collect(member)
                kept |= {key: HIDDEN} if mask else {}
            else:
                kept[key] = cleaned(member, str(key))
        return kept

    return cleaned(value, ""), found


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


def _however_quoted(secret: str) -> str:
    """A pattern in which each character may be plain, percent-encoded or escaped, since libraries mix those."""

    def forms(character: str) -> str:
        percent = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape"))
        plain = [character, json.dumps(character)[1:-1], f"\\{character}", *("+" * (character == " "))]
        return f"(?:(?i:{percent})|{'|'.join(map(re.escape, dict.fromkeys(plain)))})"

    return "".join(map(forms, secret))
