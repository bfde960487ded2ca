"""`run`: a trace against real endpoints, into a run folder."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import msgspec

from dagreplay.reporting.live_panel import LivePanel, live_panel
from dagreplay.runs.layout import OUTPUTS, SCRAPED, Output
from dagreplay.runs.run import Run
from dagreplay.runs.tally import too_many_records
from dagreplay.runs.targets import Targets
from dagreplay.runs.writer import RunWriter, check_folder, writing_run
from dagreplay.support.basics import PathLike, log
from dagreplay.support.display import format_duration
from dagreplay.support.interrupts import DeferredStop, deferred_signals
from dagreplay.support.keywords import with_keywords
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import Trace, TraceLike, loaded_trace
from graphcore.admission import Admission
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.load import Load
from graphcore.options import ReplayOptions
from graphcore.record import Record
from graphcore.shape import shortest_duration_ns
from graphcore.transforms import TraceOptions
from graphcore.units import NS_PER_S
from graphcore.window import Window
from graphcore.wording import counted, option
from live.address import Address
from live.credentials import Redactor, split_credentials
from live.frozen import FrozenReply
from live.job import Job
from live.options import LiveOptions
from live.plan import Plan
from live.pool import run_on_workers
from live.preflight import preflight
from live.runtime import raise_open_file_limit, run_loop
from live.scraper import Page, metrics_pages, readable, scraping
from live.server_pages import metrics_address
from live.single import due_at_origin, run_here
from live.transport import make_redactor

_FILES_BESIDE_SOCKETS = 64
_POLL_S = 0.1


@with_keywords
def run(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    live: LiveOptions,
    replay: ReplayOptions,
    targets: Targets,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Run:
    """Replay a trace against OpenAI- or Anthropic-compatible endpoints, and write the run to `out`.

    It blocks until the run is over, in a notebook too. Failed requests raise nothing: see the result's `exit_code`.
    """
    if not live.urls:
        raise InputError(f"A live run needs {option('url')}, such as http://localhost:8000.")
    check_folder(out, overwrite=overwrite)
    return run_loaded(loaded_trace(trace, shaping, read_options), out, live, replay, targets, overwrite=overwrite)


def run_loaded(
    loaded: Trace,
    out: PathLike | None,
    live: LiveOptions,
    replay: ReplayOptions,
    targets: Targets | None = None,
    *,
    overwrite: bool = False,
    announce: bool = True,
) -> Run:
    targets = targets or Targets()
    stored_options = options_without_secrets(live) | attrs.asdict(targets)
    replay, loaded = loaded.replay_options(replay).settled(targets.play_time_s), _without_cached_replies(loaded)
    load = Load(loaded.graph, replay)
    _check_frozen(loaded, live, steady=replay.steady)
    load.check()
    _check_open_files(load, live)
    with deferred_signals() as stop:
        plan = run_loop(_interruptible_preflight(loaded.graph, live, stop))
        pages = _readable_pages(live) if plan else []
        stop.raise_if_signalled()
        assert plan is not None
        with writing_run(loaded, "live", out, overwrite=overwrite, steady=replay.steady) as writer:
            for note in plan.notes:
                log.warning(note)
            if announce:
                _announce(load)

            def begin(origin_ns: int) -> None:
                writer.begin(origin_ns, replay, stored_options, _describe(plan, pages), plan.notes)
                panel.begin(origin_ns)

            with _scraping(pages, live, writer), live_panel(load, loose_lengths=live.loose_lengths) as panel:
                ending = (run_here if live.workers == 1 else run_on_workers)(
                    Job(load, plan),
                    _FolderRecorder(writer, loaded.graph, make_redactor(live), panel, stop.reason),
                    begin,
                )
            result = Run(writer.folder, writer.finish(ending, stop.signalled))
    stop.raise_if_signalled(result)
    return result


@attrs.frozen
class _FolderRecorder:
    writer: RunWriter
    graph: Graph
    redactor: Redactor
    panel: LivePanel
    signalled: Callable[[], str | None]

    def stop_reason(self) -> str | None:
        return self.signalled() or too_many_records(self.writer.tally)

    def admitted(self, admission: Admission) -> None:
        self.writer.admitted(admission)

    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        if replies:
            self.writer.append(OUTPUTS, [self._output(reply) for reply in replies])
        requests = self.graph.requests
        for serial, record in records:
            if (frozen := requests[serial % len(requests)].frozen) and frozen.lengths_estimated:
                record.input_length = record.output_length = None
            self.writer.add(serial, record)
        self.writer.flush()
        self.panel.add([record for _, record in records])

    def stands_at(self, in_flight: int, window: Window | None) -> None:
        self.panel.refresh(in_flight, window)

    def _output(self, reply: FrozenReply) -> Output:
        request = self.graph.requests[reply.index]
        assert request.frozen
        call = self.graph.recorded[request.frozen.key]
        # Both sides lose the same secrets, so that equal outputs stay equal.
        outputs = call.output and self.redactor.reply(call.output), self.redactor.reply(reply.output)
        return Output(request.id, call.digest, request.model, reply.model, *outputs)


def options_without_secrets(live: LiveOptions) -> dict[str, Any]:
    stored = attrs.asdict(live)
    masked, _ = split_credentials(live.extra_body, mask=True)
    try:
        msgspec.json.encode(live.extra_body)
    except TypeError as error:
        raise InputError(f"--extra-body is not JSON: {error}.") from None
    text = msgspec.json.encode(masked).decode()
    hidden = make_redactor(live).reply(text)
    return stored | {
        "urls": [str(Address.parse(url)) for url in live.urls],
        "metrics_urls": [str(metrics_address(url)) for url in live.metrics_urls],
        "headers": list(live.headers),
        "extra_body": masked if hidden == text else hidden,
    }


def _without_cached_replies(trace: Trace) -> Trace:
    """A prompt never depends on a live reply, so the server cannot hit one. The folder's graph then says the same."""
    tokens = sum(repeated for _, repeated in trace.graph.repeated_replies.values())
    if not tokens:
        return trace
    share = tokens / sum(request.input_length for request in trace.graph.requests)
    note = (
        f"The trace's prompts repeat earlier replies, but a replay never sends a live reply back. So the server "
        f"computes up to {tokens:,} more prompt tokens than for the real agents, {share:.1%} of all. "
        f"To simulate the same, use {option('cached_replies', 'never')} or this run's folder."
    )
    log.warning(note)
    stripped = trace.after(TraceOptions(cached_replies="never"))
    return attrs.evolve(stripped, notes=(*trace.notes, note), doubts=(*trace.doubts, note))


