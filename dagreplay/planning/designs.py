"""A way to deploy a model, and the server that it makes at each size."""

from collections.abc import Iterator, Mapping
from itertools import count, islice, takewhile
from typing import Any

import attrs
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dagreplay.hardware.estimator import pooled_server
from sim.clock import MAX_REPLICAS
from sim.config import Batching, RouterName, Step

_USEFUL_HOST_RATIO = 1.1
"""The host holds copies, so a tier that is hardly larger than the GPUs' cache adds nothing."""


class Design(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Everything about a deployment but its size."""

    gpu: str
    layout: str
    """With `prefill_layout`, that of the decode pool."""
    router: RouterName
    host_gb: float = 0
    """For each GPU that computes prompts."""
    prefill_layout: str | None = None
    prefill_share: float = 0
    """Of the GPUs."""
    slowness: float = 1
    """What the estimated step times are multiplied by."""

    def values(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    @property
    def shape(self) -> str:
        return f"prefill {self.prefill_layout}; decode {self.layout}" if self.prefill_layout else self.layout


@attrs.frozen
class Fleet:
    """A size counts copies of the model, from 1. Separate pools have one more, since each needs a copy."""

    copies: Mapping[str, Mapping[str, Batching]]
    """One copy of the model, by GPU and then by layout, smallest first."""

    def server(self, design: Design, size: int) -> Batching:
        decoding, prefilling = next(islice(self._splits(design), size - 1, None))
        if not design.prefill_layout:
            return self._pool(design, design.layout, decoding, design.host_gb)
        prefill = self._pool(design, design.prefill_layout, prefilling, design.host_gb)
        return pooled_server(prefill, self._pool(design, design.layout, decoding, 0))

    def gpus(self, design: Design, size: int) -> int:
        return self._gpus(design, *next(islice(self._splits(design), size - 1, None)))

    def size_within(self, design: Design, gpus: float) -> int:
        """0 if even the smallest has more."""
        most = min(gpus, MAX_REPLICAS)
        return sum(1 for _ in takewhile(lambda split: self._gpus(design, *split) <= most, self._splits(design)))

    def with_host(self, design: Design, host_gb: float) -> Design:
        """With that host tier if it would hold more than the GPUs do, and otherwise with none."""
        copy = self.copies[design.gpu][design.prefill_layout or design.layout]
        is_useful = _host_blocks(copy, host_gb) >= _USEFUL_HOST_RATIO * copy.kv_blocks
        return replace(design, host_gb=float(host_gb) if is_useful else 0)

    def _splits(self, design: Design) -> Iterator[tuple[int, int]]:
        """The copies that decode and those that only prefill, at each size. A pool below its share gets the next."""
        if not design.prefill_layout:
            yield from ((size, 0) for size in count(1))
        decoding = prefilling = 1
        while True:
            yield decoding, prefilling
            is_short = self._gpus(design, 0, prefilling) < design.prefill_share * self._gpus(
                design, decoding, prefilling
            )
            decoding, prefilling = decoding + (not is_short), prefilling + is_short

    def _gpus(self, design: Design, decoding: int, prefilling: int) -> int:
        own = self.copies[design.gpu]
        decode, prefill = own[design.layout], own[design.prefill_layout or design.layout]
        return decoding * (decode.pool_gpus or 0) + prefilling * (prefill.pool_gpus or 0)

    def _pool(self, design: Design, layout: str, copies: int, host_gb: float) -> Batching:
        copy = self.copies[design.gpu][layout]
        return replace(
            copy,
            replicas=copies * copy.replicas,
            router=design.router,
            host_blocks=_host_blocks(copy, host_gb),
            step=_slowed(copy.step, design.slowness),
        )


def _host_blocks(copy: Batching, host_gb: float) -> int:
    return int(host_gb * 1e9 * (copy.deployment.gpus or 1) // (copy.kv_bytes_per_token * copy.block_tokens))


def _slowed(step: Step, factor: float) -> Step:
    times = {name: factor * getattr(step, name) for name in Step.__struct_fields__ if name.endswith("_ms")}
    curve = tuple((tokens, factor * time_ms) for tokens, time_ms in step.token_curve)
    return replace(step, **times, token_curve=curve)
