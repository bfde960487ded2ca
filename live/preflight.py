"""Learns what each endpoint needs, before the origin. Its probes share no prefix with the trace."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import attrs
import msgspec

from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.record import Record
from live.address import PATHS, Address
from live.dialects import CONTEXT_LIMIT_KEYS, DIALECTS, Dialect
from live.options import LiveOptions
from live.plan import Envelope, Plan, ServedModel, Target
from live.transport import (
    NETWORK_ERRORS,
    REUSE_WITHIN_S,
    Exchange,
    describe_network_error,
    fault_text,
    make_redactor,
    open_session,
)
from live.words import TOKEN_IDS, WORDS

_LISTING_TIMEOUT_S = 15
_PROBE_TIMEOUT_S = 300  # A first request may wait for the model to load.
_IDLE_TEST_S = 1.25 * REUSE_WITHIN_S
_LISTING_BYTES = 16 * 2**20
_LENGTH_PROBE_TOKENS = 16
_TEMPLATE_PROBE_TOKENS = 8
_INVITES_A_SHORT_REPLY = b"Reply with the single word OK."
_PROBE_FIRST_WORD, _PROBE_FIRST_ID = "test", TOKEN_IDS.stop  # Outside what prompts are made of.
_BAD_BODY_STATUSES = (400, 422)
_KEY_REMEDY = "Put the key in DAGREPLAY_API_KEY, or name its variable with --api-key-env."


async def preflight(graph: Graph, options: LiveOptions) -> Plan:
    synthetic = dict.fromkeys(request.model for request in graph.requests if request.frozen is None)
    known = {request.model for request in graph.requests} if options.model_map else set()
    if strays := sorted(options.model_map.keys() - known):
        raise InputError(f"--model-map names {strays[0]!r}, but the trace's models are {sorted(known)}. Correct it.")
    probers = [_Prober(Address.parse(url), options) for url in options.urls]
    found = await asyncio.gather(*(prober.probe(list(synthetic)) for prober in probers), return_exceptions=True)
    targets = []
    for target in found:
        if isinstance(target, BaseException):
            raise target
        _check_fit(graph, target)
        targets.append(target)
    return Plan(options, tuple(targets), secrets.token_hex(6), tuple(note for p in probers for note in p.notes))


def _check_fit(graph: Graph, target: Target) -> None:
    for trace_model, served in target.models.items():
        if served.context_tokens:
            names = {name for name, other in target.models.items() if other.name == served.name}
            if trace_model == min(names) and (fault := graph.describe_oversize(served.context_tokens, names)):
                raise InputError(f"{target.address}, model {served.name!r}: {fault}")


class _Prober:
    def __init__(self, address: Address, options: LiveOptions) -> None:
        self.notes: list[str] = []
        self._address, self._options = address, options
        self._redactor = make_redactor(options)
        if address.login and options.api_key:
            raise InputError(f"{address} has a login, and an API key is set too. Only one can be sent: drop one.")

    async def probe(self, trace_models: list[str]) -> Target:
        async with open_session(self._address, self._options) as session:
            listed = await self._list_models(session)
            names = {trace_model: self._served_name(trace_model, listed) for trace_model in trace_models}
            served = {name: await self._learn_dialect(session, name, listed) for name in dict.fromkeys(names.values())}
        keeps_connections = False  # With only frozen inputs nothing is posted to find out, so take the safe side.
        for name, model in served.items():
            served[name], keeps_connections = await self._measure_template(model)
        return Target(self._address, keeps_connections, {trace: served[name] for trace, name in names.items()})

    async def _list_models(self, session: aiohttp.ClientSession) -> dict[str, Mapping[str, Any]]:
        timeout_s = min(_LISTING_TIMEOUT_S, self._options.stall_s)
        body = b""
        try:
            async with (
                asyncio.timeout(timeout_s),
                session.get(self._address.at("/models"), allow_redirects=False) as got,
            ):
                while len(body) < _LISTING_BYTES and (data := await got.content.readany()):
                    body += data
        except TimeoutError:
            raise InputError(
                f"{self._address} did not answer in {timeout_s:g} s. Check the URL and the server."
            ) from None
        except NETWORK_ERRORS as error:
            cause = fault_text(describe_network_error(error), self._redactor)
            raise InputError(f"{self._address} is unreachable: {cause}. Check the URL and the server.") from None
        if got.status in (401, 503):
            cause = fault_text((f"HTTP {got.status}", body.decode(errors="replace")), self._redactor)
            remedy = _KEY_REMEDY if got.status == 401 else "Wait until the server is ready."
            raise InputError(f"{self._address} refused to list its models: {cause}. {remedy}")
        try:
            return {str(entry["id"]): entry for entry in msgspec.json.decode(body)["data"]}
        except (ValueError, LookupError, TypeError, RecursionError):
            return {}

    def _served_name(self, trace_model: str, listed: Mapping[str, object]) -> str:
        if name := self._options.model_map.get(trace_model, self._options.model):
            return name
        if len(listed) == 1:
            return next(iter(listed))
        if trace_model in listed:
            return trace_model
        found = f"several models ({self._redactor.error(', '.join(list(listed)[:8]))})" if listed else "no model"
        raise InputError(f"{self._address} lists {found}. Check the URL, and name one with --model.")

    async def _learn_dialect(
        self, session: aiohttp.ClientSession, name: str, listed: Mapping[str, Mapping[str, Any]]
    ) -> ServedModel:
        entry = listed.get(name) or (next(iter(listed.values())) if len(listed) == 1 else {})
        prompt = _INVITES_A_SHORT_REPLY if self._options.prompts == "text" else self._fresh_prompt()
        accepted: list[Dialect] = []
        refusals: list[Record] = []
        for dialect in DIALECTS:
            if accepted and not dialect.fields:  # Nothing further down can force the length either.
                break
            probe = await self._post(session, name, dialect, prompt, _LENGTH_PROBE_TOKENS)
            tokens = probe.usage_completion_tokens
            if probe.status != "ok":
                refusals.append(probe)
                if probe.http_status not in _BAD_BODY_STATUSES:
                    break
            elif tokens in (None, _LENGTH_PROBE_TOKENS):
                return ServedModel(name, dialect, 0, _context_limit(entry))
            else:
                accepted.append(dialect)
        if not accepted:
            raise self._probe_error(name, refusals[-1], listed)
        self.notes.append(
            f"{self._address} cannot be made to give an exact output length. "
            "Short replies will be length mismatches, which fail the run without --loose-lengths."
        )
        return ServedModel(name, accepted[0], 0, _context_limit(entry))

    async def _measure_template(self, model: ServedModel) -> tuple[ServedModel, bool]:
        """The same probe shows whether the server leaves a socket open after a stream, whatever it claims."""
        opened = 0

        async def count_opening(*_: object) -> None:
            nonlocal opened
            opened += 1

        trace = aiohttp.TraceConfig()
        trace.on_connection_create_start.append(count_opening)
        kept = False
        async with open_session(self._address, self._options, reuse_within_s=_PROBE_TIMEOUT_S, trace=trace) as session:
            probe = await self._post(session, model.name, model.dialect, self._fresh_prompt(), 1)
            if probe.status != "ok":
                raise self._probe_error(model.name, probe, {})
            if not self._options.fresh_connections:
                await asyncio.sleep(_IDLE_TEST_S)
                with suppress(InputError):
                    await self._list_models(session)
                    kept = opened == 1
        if probe.usage_prompt_tokens is None:
            self.notes.append(f"{self._address} reports no usage, so token counts will be unknown.")
        overhead = max(0, (probe.usage_prompt_tokens or 0) - _TEMPLATE_PROBE_TOKENS)
        return attrs.evolve(model, template_tokens=overhead), kept

    def _fresh_prompt(self) -> bytes:
        draws = secrets.token_bytes(_TEMPLATE_PROBE_TOKENS - 1)
        if self._options.prompts == "text":
            return " ".join([_PROBE_FIRST_WORD, *(WORDS[draw] for draw in draws)]).encode()
        return ",".join(map(str, [_PROBE_FIRST_ID, *(TOKEN_IDS[draw] for draw in draws)])).encode()

    async def _post(
        self, session: aiohttp.ClientSession, model: str, dialect: Dialect, prompt: bytes, tokens: int
    ) -> Record:
        envelope, exchange = Envelope(model, dialect, self._options), Exchange(Record("probe", "", ""))
        body, url = (
            envelope.opening(tokens) + prompt + envelope.closing,
            self._address.at(PATHS[self._options.endpoint]),
        )
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await exchange.send(session, url, body, {}, self._redactor)
        except TimeoutError:
            exchange.record.error = f"no reply in {_PROBE_TIMEOUT_S} s"
        return exchange.record

    def _probe_error(self, model: str, probe: Record, listed: Mapping[str, object]) -> InputError:
        remedy = "Check --url, --model, --endpoint and --extra-body."
        if probe.http_status in (401, 403):
            remedy = _KEY_REMEDY
        elif listed and model not in listed:
            remedy = f"Its models are: {self._redactor.error(', '.join(list(listed)[:8]))}."
        return InputError(f"{self._address} failed a test request for model {model!r}: {probe.error}. {remedy}")


def _context_limit(entry: Mapping[str, Any]) -> int | None:
    for keys in CONTEXT_LIMIT_KEYS:
        value: Any = entry
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, int) and value > 0:
            return value
    return None
