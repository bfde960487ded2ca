"""What was run, in words."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs

from dagreplay.runs.run import Run
from dagreplay.runs.targets import Targets
from dagreplay.support.basics import as_stored
from dagreplay.traces.reading import ReadOptions
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from live.options import LiveOptions

_NOT_SETTINGS = {"description", "endpoints", "salt", "transforms", "scraped", "awaits_plays"}
_TRACE_SETTINGS = {*attrs.fields_dict(TraceOptions), *attrs.fields_dict(ReadOptions)}
_DEFAULTS = as_stored(
    {
        field.name: field.default
        for group in (ReadOptions, TraceOptions, ReplayOptions, LiveOptions, Targets)
        for field in attrs.fields(group)
        if isinstance(field.default, str | int | float)
    }
)
_UNITS = {"_gb_per_s": " GB/s", "_ms": " ms", "_s": " s", "_mb": " MB"}
_NAMES = {
    "ttft_ms": "TTFT target",
    "itl_ms": "ITL target",
    "play_time_s": "play time target",
    "scrape_s": "scrape every",
}
_CAPITALS = {"ttft": "TTFT", "itl": "ITL", "kv": "KV", "url": "URL", "urls": "URL", "api": "API", "gpu": "GPU"}
_MODES = {"sim": "simulated", "live": "live", "imported": "imported from another tool"}
_SOURCES_NAMED = 3


def setting_name(key: str) -> str:
    bare = next((key.removesuffix(suffix) for suffix in _UNITS if key.endswith(suffix)), key)
    return _NAMES.get(key) or " ".join(
        _CAPITALS.get(word, word) for word in bare.replace(".", " ").replace("_", " ").split()
    )


def setting_value(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        number = f"{value:,.10g}"
        return number + next((unit for suffix, unit in _UNITS.items() if key.endswith(suffix)), "")
    if isinstance(value, Mapping) and value:
        return ", ".join(f"{name} = {_nested(item)}" for name, item in value.items())
    if isinstance(value, list | tuple) and value:
        return ", ".join(map(_nested, value))
    return str(value or "not set")


def _nested(value: object) -> str:
    text = setting_value("", value)
    return f"({text})" if isinstance(value, Mapping | list | tuple) else text


def options_in_words(options: Mapping[str, Any]) -> str:
    """Those that are not at their default."""
    given = [
        setting_name(key) + ("" if value is True else f" {setting_value(key, value)}")
        for key, value in options.items()
        if key not in {*_NOT_SETTINGS, "urls"} and value != _DEFAULTS.get(key) and value not in ([], {}, ())
        if value is not None and value is not False
    ]
    return "; ".join(given) or "the defaults"


def sources_in_words(sources: Sequence[Mapping[str, str]]) -> str:
    named = [f"{source['path']} ({source['format']})" for source in sources[:_SOURCES_NAMED]]
    more = f" and {len(sources) - len(named):,} more" if len(sources) > len(named) else ""
    return ", ".join(named) + more or "made in Python"


def date_in_words(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def what_was_run(run: Run) -> dict[str, str]:
    manifest = run.manifest
    return {
        "run": f"{_MODES[manifest.mode]}, with dagreplay {manifest.dagreplay_version}",
        "date": date_in_words(datetime.fromisoformat(manifest.started_at)),
        "trace": sources_in_words(manifest.sources),
        "server": manifest.server["description"],
        "options": options_in_words(manifest.options),
    }


def changed_settings(runs: Sequence[Run]) -> dict[str, list[object]]:
    """Each run's value, for the settings that all of them have and that differ."""
    # Equal graphs had the same effective trace options, even if one run got them from a converted file.
    same_trace = len({run.manifest.trace_digest for run in runs}) == 1

    def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
        for key, value in table.items():
            if key not in _NOT_SETTINGS and not (same_trace and key in _TRACE_SETTINGS):
                is_section = isinstance(value, Mapping) and prefix.startswith("server")
                yield from flat(value, f"{prefix}{key}.") if is_section else [(prefix + key, value)]

    first, *others = (dict([*flat(run.manifest.options), *flat(run.manifest.server, "server ")]) for run in runs)
    return {
        key: [value, *(other[key] for other in others)]
        for key, value in first.items()
        if all(key in other for other in others) and any(other[key] != value for other in others)
    }
