"""What a journal stores about a call, beside its input."""

from msgspec import Struct
from msgspec.structs import replace

from dagreplay.support.field_types import Name, Nanoseconds, Tokens
from graphcore.graph import Endpoint, Relation, Trigger
from graphcore.limits import MAX_TOKENS
from live.reply import Reply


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
    # Format 1 has none of the rest.
    endpoint: Endpoint | None = None
    headers: dict[str, str] | None = None
    lacks: str | None = None
    """What the input leaves to the server's memory, which makes it unreplayable."""
    side_call: bool = False
    """The client said that nothing waits for it."""
    stopped: bool = False
    """The agent stopped reading, so `output` is only the reply's beginning."""
    tool_call_ids: tuple[str, ...] = ()
    chunks: Tokens | None = None
    """How many chunks of output were streamed. It is stored where the server gave no count of tokens."""
    reasoned: bool = False
    reasoning_tokens: Tokens | None = None


def with_reply(details: Details, reply: Reply) -> Details:
    """A count that the caller gave, or an output, wins over the reply's."""
    usage = reply.usage
    counts = usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens, reply.token_times()[2]
    prompt, completion, reasoning, chunks = (None if n is None or n > MAX_TOKENS else n for n in counts)
    return replace(
        details,
        output=reply.output() if details.output is None else details.output,
        prompt_tokens=prompt if details.prompt_tokens is None else details.prompt_tokens,
        completion_tokens=completion if details.completion_tokens is None else details.completion_tokens,
        tool_call_ids=reply.tool_call_ids(),
        chunks=chunks if completion is None else None,
        reasoned=reply.has_reasoning,
        reasoning_tokens=reasoning,
    )
