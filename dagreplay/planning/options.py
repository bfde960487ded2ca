"""The options of `plan`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from dagreplay.hardware.options import Hardware
from graphcore.declaring import declared
from graphcore.errors import InputError, require_amount, require_amount_or_zero, require_choice, require_count
from graphcore.wording import option
from sim.config import RouterName

DEPLOYABLE_ROUTERS: tuple[RouterName, ...] = ("session", "sglang-cache-aware", "dynamo-kv", "round-robin")
ONLY_GPU = ""
"""The key of a price that names no GPU."""


def _listed(given: str | Iterable[str] | None) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given or ()
    return tuple(dict.fromkeys(word.strip() for text in texts for word in str(text).split(",") if word.strip()))


def _prices(given: Any) -> dict[str, float]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = _listed(given) if given is None or isinstance(given, Iterable) else [str(given)]
        pairs = [(name.strip(), price) for name, _, price in (text.rpartition("=") for text in texts)]
    prices: dict[str, float] = {}
    for name, price in pairs:
        try:
            amount = float(price)
        except (TypeError, ValueError):
            example = option("gpu_price", "h200=3.5,b200=5")
            raise InputError(f"{price!r} is not a price. Give plain numbers, as in {example}.") from None
        require_amount(option("gpu_price"), amount)
        if prices.setdefault(name, amount) != amount:
            raise InputError(f"{option('gpu_price')} gives two prices for {name or 'one GPU'}. Keep one.")
    return prices


def _require_some(name: str, names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"{name} names no GPU. Give one or more, as in {name} h200,b200.")


def _require_deployable(name: str, routers: Sequence[str]) -> None:
    for router in routers:
        require_choice(name, router, DEPLOYABLE_ROUTERS)


@attrs.frozen(kw_only=True)
class Offer(Hardware):
    """A model under an engine, and the types of GPU that could serve it."""

    gpu: Sequence[str] = declared(  # type: ignore[assignment]
        "The types to compare, from a100, l40s, h100, h200, rtx-pro-6000, b200, b300, gb200 and gb300.",
        attrs.NOTHING,
        check=_require_some,
        converter=_listed,
        text_form="repeated",
        example="h200,b200",
    )
    gpu_price: Mapping[str, float] = declared(
        "What one GPU of each type costs for an hour, in any currency. Without it, costs are unknown.",
        converter=_prices,
        text_form="repeated",
        example="h200=3.5,b200=5",
    )
    context_tokens: int | None = declared(
        "The context to serve, if you extend the model's. By default, the model's own.", check=require_count
    )

    def on(self, gpu: str) -> Hardware:
        return Hardware(**{**{name: getattr(self, name) for name in attrs.fields_dict(Hardware)}, "gpu": gpu})


@attrs.frozen(kw_only=True)
class PlanOptions:
    """What a layout may use, and how hard to look."""

    router: Sequence[str] = declared(
        f"The routers to try. By default {', '.join(DEPLOYABLE_ROUTERS)}.",
        check=_require_deployable,
        converter=lambda given: _listed(given) or DEPLOYABLE_ROUTERS,
        text_form="repeated",
        example="session,dynamo-kv",
    )
    host_gb: float = declared(
        "The host memory that may hold KV cache, in GB for each GPU. 0 rules a host tier out.",
        128,
        check=require_amount_or_zero,
    )
    no_pools: bool = declared("Rule out separate prefill and decode pools.", False)
    max_gpus: int | None = declared("The most GPUs that a layout may have.", check=require_count)
    top: int = declared("How many layouts to confirm for each type of GPU.", 2, check=require_count)
    budget_requests: int = declared(
        "About how many requests to simulate in confirming each layout.", 300_000, check=require_count
    )

    @property
    def routers(self) -> list[RouterName]:
        return [router for router in DEPLOYABLE_ROUTERS if router in self.router]
