"""An endpoint's URL, and the secrets that must never reach a file or the screen."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable

import attrs
from yarl import URL

from graphcore.errors import InputError
from graphcore.graph import Endpoint

PATHS: dict[Endpoint, str] = {"chat": "/chat/completions", "completions": "/completions"}
_HIDDEN = "***"
_UNMISTAKABLE_CHARS = 8


@attrs.frozen
class Address:
    base: URL = attrs.field(repr=False)
    """Up to the API's version, with the user's query and without their login."""
    login: str | None = attrs.field(repr=False)
    """The URL's user and password, as an Authorization header."""
    secrets: tuple[str, ...] = attrs.field(repr=False)

    @classmethod
    def parse(cls, text: str, option: str = "--url") -> "Address":
        text = text.strip()
        try:
            url = URL(text if "://" in text else f"http://{text}")
            valid = url.scheme in ("http", "https") and bool(url.host) and url.port is not None
        except ValueError:
            valid = False
        if not valid:  # The text is not repeated, since it may hold a password.
            raise InputError(f"{option} is not an http or https URL. Write it like http://localhost:8000.")
        given = url.path.rstrip("/")
        path = given.removesuffix(PATHS["chat"]).removesuffix(PATHS["completions"])
        if path == given and not re.search(r"/v\d+\w*(/openai)?$", path):
            path += "/v1"
        login = "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
        has_login = url.user is not None or url.password is not None
        secrets = (*([url.password or url.user or "", login] if has_login else []), *url.query.values())
        base = url.with_user(None).with_path(path, keep_query=True)
        return cls(base, login if has_login else None, secrets)

    def at(self, path: str) -> URL:
        return self.base.with_path(self.base.path.rstrip("/") + path, keep_query=True)

    def __str__(self) -> str:
        query = "&".join(f"{name}={_HIDDEN}" if value else _HIDDEN for name, value in self.base.query.items())
        return str(self.base.with_query(None)) + (f"?{query}" if query else "")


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
        return self._in_errors.sub(_HIDDEN, text)

    def reply(self, text: str) -> str:
        """A short value, such as the 1 of `X-Debug: 1`, is in a model's reply only by chance."""
        return self._in_replies.sub(_HIDDEN, text)


def _however_quoted(secret: str) -> str:
    """A pattern in which each character may be plain, percent-encoded or escaped, since libraries mix those."""

    def forms(character: str) -> str:
        percent = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape"))
        plain = [character, json.dumps(character)[1:-1], f"\\{character}", *("+" * (character == " "))]
        return f"(?:(?i:{percent})|{'|'.join(map(re.escape, dict.fromkeys(plain)))})"

    return "".join(map(forms, secret))
