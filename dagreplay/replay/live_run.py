"""`run`: a trace against real endpoints, into a run folder."""

import asyncio
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import attrs
import msgspec

from dagreplay.display import format_duration
from dagreplay.interrupts import DeferredStop, deferred_signals
from dagreplay.progress import Progress, progress_bar
from dagreplay.runs.layout import OUTPUTS, Output
from dagreplay.runs.run import Run
from dagreplay.runs.writer import RunWriter, check_folder, writing_run
from dagreplay.traces.trace import PathLike, Trace, TraceKeywords, TraceLike, load, log
from graphcore.errors import InputError
from graphcore.graph import Endpoint, Graph
from graphcore.options import OnError, ReplayOptions
from graphcore.record import Record
from graphcore.shape import shortest_duration_ns
from graphcore.units import NS_PER_S
from graphcore.wording import counted
from live.address import Address
from live.credentials import Redactor, split_credentials
from live.driver import Job
from live.frozen import FrozenReply
from live.options import LiveOptions
from live.plan import Plan
from live.pool import run_on_workers
from live.preflight import preflight
from live.prompts import PromptKind
from live.runtime import raise_open_file_limit, run_loop
from live.single import run_here
from live.transport import make_redactor

API_KEY_VARIABLE = "DAGREPLAY_API_KEY"
_FILES_BESIDE_SOCKETS = 64
_POLL_S = 0.1


def run(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    url: str | Sequence[str],
    model: str | None = None,
    model_map: Mapping[str, str] | None = None,
    endpoint: Endpoint = "chat",
    prompts: PromptKind = "text",
    salt: str | None = None,
    api_key_env: str | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    session_headers: str | Sequence[str] = (),
    fresh_connections: bool = False,
    insecure: bool = False,
    stall_s: float = 1800,
    timeout_s: float | None = None,
    loose_lengths: bool = False,
    workers: int = 1,
    body_budget_mb: float = 256,
    lanes: int | None = None,
    on_error: OnError = "stop-play",
    duration_s: float | None = None,
    overwrite: bool = False,
    **options: Unpack[TraceKeywords],
) -> Run:
    """Replay a trace against OpenAI-compatible endpoints, and write the run to `out`.

    Each argument is the option of `dagreplay run` with the same name. It blocks until the run is over,
    in a notebook too. Failed requests raise nothing: see the result's `exit_code`.
    """
    replay = ReplayOptions(lanes=lanes, on_error=on_error, duration_s=duration_s)
    live = LiveOptions(
        urls=(url,) if isinstance(url, str) else tuple(url),
        salt=secrets.token_hex(8) if salt is None else salt,
        model=model,
        model_map=dict(model_map or {}),
        endpoint=endpoint,
        prompts=prompts,
        api_key=_api_key(api_key_env),
        headers=dict(headers or {}),
        extra_body=dict(extra_body or {}),
        session_headers=(session_headers,) if isinstance(session_headers, str) else tuple(session_headers),
        fresh_connections=fresh_connections,
        insecure=insecure,
        stall_s=stall_s,
        timeout_s=timeout_s,
        loose_lengths=loose_lengths,
        workers=workers,
        body_budget_mb=body_budget_mb,
    )
    stored_options = {**attrs.asdict(replay), **_without_secrets(live), "api_key_env": api_key_env}
    check_folder(out, overwrite=overwrite)
    loaded = load(trace, **options)
    _check_frozen(loaded, live)
    _check_open_files(loaded.graph, replay, live)
    with deferred_signals() as stop:
        plan = run_loop(_interruptible_preflight(loaded.graph, live, stop))
        stop.raise_if_signalled()
        assert plan is not None
        with writing_run(loaded, "live", out, overwrite=overwrite) as writer:
            _announce(loaded.graph, plan, lanes)
            with progress_bar("Running", len(loaded.graph.requests)) as show:
                ending = (run_here if workers == 1 else run_on_workers)(
                    Job(loaded.graph, plan, replay),
                    _FolderRecorder(writer, loaded.graph, make_redactor(live), show, stop.reason),
                    lambda origin_ns: writer.begin(origin_ns, stored_options, _describe(plan), plan.notes),
                )
            result = Run(writer.folder, writer.finish(ending, stop.signalled))
    stop.raise_if_signalled(result)
    return result


