"""The page of a sweep."""

from collections.abc import Iterator
from datetime import datetime

import attrs

from dagreplay.analysis.settings import date_in_words, options_in_words, setting_name, setting_value, sources_in_words
from dagreplay.capacity.sweep_result import Sweep
from dagreplay.reporting import markup
from dagreplay.reporting.markup import Tone, section
from dagreplay.reporting.sweep_figures import sweep_panels

_REMARK_TONES: dict[str, Tone] = {"meets": "good", "misses": "bad", "failed": "bad", "underloaded": "mixed"}


def sweep_page(sweep: Sweep) -> bytes:
    return markup.page(sweep.title, _parts(sweep))


def _parts(sweep: Sweep) -> Iterator[str]:
    yield from _verdicts(sweep)
    table = sweep.points_table()
    yield from map(markup.paragraph, table.notes)
    yield section("What was run", markup.facts(_what_was_run(sweep)))
    if panels := sweep_panels(sweep):
        scope = "in the steady window" if sweep.manifest.options.get("steady") else "while all lanes were busy"
        yield section(f"Metrics, {scope}", markup.panels(panels))
    yield section("Points", markup.highlighted(attrs.evolve(table, title="", notes=()), _REMARK_TONES))
    if beside := sweep.prediction_table():
        yield section(beside.title, attrs.evolve(beside, title=""))


def _verdicts(sweep: Sweep) -> Iterator[str]:
    is_sound = sweep.exit_code == 0
    if winner := sweep.winner:
        is_sure = is_sound and all(answer.settled for answer in sweep.answers)
        yield markup.verdict(winner.text, "good" if is_sure else "mixed")
    for answer in sweep.answers:
        is_sure = is_sound and answer.settled and answer.monotonic
        yield markup.verdict(answer.text, "bad" if answer.value is None else "good" if is_sure else "mixed")
    if sweep.targets and not sweep.answers and not any(point.row.meets_targets for point in sweep.points):
        yield markup.verdict("No point meets the targets.", "bad")


def _what_was_run(sweep: Sweep) -> dict[str, str]:
    manifest = sweep.manifest
    varied = [f"{setting_name(key)} {setting_value(key, values)}" for key, values in manifest.vary.items()]
    facts = {
        "sweep": f"{'live' if sweep.is_live else 'simulated'}, with dagreplay {manifest.dagreplay_version}",
        "date": manifest.started_at and date_in_words(datetime.fromisoformat(manifest.started_at)),
        "trace": manifest.sources and sources_in_words(manifest.sources),
        "server" if sweep.is_live else "base server": manifest.server["description"],
        "predicted with": sweep.prediction and sweep.prediction.manifest.server["description"],
        "varied": "; ".join([*varied, *[f"a search for {manifest.find}"] * bool(manifest.find)]),
        "targets": str(sweep.targets) if sweep.targets else "none",
        "options": options_in_words(manifest.options),
    }
    return {name: text for name, text in facts.items() if text}