def _check_frozen(trace: Trace, live: LiveOptions, *, steady: bool) -> None:
    frozen = trace.graph.frozen_inputs.values()
    if not frozen:
        return
    if any(step.token_scale not in (None, 1) for step in trace.transforms):
        raise InputError("Frozen inputs are sent as they are, so --token-scale cannot apply. Convert the trace first.")
    if steady or any((step.repeat or 1) > 1 for step in trace.transforms):
        raise InputError(
            "Copies of a frozen input are the same bytes, so the server would answer them from its cache. To repeat "
            "a recording's shape with fresh prompts, run dagreplay convert on it first, and replay that."
        )
    if any(item.key not in trace.graph.recorded and not item.unreplayable for item in frozen):
        raise InputError("A run folder keeps no recorded inputs. Replay the journal or branch log itself.")
    if any(value is not None for value in live.extra_body.values()):
        log.warning("--extra-body is not added to frozen inputs.")


def _check_open_files(load: Load, live: LiveOptions) -> None:
    limit = raise_open_file_limit()
    resuming = sum(not play.caught.wait_ns for play in load.in_progress)
    at_once = max(resuming, due_at_origin(load.source(0)))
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


def _announce(load: Load) -> None:
    graph, options = load.graph, load.options
    if options.steady:
        primed_tokens = sum(graph.requests[serial % len(graph.requests)].input_length for serial in load.primers)
        log.info(
            f"Priming the cache for {counted(len(load.in_progress), 'play')} in progress, with {primed_tokens:,} "
            f"tokens. Then {format_duration(options.warmup_s)} of warm-up, a window of "
            f"{format_duration(options.duration_s)}, and at most {format_duration(options.grace_s)} for it to end."
        )
        return
    estimated = "about " if any(frozen.lengths_estimated for frozen in graph.frozen_inputs.values()) else ""
    log.info(
        f"Replaying {counted(len(graph.requests), 'request')} in {counted(len(graph.plays), 'play')}: "
        f"{estimated}{sum(r.input_length for r in graph.requests):,} tokens in, "
        f"{sum(r.output_length for r in graph.requests):,} out. "
        f"It will take at least {format_duration(shortest_duration_ns(graph, load.source(0)) / NS_PER_S)}."
    )


def _readable_pages(live: LiveOptions) -> list[Page]:
    found = readable(pages := metrics_pages(live))
    for page in pages:
        if live.metrics_urls and page not in found:
            log.warning(f"{page.address} has no metrics of vLLM, SGLang, Dynamo or llama.cpp, so it is not scraped.")
    return found


def _scraping(pages: list[Page], live: LiveOptions, writer: RunWriter) -> AbstractContextManager[None]:
    return scraping(pages, live.scrape_s, writer.create(SCRAPED)) if pages else nullcontext()


def _describe(plan: Plan, pages: list[Page]) -> dict[str, Any]:
    endpoints = [
        {
            "url": str(target.address),
            "models": {name: {**attrs.asdict(m), "dialect": m.dialect.name} for name, m in target.models.items()},
        }
        for target in plan.targets
    ]
    models = dict.fromkeys(served.name for target in plan.targets for served in target.models.values())
    where = ", ".join(str(target.address) for target in plan.targets)
    description = f"{', '.join(models)} at {where}" if models else where
    return {"description": description, "endpoints": endpoints, "scraped": [str(page.address) for page in pages]}
