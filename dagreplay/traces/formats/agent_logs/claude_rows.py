"""The parts of a Claude Code transcript's rows that a replay needs."""

from datetime import datetime
from typing import Any

from msgspec import Raw, field

from dagreplay.support.field_types import Tokens
from dagreplay.traces.schema import ABSENT, OpenSchema


class Usage(OpenSchema):
    input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_read_input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None


class Block(OpenSchema):
    type: str = ""
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""


class Message(OpenSchema):
    id: str = ""
    model: str = ""
    content: str | list[Block | str] = ""
    stop_reason: str | None = None
    usage: Usage | None = None


class AgentLink(OpenSchema, rename="camel"):
    """In a `progress` row's data, and in the result of the tool that runs a subagent."""

    agent_id: str | None = None
    status: Any = None


class Row(OpenSchema, rename="camel"):
    type: str = ""
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    parent_last_uuid: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    timestamp: datetime | None = None
    message: Message | None = None
    tool_use_result: Raw = ABSENT
    data: AgentLink | None = None
    parent_tool_use: str | None = field(name="parentToolUseID", default=None)
