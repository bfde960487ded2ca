"""The keys of a server file."""

from itertools import pairwise
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from sim.clock import MAX_REPLICAS

Ms = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Variation = Annotated[float, Meta(ge=0, le=100)]
SchedulerName = Literal["decode-first", "prefill-first"]
QueueName = Literal["first-come", "priority", "shortest-first"]
RouterName = Literal["round-robin", "least-loaded", "session", "prefix"]
ROUTER_NAMES = get_args(RouterName)
EngineName = Literal["vllm", "sglang", "trtllm"]
Precision = Literal["bf16", "fp8", "fp4", "int4"]
KvPrecision = Literal["bf16", "fp8"]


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
    sequence_ms: Ms = 0
    prefill_floor_ms: Ms = 0
    """The least that a step with a prompt token takes. Without CUDA graphs, launching its kernels is the limit."""
    token_curve: tuple[tuple[Count, Ms], ...] = ()
    """Points of (tokens in the step, milliseconds), joined by straight lines from (0, 0)."""

    def __post_init__(self) -> None:
        if any(later[0] <= earlier[0] or later[1] < earlier[1] for earlier, later in pairwise(self.token_curve)):
            raise ValueError("From point to point, the tokens must rise and the milliseconds must not fall")


Range = tuple[Annotated[float, Meta(ge=0)], Annotated[float, Meta(ge=0)]]


class Fitted(Section, frozen=True):
    """The loads at which the step times were measured, each from its least to its most."""

    batch: Range | None = None
    prompt_tokens: Range | None = None
    context_tokens: Range | None = None


class Deployment(Section, frozen=True):
    """What the replicas are. It changes no time."""

    model: str | None = None
    gpu: str | None = None
    engine: EngineName | None = None
    precision: Precision | None = None
    kv_precision: KvPrecision | None = None
    gpus: Count | None = None
    """For each replica, in tensor parallel."""
    ep: Count = 1
    """Into how many parts the experts are dealt."""
    dp: Count = 1
    """How many replicas share one copy of the experts."""
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None


RelativeError = Annotated[float, Meta(ge=0, le=1e6)]


class Basis(Section, frozen=True):
    """Where the times come from, and how far from a real server to expect the means of a run."""

    source: str | None = None
    tpot_error: RelativeError | None = None
    tpot_error_p90: RelativeError | None = None
    ttft_error: RelativeError | None = None


class Batching(Model, frozen=True, tag="batching"):
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    router: RouterName = "round-robin"
    prefix_load_weight: Annotated[float, Meta(ge=0, le=1e6)] = 0.25
    block_tokens: Count = 64
    kv_blocks: Count = 20_000
    scheduler: SchedulerName = "decode-first"
    queue: QueueName = "first-come"
    async_scheduling: bool = False
    frontend_ms: Ms = 0
    frontend_token_ms: Ms = 0
    max_batched_tokens: Count = 8192
    max_sequences: Count = 256
    context_tokens: Count = 1_048_576
    host_blocks: Annotated[int, Meta(ge=0, le=10**12)] = 0
    host_gb_per_s: Annotated[float, Meta(ge=1e-6, le=1e9)] = 25
    kv_bytes_per_token: Count = 131_072
    step: Step = Step()
    fitted: Fitted = Fitted()
    deployment: Deployment = Deployment()
    basis: Basis = Basis()

    @property
    def total_gpus(self) -> int | None:
        """Replicas that share experts come in whole groups."""
        gpus, dp = self.deployment.gpus, self.deployment.dp
        return gpus and -(-self.replicas // dp) * dp * gpus

    @property
    def largest_request_tokens(self) -> int:
        return min(self.context_tokens, self.kv_blocks * self.block_tokens)


ServerConfig = Fixed | Random | Recorded | Batching
