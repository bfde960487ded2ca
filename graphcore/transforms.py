"""The trace options, as pure functions from graph to graph."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import islice
from typing import Any, Literal

import attrs
from msgspec.structs import replace

from graphcore.child_waits import without_child_waits
from graphcore.copies import prefix_of, renamed_play
from graphcore.declaring import declared
from graphcore.draws import shuffled, uniforms
from graphcore.errors import InputError, require_amount, require_amount_or_zero, require_count
from graphcore.graph import Graph, Play, Request, make_play
from graphcore.idle import cap_idle
from graphcore.limits import MAX_REQUESTS, MAX_TIME_NS, MAX_TOKENS
from graphcore.narrowing import only
from graphcore.options import seed_option
from graphcore.prefix_tree import join_trees
from graphcore.replies import with_repeated_replies, without_repeated_replies
from graphcore.tree_builder import resample
from graphcore.units import s_to_ns
from graphcore.validation import in_dependency_order
from graphcore.wording import option

CachedReplies = Literal["auto", "always", "never"]
Floors = Literal["all", "roots"]


@attrs.frozen(kw_only=True)
class TraceOptions:
    """Changes to a trace. They apply in this order."""

    only: str | None = declared(
        "Keep one play; or one request and all that depend on it; or one session and those that it spawned."
    )
    plays: int | None = declared("Keep the first N plays.", check=require_count)
    sample: int | None = declared("Keep N plays, chosen at random.", check=require_count)
    seed: int | None = seed_option()
    token_scale: float | None = declared(
        "Scale prompt and output lengths, keeping the shape of prefix sharing.", check=require_amount
    )
    max_context: int | None = declared(
        "Leave out each request that needs more tokens than this, and all that depend on it.", check=require_count
    )
    max_idle_s: float | None = declared(
        "Shorten to this each stretch in which a play does nothing.", check=require_amount_or_zero
    )
    time_scale: float | None = declared(
        "Multiply floors and delays by this; 0 leaves only the order.", check=require_amount_or_zero
    )
    floors: Floors = declared(
        "With roots, only roots keep their recorded start and the wait for a child is no delay, "
        "so a faster server finishes a play sooner.",
        "all",
    )
    cached_replies: CachedReplies = declared(
        "Whether a reply's tokens can be cache hits for the next turn. With auto, where the trace says so.",
        "auto",
    )
    repeat: int | None = declared("Make K copies of the plays, each with its own ids and prompts.", check=require_count)


def combined(steps: Sequence[TraceOptions]) -> TraceOptions:
    """Several steps as one, for showing and comparing what a trace went through."""

    def merged(name: str, merge: Callable[[list[Any]], Any]) -> Any:
        given = [value for step in steps if (value := getattr(step, name)) is not None]
        return merge(given) if given else None

    return TraceOptions(
        only=merged("only", lambda names: names[-1]),
        seed=next((step.seed for step in reversed(steps) if step.sample), None),
        **{name: merged(name, min) for name in ("plays", "sample", "max_context", "max_idle_s")},
        **{name: merged(name, math.prod) for name in ("token_scale", "time_scale", "repeat")},
        cached_replies=next((s.cached_replies for s in reversed(steps) if s.cached_replies != "auto"), "auto"),
        floors="roots" if any(step.floors == "roots" for step in steps) else "all",
    )


def apply_options(graph: Graph, options: TraceOptions) -> tuple[Graph, list[str]]:
    """The changed graph, and what the user should be told about it."""
    notes: list[str] = []
    if options.only is not None:
        graph = only(graph, options.only)
    if options.plays is not None:
        graph = _kept_plays(graph, range(len(graph.plays))[: options.plays])
    if options.sample is not None:
        drawn = shuffled(len(graph.plays), uniforms(options.seed or 0, "sample"))
        graph = _kept_plays(graph, sorted(islice(drawn, options.sample)))
    if options.token_scale not in (None, 1):
        graph = _scale_tokens(graph, Fraction(str(options.token_scale)))
    if options.max_context is not None:
        graph, notes = _fit_context(graph, options.max_context)
    if options.floors == "roots":  # Before times change, while delays and recorded durations still agree.
        graph = attrs.evolve(graph, plays=tuple(without_child_waits(graph, play) for play in graph.plays))
    if options.max_idle_s is not None:
        max_idle_ns = s_to_ns(options.max_idle_s)
        graph = attrs.evolve(graph, plays=tuple(cap_idle(play, max_idle_ns) for play in graph.plays))
    if options.time_scale not in (None, 1):
        graph = _scale_time(graph, Fraction(str(options.time_scale)))
    if options.floors == "roots":
        graph = _map_requests(graph, lambda request: replace(request, not_before_ns=0) if request.edges else request)
    if options.cached_replies != "auto":
        graph = (with_repeated_replies if options.cached_replies == "always" else without_repeated_replies)(graph)
    if options.repeat is not None and options.repeat > 1:
        graph = _repeat(graph, options.repeat)
    return graph, notes


def _map_requests(graph: Graph, change: Callable[[Request], Request]) -> Graph:
    plays = tuple(make_play(play.id, tuple(map(change, play.requests))) for play in graph.plays)
    return attrs.evolve(graph, plays=plays)


def _multiplier(scale: Fraction) -> Callable[[int], int]:
    """Multiplies exactly, rounding half up."""
    numerator, denominator = scale.as_integer_ratio()
    return lambda value: (2 * value * numerator + denominator) // (2 * denominator)


def _kept_plays(graph: Graph, numbers: Sequence[int]) -> Graph:
    indexes = [index for number in numbers for index in range(*graph.first_index[number : number + 2])]
    plays = tuple(graph.plays[number] for number in numbers)
    return attrs.evolve(graph, plays=plays, prompts=graph.prompts.select(indexes))


def _scale_tokens(graph: Graph, scale: Fraction) -> Graph:
    scaled = _multiplier(scale)
    if scaled(max(max(request.input_length, request.output_length) for request in graph.requests)) > MAX_TOKENS:
        raise InputError(
            f"{option('token_scale')} makes a request longer than {MAX_TOKENS:,} tokens. Use a smaller scale."
        )

    def resize(request: Request) -> Request:
        carried = {key: value for key, value in (request.carried or {}).items() if key != "output_token_ids"}
        input_length = max(1, scaled(request.input_length))
        return replace(
            request,
            input_length=input_length,
            # Rounded down, so that it still fits both the reply and the prompt's growth.
            reply_tokens=min(request.reply_tokens * scale.numerator // scale.denominator, input_length - 1),
            output_length=request.output_length and max(1, scaled(request.output_length)),
            carried=carried or None,
        )

    resized = _map_requests(graph, resize)
    block_tokens = max(1, int(graph.prompts.block_tokens * min(scale, Fraction(1))))
    lengths = [request.input_length for request in resized.requests]
    return attrs.evolve(resized, prompts=resample(graph.prompts, block_tokens, scale, lengths))


def _fit_context(graph: Graph, max_tokens: int) -> tuple[Graph, list[str]]:
    plays: list[Play] = []
    kept_indexes: list[int] = []
    shortened = 0
    for first_index, play in graph.indexed_plays():
        lost: set[str] = set()
        for request in in_dependency_order(play.requests):
            too_long = request.input_length + request.output_length > max_tokens
            if too_long or any(edge.parent in lost for edge in request.edges):
                lost.add(request.id)
        rows = [row for row, request in enumerate(play.requests) if request.id not in lost]
        if rows:
            plays.append(make_play(play.id, tuple(play.requests[row] for row in rows)))
            kept_indexes += (first_index + row for row in rows)
            shortened += bool(lost)
    if not plays:
        smallest = min(r.input_length + r.output_length for r in graph.requests if not r.edges)
        raise InputError(
            f"{option('max_context', max_tokens)} leaves no request: the smallest root needs {smallest:,} tokens. "
            f"Raise it, or shrink the trace with {option('token_scale')}."
        )
    note = (
        f"{option('max_context', max_tokens)} left out {len(graph.requests) - len(kept_indexes):,} of "
        f"{len(graph.requests):,} requests: {len(graph.plays) - len(plays):,} of {len(graph.plays):,} plays "
        f"are lost and {shortened:,} are cut short."
    )
    return attrs.evolve(graph, plays=tuple(plays), prompts=graph.prompts.select(kept_indexes)), [note]


def _scale_time(graph: Graph, scale: Fraction) -> Graph:
    scaled = _multiplier(scale)

    def stretched(time_ns: int) -> int:
        if (result_ns := scaled(time_ns)) > MAX_TIME_NS:
            raise InputError(f"{option('time_scale')} makes a floor or a delay too long to count. Use a smaller scale.")
        return result_ns

    def stretch(request: Request) -> Request:
        edges = tuple([replace(edge, delay_ns=stretched(edge.delay_ns)) for edge in request.edges])
        return replace(request, not_before_ns=stretched(request.not_before_ns), edges=edges)

    return _map_requests(graph, stretch)


def _repeat(graph: Graph, copies: int) -> Graph:
    if copies * len(graph.requests) > MAX_REQUESTS:
        raise InputError(f"{option('repeat', copies)} makes more than {MAX_REQUESTS:,} requests. Use fewer copies.")
    prefixes = [prefix_of(graph, copy) for copy in range(1, copies)]
    plays = (*graph.plays, *(renamed_play(play, prefix) for prefix in prefixes for play in graph.plays))
    trees = [graph.prompts, *map(graph.prompts.with_scope_prefix, prefixes)]
    return attrs.evolve(graph, plays=plays, prompts=join_trees(trees))
