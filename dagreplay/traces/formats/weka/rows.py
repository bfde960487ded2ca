"""A Weka play as it is written, in every published release."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, field

from dagreplay.support.field_types import Milliseconds, Name, PromptTokens, Seconds, Tokens
from dagreplay.traces.schema import ABSENT, Schema
from graphcore.limits import MAX_TIME_NS
from graphcore.units import NS_PER_S

_FURTHEST_S = MAX_TIME_NS / NS_PER_S / 2
Start = Annotated[float, Meta(ge=-_FURTHEST_S, le=_FURTHEST_S)]
"""The first release has starts before its play's zero."""

# Most fields typed Raw are unused. Naming them keeps real files on the one-pass path.


class RequestRow(Schema, tag="n"):
    t: Start
    model: Name
    input_length: Tokens = field(name="in")
    output_length: Tokens = field(name="out")
    hash_ids: Raw = ABSENT
    api_time: Seconds | None = None
    think_time: Raw = ABSENT
    ttft: Raw = ABSENT
    input_types: Raw = ABSENT
    output_types: Raw = ABSENT
    stop: Raw = ABSENT


class StreamedRow(RequestRow, tag="s"):
    pass


class UntypedRow(RequestRow, tag="?"):
    pass


class SubagentRow(Schema, tag="subagent"):
    t: Start
    agent_id: Name
    requests: list[RequestRow | StreamedRow | UntypedRow]
    status: Literal["completed", "failed", "timeout", "async_launched"] = "completed"
    duration_ms: Milliseconds | None = None
    subagent_type: Raw = ABSENT
    total_tokens: Raw = ABSENT
    tool_use_count: Raw = ABSENT
    models: Raw = ABSENT
    tool_tokens: Raw = ABSENT
    system_tokens: Raw = ABSENT


class PlayRow(Schema):
    id: Name
    block_size: PromptTokens
    requests: list[RequestRow | StreamedRow | UntypedRow | SubagentRow]
    hash_id_scope: Literal["local", "global"] = "local"
    models: Raw = ABSENT
    tool_tokens: Raw = ABSENT
    system_tokens: Raw = ABSENT
    totals: Raw = ABSENT
    analysis: Raw = field(name="_analysis", default=ABSENT)
