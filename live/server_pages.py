"""What a server says about itself, beside its API: /metrics, and llama.cpp's /props."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress

import attrs
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from yarl import URL

from live.address import Address
from live.connections import Connections
from live.network import NETWORK_ERRORS

_TIMEOUT_S = 10


def page_url(address: Address, path: str) -> URL:
    """Such pages stand beside /v1, not under it."""
    return address.base.with_path(re.sub(r"/v\d+\w*$", "", address.base.path) + path, keep_query=True)


def metrics_address(text: str) -> Address:
    """As `--metrics-url` gives it. A bare server stands for its /metrics."""
    address = Address.parse(text, "--metrics-url")
    path = URL(text.strip() if "://" in text else f"http://{text.strip()}").path
    is_bare = path.strip("/") in ("", "v1")
    return attrs.evolve(address, base=address.base.with_path("/metrics" if is_bare else path, keep_query=True))


async def read_page(connections: Connections, url: URL, timeout_s: float = _TIMEOUT_S) -> str | None:
    """None if the server has no such page."""
    with suppress(TimeoutError, *NETWORK_ERRORS):
        async with asyncio.timeout(timeout_s):
            status, body = await connections.get(await connections.connect(), url)
            return body.decode(errors="replace") if status == 200 else None
    return None


def samples_in(page: str | None) -> dict[str, list[Sample]]:
    """By name. A page that is not in Prometheus's format has none."""
    found: dict[str, list[Sample]] = defaultdict(list)
    with suppress(ValueError):
        for family in text_string_to_metric_families(page or ""):
            for sample in family.samples:
                found[sample.name].append(sample)
    return dict(found)
