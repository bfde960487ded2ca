"""What a journal stores about a call, beside its input."""

from msgspec import Struct

from dagreplay.support.field_types import Name, Nanoseconds, Tokens
from graphcore.graph import Relation, Trigger


class Wait(Struct, gc=False, omit_defaults=True):
    branch: Name
    relation: Relation = "join"
    trigger: Trigger = "completion"
    delay_ns: Nanoseconds | None = None


class Details(Struct, gc=False, omit_defaults=True):
    """All that is optional about a call. A journal stores it as JSON."""

    output: str | None = None
    started_ns: Nanoseconds | None = None
    ended_ns: Nanoseconds | None = None
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    after: tuple[Wait, ...] = ()
    proxied: bool = False
    """The proxy saw this call, so its outcome follows in the log and its edges are not declared."""
    failure: str | None = None
    retry_of: str | None = None
