"""Values in files, with the bounds that a decoder checks."""

from typing import Annotated

from msgspec import Meta

from graphcore.limits import MAX_TIME_NS, MAX_TOKENS
from graphcore.units import NS_PER_MS, NS_PER_S

Name = Annotated[str, Meta(min_length=1)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
PromptTokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Milliseconds = Annotated[float, Meta(ge=0, le=MAX_TIME_NS / NS_PER_MS)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_TIME_NS / NS_PER_S)]
Nanoseconds = Annotated[int, Meta(ge=0, le=MAX_TIME_NS)]
