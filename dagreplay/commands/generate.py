"""`generate`: plays for those who have no trace, or cannot share theirs."""

from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

import attrs

from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.display import print_tables
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.traces.detection import PROFILE, PROFILE_SUFFIX
from dagreplay.traces.generating.building import generated_graph
from dagreplay.traces.generating.fitting import fit_profile
from dagreplay.traces.generating.likeness import Likeness
from dagreplay.traces.generating.measuring import Measured, measure
from dagreplay.traces.generating.profile import Profile
from dagreplay.traces.generating.profile_file import profile_text, read_profile
from dagreplay.traces.inputs import Source
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import Trace, TraceLike, loaded_without_summary
from dagreplay.traces.writer import convert
from graphcore.errors import InputError
from graphcore.transforms import TraceOptions
from graphcore.wording import counted, option

_ENOUGH_PLAYS = 30
_REQUESTS_COMPARED = 200_000
_LARGE_FILE_IDS = 100_000_000
_LABELS = {"plays", "seed", "name", "model"}
"""Changing only these leaves the workload as it was."""


@with_keywords
def generate(
    profile: PathLike | None = None,
    *,
    like: TraceLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    changes: Annotated[Mapping[str, Any], Profile],
    read_options: ReadOptions,
) -> Trace:
    """Invent plays from distributions: the defaults, those in a `profile` file, or those fitted to the trace `like`.

    Keywords change any of them. A distribution is a number, or text such as "100..300" or "p50=200 p90=800".
    An `out` that ends in .toml gets the profile, which has nothing of `like` but numbers. Any other gets the trace.
    """
    if profile is not None and like is not None:
        raise InputError(f"A profile and {option('like')} each give all the distributions. Keep one.")
    if like is None and read_options != ReadOptions():
        raise InputError(
            f"Options for reading, such as {option('block_size')}, need a trace to read: {option('like')}."
        )
    path = None if out is None else Path(out)
    if path and path.name.lower().endswith(f"{PROFILE_SUFFIX}.gz"):
        raise InputError(f"{out}: a profile is not gzipped. End the name in .toml, or for the trace in .jsonl.gz.")
    with collector_paused():
        base, original, files = _base(profile, like, read_options)
        chosen = attrs.evolve(base, **changes)
        if path:
            require_replaceable(path, overwrite=overwrite, inputs=files)
        for key in sorted(chosen.unused_keys() & changes.keys()):
            log.warning(f"{option(key)} has no effect, since the profile gives what it describes no chance to happen.")
        graph, pauses = generated_graph(chosen)
        trace = Trace(graph, [Source("generate", PROFILE.name)], files=files, pauses=pauses)
        if original:
            _compare(original, trace, should_agree=changes.keys() <= _LABELS)
        if path:
            _write(trace, chosen, path, overwrite)
    return trace


def _base(
    profile: PathLike | None, like: TraceLike | None, read_options: ReadOptions
) -> tuple[Profile, Measured | None, tuple[Path, ...]]:
    """The profile before any changes, the trace that it was fitted to, and the files that were read."""
    if like is not None:
        loaded = loaded_without_summary(like, TraceOptions(), read_options)
        loaded.warn_of_estimates()
        original = measure(loaded.graph, loaded.pauses)
        return fit_profile(original), original, loaded.files
    if profile is None:
        return Profile(), None, ()
    path = Path(profile).expanduser()
    if path.suffix.lower() != PROFILE_SUFFIX:
        raise InputError(f"{profile}: a profile's name ends in .toml. To imitate a trace, use {option('like')}.")
    try:
        return read_profile(path, str(profile)), None, (path.absolute(),)
    except OSError as error:
        raise InputError(f"{profile}: {error.strerror}. Name a profile.") from None


def _compare(original: Measured, trace: Trace, *, should_agree: bool) -> None:
    plays = len(trace.graph.plays)
    # Plays are in random order, so the first of a large trace stand for all of it.
    sample = trace.transform(plays=max(1, plays * _REQUESTS_COMPARED // trace.graph.first_index[-1]))
    likeness = Likeness.of(original, measure(sample.graph, sample.pauses))
    print_tables([likeness.table()], text := StringIO())
    log.info(text.getvalue().rstrip())
    if (fitted_plays := len(original.arrival_s)) < _ENOUGH_PLAYS:
        log.warning(f"The fit rests on {counted(fitted_plays, 'play')}, so it lacks what is rare in your workload.")
    if should_agree and (far_off := likeness.far_off()):
        log.warning(
            f"The generated plays are over 20% off in: {'; '.join(far_off)}. Their capacity may differ too. "
            f"More {option('plays')} or another {option('seed')} may come closer."
        )


def _write(trace: Trace, profile: Profile, path: Path, overwrite: bool) -> None:
    if path.suffix.lower() == PROFILE_SUFFIX:
        with replacing(path) as file:
            file.write(profile_text(profile).encode())
        return
    if (ids := sum(trace.graph.prompts.depth)) > _LARGE_FILE_IDS:
        log.warning(
            f"The file will list {ids:,} hash ids, at up to 9 bytes each before gzip. A profile, from an "
            f"{option('out')} that ends in .toml, takes a few lines, and every command accepts it as a trace."
        )
    convert(trace, path, overwrite=overwrite)
