"""Small requests to one endpoint before the origin. They obey the time limits, and outlast a passing failure."""

import asyncio
from collections.abc import Iterable, Mapping
from time import perf_counter_ns
from typing import Any

import attrs
import msgspec

from graphcore.errors import InputError
from graphcore.graph import Endpoint
from graphcore.record import Record
from graphcore.units import NS_PER_S
from live.address import Address
from live.connections import Connections
from live.dialects import Dialect
from live.network import NETWORK_ERRORS, describe_network_error, fault_text
from live.options import LiveOptions
from live.plan import Envelope
from live.protocols import PROTOCOLS
from live.transport import Exchange, make_redactor

PROBE_OUTPUT_TOKENS = 16  # Reasoning models refuse fewer.
_LISTING_TIMEOUT_S = 15
_PROBE_TIMEOUT_S = 300  # A first request may wait for the model to load.
_LEAST_TIMEOUT_S = 1  # A limit that is meant to catch slow requests should not keep the run from starting.
_PAUSES_S = (0.25, 0.5, 1)
_LONGEST_PAUSE_S = 5
_POLL_S = 0.1
_MODELS_NAMED = 8
_KEY_REMEDY = "Put the key in DAGREPLAY_API_KEY, or name its variable with --api-key-env."


@attrs.frozen
class Listing:
    models: Mapping[str, Mapping[str, Any]] = attrs.Factory(dict)
    failure: str | None = None
    """Why the server gave no list, with the remedy."""
    may_pass: bool = False


def _may_pass(status: int | None) -> bool:
    return status is not None and (status in (408, 429) or status >= 500)


def _remedy(status: int | None) -> str | None:
    if status in (401, 403):
        return _KEY_REMEDY
    if status == 429:
        return "The server is limiting requests: wait, or raise the quota."
    return "The server is failing or not ready: see its log, or wait." if _may_pass(status) else None


class Prober:
    def __init__(self, address: Address, options: LiveOptions, connections: Connections) -> None:
        self.address, self._options, self._connections = address, options, connections
        self._redactor = make_redactor(options)

    async def list_models(self, endpoints: Iterable[Endpoint], *, retry: bool) -> Listing:
        """`endpoints` are those that the run will use, since Anthropic wants its headers here too."""
        headers = {name: value for kind in endpoints for name, value in self._options.headers_for(kind).items()}
        listing = await self._list_once(headers)
        for pause_s in _PAUSES_S if retry else ():
            if listing.may_pass:
                await asyncio.sleep(pause_s)
                listing = await self._list_once(headers)
        return listing

    async def post(self, model: str, dialect: Dialect, prompt: bytes, options: LiveOptions) -> Record:
        envelope = Envelope(model, dialect, options)
        body = envelope.opening(PROBE_OUTPUT_TOKENS) + prompt + envelope.closing
        probe = await self._post_once(options.endpoint, body)
        for pause_s in _PAUSES_S:
            if probe.status == "error" and (_may_pass(probe.http_status) or probe.http_status in (None, 200)):
                await asyncio.sleep(min(_LONGEST_PAUSE_S, max(pause_s, (probe.retry_after_ns or 0) / NS_PER_S)))
                probe = await self._post_once(options.endpoint, body)
        return probe

    def refusal(self, model: str, probe: Record, listing: Listing) -> InputError:
        remedy = _remedy(probe.http_status)
        if probe.status == "timeout":
            remedy = "The server takes connections but does not answer: see its log."
        elif remedy is None and listing.models and model not in listing.models:
            remedy = f"It lists {self.named(listing)}; choose with --model."
        remedy = remedy or "Check --url, --model, --endpoint and --extra-body."
        return InputError(f"{self.address} failed a test request for model {model!r}: {probe.error}. {remedy}")

    def named(self, listing: Listing) -> str:
        return self._redactor.error(", ".join(list(listing.models)[:_MODELS_NAMED]))

    def _limit_s(self, usual_s: float) -> float:
        return max(_LEAST_TIMEOUT_S, min(usual_s, self._options.timeout_s or usual_s))

    async def _list_once(self, headers: Mapping[str, str]) -> Listing:
        limit_s, socket = self._limit_s(min(_LISTING_TIMEOUT_S, self._options.stall_s)), None
        try:
            async with asyncio.timeout(limit_s):
                socket = await self._connections.connect()
                status, body = await self._connections.get(socket, self.address.at("/models"), headers)
        except (TimeoutError, *NETWORK_ERRORS) as error:
            cause = fault_text(describe_network_error(error), self._redactor)
            cause = f"no answer in {limit_s:g} s" if isinstance(error, TimeoutError) else cause
            if socket is None:
                raise InputError(f"{self.address} is unreachable: {cause}. Check the URL and the server.") from None
            return Listing(failure=f"{cause}. Check the URL and the server.")
        if remedy := _remedy(status):
            cause = fault_text((f"HTTP {status}", body.decode(errors="replace")), self._redactor)
            return Listing(failure=f"{cause}. {remedy}", may_pass=_may_pass(status))
        try:
            return Listing({str(entry["id"]): entry for entry in msgspec.json.decode(body)["data"]})
        except (ValueError, LookupError, TypeError, RecursionError):
            return Listing()

    async def _post_once(self, endpoint: Endpoint, body: bytes) -> Record:
        protocol, headers = PROTOCOLS[endpoint], self._options.headers_for(endpoint)
        exchange, url = Exchange(record := Record("probe", "", ""), protocol.reader()), self.address.at(protocol.path)
        sending = asyncio.create_task(exchange.send(self._connections, url, body, headers, self._redactor))
        began_ns = perf_counter_ns()
        total_s, silence_s = self._limit_s(_PROBE_TIMEOUT_S), max(_LEAST_TIMEOUT_S, self._options.stall_s)
        try:
            while not (await asyncio.wait([sending], timeout=_POLL_S))[0]:
                now_ns = perf_counter_ns()
                if now_ns - began_ns > total_s * NS_PER_S:
                    return Record("probe", "", "", status="timeout", error=f"it timed out after {total_s:g} s")
                if now_ns - exchange.last_byte_ns > silence_s * NS_PER_S:
                    return Record("probe", "", "", status="timeout", error=f"it timed out: no byte for {silence_s:g} s")
            sending.result()
        finally:
            sending.cancel()
        return record
