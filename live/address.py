"""An endpoint's URL, which prints without its secrets."""

import re
from base64 import b64encode

import attrs
from yarl import URL

from graphcore.errors import InputError
from graphcore.graph import Endpoint
from live.credentials import HIDDEN
from live.protocols import PROTOCOLS, protocol_at

PATHS: dict[Endpoint, str] = {name: protocol.path for name, protocol in PROTOCOLS.items()}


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
        path = given.removesuffix(protocol.path) if (protocol := protocol_at(given)) else given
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
        query = "&".join(f"{name}={HIDDEN}" if value else HIDDEN for name, value in self.base.query.items())
        return str(self.base.with_query(None)) + (f"?{query}" if query else "")