@attrs.frozen
class _FolderRecorder:
    writer: RunWriter
    graph: Graph
    redactor: Redactor
    show: Progress
    stop_reason: Callable[[], str | None]

    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        if replies:
            self.writer.append(OUTPUTS, [self._output(reply) for reply in replies])
        for index, record in records:
            if (frozen := self.graph.requests[index].frozen) and frozen.lengths_estimated:
                record.input_length = record.output_length = None
            self.writer.add(index, record)
        self.writer.flush()
        self.show(self.writer.tally.count)

    def _output(self, reply: FrozenReply) -> Output:
        request = self.graph.requests[reply.index]
        assert request.frozen
        call = self.graph.recorded[request.frozen.key]
        # Both sides lose the same secrets, so that equal outputs stay equal.
        outputs = call.output and self.redactor.reply(call.output), self.redactor.reply(reply.output)
        return Output(request.id, call.digest, request.model, reply.model, *outputs)


def _api_key(variable: str | None) -> str | None:
    key = os.environ.get(variable or API_KEY_VARIABLE, "").strip()
    if variable and not key:  # The name is not repeated: it may be the key itself, given by mistake.
        raise InputError("The variable that --api-key-env names is not set. Give its name, not its value.")
    return key or None


def _without_secrets(live: LiveOptions) -> dict[str, Any]:
    stored = attrs.asdict(live, filter=attrs.filters.exclude("api_key"))
    masked, _ = split_credentials(live.extra_body, mask=True)
    try:
        msgspec.json.encode(live.extra_body)
    except TypeError as error:
        raise InputError(f"--extra-body is not JSON: {error}.") from None
    text = msgspec.json.encode(masked).decode()
    hidden = make_redactor(live).reply(text)
    return stored | {
        "urls": [str(Address.parse(url)) for url in live.urls],
        "headers": list(live.headers),
        "extra_body": masked if hidden == text else hidden,
    }


def _check_frozen(trace: Trace, live: LiveOptions) -> None:
    frozen = trace.graph.frozen_inputs.values()
    if not frozen:
        return
    if any(step.token_scale not in (None, 1) for step in trace.transforms):
        raise InputError("Frozen inputs are sent as they are, so --token-scale cannot apply. Convert the trace first.")
    if any((step.repeat or 1) > 1 for step in trace.transforms):
        raise InputError(
            "Copies of a frozen input are the same bytes, so the server would answer them from its cache. To repeat "
            "a recording's shape with fresh prompts, run dagreplay convert on it first, and --repeat that."
        )
    if any(item.key not in trace.graph.recorded and not item.unreplayable for item in frozen):
        raise InputError("A run folder keeps no recorded inputs. Replay the journal or branch log itself.")
    if any(value is not None for value in live.extra_body.values()):
        log.warning("--extra-body is not added to frozen inputs.")


def _check_open_files(graph: Graph, replay: ReplayOptions, live: LiveOptions) -> None:
    limit = raise_open_file_limit()
    first_ns = min(play.lead.not_before_ns for play in graph.plays)
    together = sum(play.lead.not_before_ns == first_ns for play in graph.plays)
    at_once = min(replay.lanes, len(graph.plays)) if replay.lanes else together
    needed = -(-at_once // live.workers) + _FILES_BESIDE_SOCKETS
    if limit is not None and needed > limit:
        raise InputError(
            f"{at_once:,} plays start at once, which needs {needed:,} open files, but the limit is {limit:,}. "
            f"Raise it with ulimit -n {2 * needed}, add --workers, or use fewer --lanes."
        )


async def _interruptible_preflight(graph: Graph, live: LiveOptions, stop: DeferredStop) -> Plan | None:
    task = asyncio.create_task(preflight(graph, live))
    while not task.done():
        await asyncio.wait([task], timeout=_POLL_S)
        if stop.signalled:
            return None
    return task.result()


def _announce(graph: Graph, plan: Plan, lanes: int | None) -> None:
    for note in plan.notes:
        log.warning(note)
    estimated = "about " if any(frozen.lengths_estimated for frozen in graph.frozen_inputs.values()) else ""
    log.info(
        f"Replaying {counted(len(graph.requests), 'request')} in {counted(len(graph.plays), 'play')}: "
        f"{estimated}{sum(r.input_length for r in graph.requests):,} tokens in, "
        f"{sum(r.output_length for r in graph.requests):,} out. "
        f"It will take at least {format_duration(shortest_duration_ns(graph, lanes) / NS_PER_S)}."
    )


def _describe(plan: Plan) -> dict[str, Any]:
    endpoints = [
        {
            "url": str(target.address),
            "models": {name: {**attrs.asdict(m), "dialect": m.dialect.name} for name, m in target.models.items()},
        }
        for target in plan.targets
    ]
    models = dict.fromkeys(served.name for target in plan.targets for served in target.models.values())
    where = ", ".join(str(target.address) for target in plan.targets)
    return {"description": f"{', '.join(models)} at {where}" if models else where, "endpoints": endpoints}
