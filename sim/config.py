"""The keys of a server file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sim.clock import MAX_REPLICAS

Ms = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Variation = Annotated[float, Meta(ge=0, le=100)]
RouterName = Literal["round-robin", "least-loaded", "session", "prefix"]


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class ClientDelays(Section, frozen=True):
    prepare_ms: Ms = 0
    notice_ms: Ms = 0


class Model(Section, frozen=True, tag_field="model", kw_only=True):
    client: ClientDelays = ClientDelays()


class Fixed(Model, frozen=True, tag="fixed"):
    ttft_ms: Ms = 20
    itl_ms: Ms = 10
    tail_ms: Ms = 0


class Random(Model, frozen=True, tag="random"):
    """Log-normal times with these means. A spread is the standard deviation over the mean."""

    seed: int = 0
    ttft_ms: Ms = 20
    itl_ms: Ms = 10
    tail_ms: Ms = 0
    ttft_spread: Variation = 0.5
    itl_spread: Variation = 0.2
    error_rate: Annotated[float, Meta(ge=0, le=1)] = 0


class Recorded(Model, frozen=True, tag="recorded"):
    stand_in_ms: Ms | None = None


class Step(Section, frozen=True):
    base_ms: Ms = 0
    prefill_ms: Ms = 0
    decode_ms: Ms = 0
    token_ms: Ms = 0
    attention_ms: Ms = 0
    context_ms: Ms = 0


class Batching(Model, frozen=True, tag="batching"):
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    router: RouterName = "round-robin"
    prefix_load_weight: Annotated[float, Meta(ge=0, le=1e6)] = 0.25
    block_tokens: Count = 64
    kv_blocks: Count = 20_000
    max_batched_tokens: Count = 8192
    max_sequences: Count = 256
    context_tokens: Count = 1_048_576
    host_blocks: Annotated[int, Meta(ge=0, le=10**12)] = 0
    host_gb_per_s: Annotated[float, Meta(ge=1e-6, le=1e9)] = 25
    kv_bytes_per_token: Count = 131_072
    step: Step = Step()

    @property
    def largest_request_tokens(self) -> int:
        return min(self.context_tokens, self.kv_blocks * self.block_tokens)


ServerConfig = Fixed | Random | Recorded | Batching
