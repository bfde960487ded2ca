"""The keys of a server file."""

from itertools import pairwise
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from sim.clock import MAX_REPLICAS

Ms = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Variation = Annotated[float, Meta(ge=0, le=100)]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
GbPerS = Annotated[float, Meta(ge=1e-6, le=1e9)]
SchedulerName = Literal["decode-first", "prefill-first"]
QueueName = Literal["first-come", "priority", "shortest-first"]
RouterName = Literal["round-robin", "least-loaded", "session", "prefix", "dynamo-kv", "sglang-cache-aware"]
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
    error_rate: Share = 0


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
    short_prompt_tokens: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """In a step with fewer prompt tokens, each runs the decode kernel, and pays `context_ms` in place of attention."""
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


class DynamoLimits(Section, frozen=True):
    prefill_load_scale: Weight = 1


class SglangLimits(Section, frozen=True):
    cache_threshold: Share = 0.3
    balance_abs_threshold: Annotated[int, Meta(ge=0, le=10**12)] = 64
    balance_rel_threshold: Annotated[float, Meta(ge=1, le=1e6)] = 1.5


class Speculation(Section, frozen=True):
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    acceptance_rate: Share = 0
    """The share of drafted tokens that are accepted."""
    draft_ms: Ms = 0
    """To draft one token for the whole batch."""

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.draft_tokens * self.acceptance_rate


class Transfer(Section, frozen=True):
    """The link of each replica, between a prefill pool and a decode pool."""

    gb_per_s: GbPerS = 50
    latency_ms: Ms = 0


class Pool(Section, frozen=True, kw_only=True):
    """Like replicas behind one router."""

    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    router: RouterName = "round-robin"
    prefix_load_weight: Weight = 0.25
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
    host_gb_per_s: GbPerS = 25
    kv_bytes_per_token: Count = 131_072
    step: Step = Step()
    dynamo: DynamoLimits = DynamoLimits()
    sglang: SglangLimits = SglangLimits()
    deployment: Deployment = Deployment()

    @property
    def pool_gpus(self) -> int | None:
        """Replicas that share experts come in whole groups."""
        gpus, dp = self.deployment.gpus, self.deployment.dp
        return gpus and -(-self.replicas // dp) * dp * gpus

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * self.block_tokens

    def as_pool(self) -> "Pool":
        return Pool(**{key: getattr(self, key) for key in Pool.__struct_fields__})


class Batching(Pool, frozen=True, kw_only=True, tag_field="model", tag="batching"):
    """With `prefill`, the pool at the top level only decodes."""

    client: ClientDelays = ClientDelays()
    speculation: Speculation = Speculation()
    prefill: Pool | None = None
    transfer: Transfer = Transfer()
    fitted: Fitted = Fitted()
    basis: Basis = Basis()

    def with_prefill(self, pool: Pool) -> "Batching":
        """This server as the decode pool of another, which may be a whole server too."""
        return replace(self, prefill=pool.as_pool())

    @property
    def pools(self) -> tuple[Pool, ...]:
        """In the order in which their replicas are numbered."""
        return (self, self.prefill) if self.prefill else (self,)

    @property
    def total_replicas(self) -> int:
        return sum(pool.replicas for pool in self.pools)

    @property
    def total_gpus(self) -> int | None:
        """Of both pools. None unless both say what they run on."""
        counts = [pool.pool_gpus or 0 for pool in self.pools]
        return sum(counts) if all(counts) else None

    @property
    def request_limits(self) -> dict[str, int]:
        """The most tokens of prompt and output that each key allows. A draft needs room beyond them."""
        limits = {"context_tokens": self.context_tokens, "kv_blocks": self.kv_tokens - self.speculation.draft_tokens}
        if prefill := self.prefill:
            limits |= {"prefill.context_tokens": prefill.context_tokens, "prefill.kv_blocks": prefill.kv_tokens}
        return limits

    @property
    def largest_request_tokens(self) -> int:
        return min(self.request_limits.values())


ServerConfig = Fixed | Random | Recorded | Batching
