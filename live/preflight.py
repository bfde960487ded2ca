"""Learns what each endpoint needs, before the origin. Its probes share no prefix with the trace."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from graphcore.errors import InputError
from graphcore.graph import Endpoint, Graph, Request
from graphcore.oversize import find_oversize
from graphcore.record import Record
from live.address import Address
from live.connections import Evidence
from live.dialects import CONTEXT_LIMIT_KEYS, PLACEHOLDER_MODEL, PROMPT_LIMIT_KEYS, Dialect
from live.options import LiveOptions
from live.plan import Plan, ServedModel, Target
from live.prober import PROBE_OUTPUT_TOKENS, Listing, Prober
from live.protocols import PROTOCOLS
from live.requests import PROMPT_TOLERANCE
from live.transport import open_connections
from live.words import TOKEN_IDS, WORDS

_TEMPLATE_PROBE_TOKENS = 8
_INVITES_A_SHORT_REPLY = b"Reply with the single word OK."
_PROBE_FIRST_WORD, _PROBE_FIRST_ID = "test", TOKEN_IDS.stop  # Outside what prompts are made of.
_BAD_BODY_STATUSES = (400, 422)


async def preflight(graph: Graph, options: LiveOptions) -> Plan:
    known = {request.model for request in graph.requests} if options.model_map else set()
    if strays := sorted(options.model_map.keys() - known):
        raise InputError(f"--model-map names {strays[0]!r}, but the trace's models are {sorted(known)}. Correct it.")
    notes: list[str] = []
    examinations = (_examine(Address.parse(url), graph, options, notes) for url in options.urls)
    targets = []
    for target in await asyncio.gather(*examinations, return_exceptions=True):
        if isinstance(target, BaseException):
            raise target
        targets.append(target)
    return Plan(options, tuple(targets), secrets.token_hex(6), tuple(dict.fromkeys(notes)))


async def _examine(address: Address, graph: Graph, options: LiveOptions, notes: list[str]) -> Target:
    if address.login and options.api_key:
        raise InputError(f"{address} has a login, and an API key is set too. Only one can be sent: drop one.")
    synthetic = dict.fromkeys(request.model for request in graph.requests if request.frozen is None)
    frozen = {r.model: r.frozen.endpoint for r in graph.requests if r.frozen and not r.frozen.unreplayable}
    async with open_connections(address, options, Evidence()) as connections:
        prober = Prober(address, options, connections)
        needs_list = any(options.served_name(name) is None for name in synthetic)
        listing = await prober.list_models(set(frozen.values()), retry=needs_list)
        examiner = _Examiner(prober, listing, options, notes)
        names = {trace_model: examiner.served_name(trace_model) for trace_model in synthetic}
        served = {name: await examiner.learn(name) for name in dict.fromkeys(names.values())}
        dialects = [await examiner.check_frozen(graph, model, endpoint) for model, endpoint in frozen.items()]
        dialects += (model.dialect for model in served.values())
        takes_stream_options = all(dialect.takes_stream_options for dialect in dialects if dialect)
        for name, model in served.items():
            trace_models = {trace_model for trace_model in names if names[trace_model] == name}
            _check_fit(graph, trace_models, model, address)
            _check_template(graph, trace_models, model, address, options, notes)
        models = {trace_model: served[name] for trace_model, name in names.items()}
        return Target(address, await connections.learn(), models, takes_stream_options)


def _check_fit(graph: Graph, trace_models: set[str], served: ServedModel, address: Address) -> None:
    def prompt_tokens(request: Request) -> int:
        return request.input_length if request.model in trace_models and not request.frozen else 0

    def all_tokens(request: Request) -> int:
        return prompt_tokens(request) and request.input_length + max(1, request.output_length)

    for limit, need in ((served.context_tokens, all_tokens), (served.prompt_limit_tokens, prompt_tokens)):
        if limit and (fault := find_oversize(graph, limit, need)):
            raise InputError(f"{address}, model {served.name!r}: {fault}")


def _check_template(
    graph: Graph, trace_models: set[str], served: ServedModel, address: Address, options: LiveOptions, notes: list[str]
) -> None:
    """A prompt is shortened by what the server adds to it, but never to less than one token."""
    if not served.template_tokens:
        return
    lengths = [r.input_length for r in graph.requests if r.model in trace_models and not r.frozen]
    excess = sum(max(0, served.template_tokens + 1 - length) for length in lengths) / sum(lengths)
    if excess > PROMPT_TOLERANCE:
        fault = (
            f"{address} adds {served.template_tokens:,} tokens to every prompt, which is more than some prompts have. "
            f"The trace's prompt tokens would grow by {excess:.1%}."
        )
        if not options.loose_lengths:
            raise InputError(
                f"{fault} Use --endpoint completions or longer prompts, or accept it with --loose-lengths."
            )
        notes.append(fault)


@attrs.frozen
class _Examiner:
    prober: Prober
    listing: Listing
    options: LiveOptions
    notes: list[str]

    def served_name(self, trace_model: str) -> str:
        listed, address = list(self.listing.models), self.prober.address
        if name := self.options.served_name(trace_model):
            return name
        if self.listing.failure:
            raise InputError(f"{address} did not list its models: {self.listing.failure} Or name one with --model.")
        if listed == [PLACEHOLDER_MODEL]:
            raise InputError(f"{address} lists only {PLACEHOLDER_MODEL!r}, as routers do. Name the model with --model.")
        if len(listed) == 1:
            return listed[0]
        if trace_model in listed:
            return trace_model
        found = f"several models ({self.prober.named(self.listing)})" if listed else "no model"
        raise InputError(f"{address} lists {found}. Check the URL, and name one with --model.")

    async def learn(self, name: str) -> ServedModel:
        prompt = _INVITES_A_SHORT_REPLY if self.options.prompts == "text" else self._fresh_prompt()
        dialect, forces_length = await self._find_dialect(name, prompt, self.options)
        if not forces_length:
            self.notes.append(
                f"{self.prober.address} cannot be made to give an exact output length. "
                "Short replies will be length mismatches, which fail the run without --loose-lengths."
            )
        probe = await self.prober.post(name, dialect, self._fresh_prompt(), self.options)
        if probe.status != "ok":
            raise self.prober.refusal(name, probe, self.listing)
        if probe.usage_prompt_tokens is None:
            self.notes.append(f"{self.prober.address} reports no usage, so token counts will be unknown.")
        template_tokens = max(0, (probe.usage_prompt_tokens or 0) - _TEMPLATE_PROBE_TOKENS)
        limits = self._limit(name, CONTEXT_LIMIT_KEYS), self._limit(name, PROMPT_LIMIT_KEYS)
        return ServedModel(name, dialect, template_tokens, *limits)

    async def check_frozen(self, graph: Graph, trace_model: str, endpoint: Endpoint) -> Dialect | None:
        """Posts a probe only for a model that is not listed, since some servers take any name."""
        name = self.options.served_name(trace_model) or trace_model
        dialect = None
        if name not in self.listing.models and (self.listing.models or self.listing.failure):
            plain = attrs.evolve(self.options, endpoint=endpoint, prompts="text", extra_body={})
            dialect, _ = await self._find_dialect(name, _INVITES_A_SHORT_REPLY, plain, only_caps=True)
        limit = self._limit(name, (*CONTEXT_LIMIT_KEYS, *PROMPT_LIMIT_KEYS))
        measured = (r for r in graph.requests if r.model == trace_model and r.frozen and not r.frozen.lengths_estimated)
        if limit and (over := next((request for request in measured if request.input_length > limit), None)):
            raise InputError(
                f"{self.prober.address}, model {name!r}: branch {over.id!r} had {over.input_length:,} prompt tokens, "
                f"and the server takes {limit:,}. Leave out what is too long with --max-context {limit}."
            )
        return dialect

    async def _find_dialect(
        self, name: str, prompt: bytes, options: LiveOptions, *, only_caps: bool = False
    ) -> tuple[Dialect, bool]:
        """The first dialect that forces the length, or else the first that is accepted; and which of the two."""
        protocol = PROTOCOLS[options.endpoint]
        dialects = [dialect for dialect in protocol.dialects if not (only_caps and dialect.fields)]
        accepted: list[Dialect] = []
        refusals: list[Record] = []
        for takes_stream_options in (True, False) if "stream_options" in protocol.replay_fields else (True,):
            for dialect in (attrs.evolve(d, takes_stream_options=takes_stream_options) for d in dialects):
                if accepted and not dialect.fields:  # Nothing further down can force the length either.
                    break
                probe = await self.prober.post(name, dialect, prompt, options)
                if probe.status == "ok" and probe.usage_completion_tokens in (None, PROBE_OUTPUT_TOKENS):
                    return dialect, True
                if probe.status == "ok":
                    accepted.append(dialect)
                elif probe.http_status in _BAD_BODY_STATUSES or accepted:
                    refusals.append(probe)
                else:
                    raise self.prober.refusal(name, probe, self.listing)
            if accepted:
                return accepted[0], False
        raise self.prober.refusal(name, refusals[-1], self.listing)

    def _limit(self, name: str, keys: Iterable[str]) -> int | None:
        listed = self.listing.models
        entry = listed.get(name) or (next(iter(listed.values())) if len(listed) == 1 else {})
        for path in keys:
            value: Any = entry
            for key in path.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            if isinstance(value, int) and value > 0:
                return value
        return None

    def _fresh_prompt(self) -> bytes:
        draws = secrets.token_bytes(_TEMPLATE_PROBE_TOKENS - 1)
        if self.options.prompts == "text":
            return " ".join([_PROBE_FIRST_WORD, *(WORDS[draw] for draw in draws)]).encode()
        return ",".join(map(str, [_PROBE_FIRST_ID, *(TOKEN_IDS[draw] for draw in draws)])).encode()
