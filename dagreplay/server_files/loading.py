"""Reads a preset or a server file, with settings laid over it."""

import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import attrs
import msgspec

from dagreplay.support.basics import PathLike
from dagreplay.support.toml_file import read_toml
from graphcore.declaring import declared
from graphcore.errors import InputError
from sim.config import Batching, Pool, Section, ServerConfig
from sim.latency import LatencyModel
from sim.presets import DEFAULT_PRESET, PRESETS
from sim.scenario import Scenario

ServerLike: TypeAlias = PathLike | Mapping[str, Any] | LatencyModel | None
"""A preset's or a model's name, a TOML file, its keys as a mapping, or a latency function."""
Settings: TypeAlias = Mapping[str, Any]

_MODELS: dict[str, type[ServerConfig]] = {model.__struct_config__.tag: model for model in get_args(ServerConfig)}
_AnyPool = TypeVar("_AnyPool", bound=Pool)
_PREFILL = "prefill."
_FUNCTION_KEYS = ("router", "queue", "prefill.router", "prefill.queue")
_REMEDIES = {
    "token_curve": "Give points of [tokens, milliseconds], such as [[1, 6.5], [128, 23.5]]. "
    "From point to point, the tokens must rise from 1 or more, and the milliseconds must not fall",
}


def load_scenario(server: ServerLike, settings: Settings | None = None, *, option: str = "--set") -> Scenario:
    latency = server if callable(server) else None
    name, keys = ("the latency function", {"model": "fixed"}) if callable(server) else _base_keys(server)
    changes = dict(_flattened(settings or {}))
    if changes.get("model", keys["model"]) != keys["model"]:  # The old model's keys mean nothing to the new.
        keys = {key: value for key, value in keys.items() if key.startswith("client.")}
    places = dict.fromkeys(keys, name) | dict.fromkeys(changes, option)
    keys |= changes
    prefill_base = keys.pop("prefill", None) if keys["model"] == "batching" else None
    own = {key.removeprefix(_PREFILL): value for key, value in keys.items() if key.startswith(_PREFILL)}
    if is_pool_off := own.get("replicas") in (0, "0"):
        del keys["prefill.replicas"]
    functions: dict[str, Any] = {key: keys.pop(key) for key in _FUNCTION_KEYS if callable(keys.get(key))}
    config = _checked(keys, lambda key: places.get(key, name))
    if not isinstance(config, Batching):
        if key := next(iter(functions), None):
            raise InputError(f"Only the batching model has a {key}. Remove the {key}, or use that model.")
        return Scenario(config, {}, latency)
    if name in PRESETS and "kv_blocks" not in changes:
        config = _with_same_memory(config, PRESETS[name].config.block_tokens)
    if is_pool_off or (prefill_base is None and not own):
        functions = {key: function for key, function in functions.items() if not key.startswith(_PREFILL)}
        return Scenario(msgspec.structs.replace(config, prefill=None), functions, latency)
    if prefill_base is not None:
        folder = Path() if "prefill" in changes or isinstance(server, Mapping) else Path(name).expanduser().parent
        base = _prefill_server(prefill_base, folder, places["prefill"])
    elif "replicas" in own:
        base = config
        functions = {
            _PREFILL + key: functions[key] for key in functions.keys() & {"router", "queue"} - own.keys()
        } | functions
    else:
        key = _PREFILL + next(iter(own))
        raise InputError(f"{places[key]}: {key} is for a separate prefill pool. Give prefill.replicas too.")
    return Scenario(config.with_prefill(_changed_pool(base, own)), functions, latency)


def _prefill_server(server: object, folder: Path, place: str) -> Pool:
    """The preset or file that `prefill` names. A file's path starts from the folder of the file that names it."""
    if not isinstance(server, str | Path):
        raise InputError(f"{place}: prefill cannot be {server!r}. Give a [prefill] section, a preset or a file.")
    name, keys = _base_keys(server if server in PRESETS else folder / Path(server).expanduser(), f"{place}: prefill =")
    if keys["model"] != "batching" or keys.pop("prefill", None) or "prefill.replicas" in keys:
        raise InputError(
            f"{place}: prefill names {name}, which is not one pool of the batching model. Give one that is."
        )
    config = _checked(keys, lambda _: name)
    assert isinstance(config, Batching)
    return config


def _changed_pool(base: Pool, changes: Mapping[str, Any]) -> Pool:
    keys = dict(_flattened(msgspec.to_builtins(base.as_pool())))
    keys |= {key: value for key, value in changes.items() if not callable(value)}
    pool = msgspec.convert(_nested(keys), Pool, strict=False)
    return pool if "kv_blocks" in changes else _with_same_memory(pool, base.block_tokens)


def named_keys(server: ServerLike, settings: Settings | None) -> set[str]:
    """The keys that the user's file or settings give a value. A preset gives only its memory."""
    name, base = ("", {}) if server is None or callable(server) else _base_keys(server)
    base = {"kv_blocks": 0, "block_tokens": 0} if name in PRESETS else base
    return {*base, *dict(_flattened(settings or {}))}


def _with_same_memory(config: _AnyPool, former_block_tokens: int) -> _AnyPool:
    """A preset, or a pool that another is modelled on, stands for GPUs with so much memory, in blocks of any size."""
    kv_blocks = max(1, config.kv_blocks * former_block_tokens // config.block_tokens)
    return msgspec.structs.replace(config, kv_blocks=kv_blocks)


def _base_keys(server: PathLike | Mapping[str, Any] | None, named_by: str = "--server") -> tuple[str, dict[str, Any]]:
    server = DEFAULT_PRESET if server is None else server
    table: Mapping[str, Any]
    if isinstance(server, Mapping):
        name, table = "the server", server
    elif (name := str(server)) in PRESETS:
        table = msgspec.to_builtins(PRESETS[name].config)
    elif name in _MODELS and name != "batching" and not Path(name).is_file():
        table = {"model": name}
    elif name == "batching" and not Path(name).is_file():
        return _base_keys(None)
    else:
        table = _read_toml(name, named_by)
        if not table:
            raise InputError(f"{name}: the server file is empty. Check that it was saved.")
    return name, {"model": "batching", **dict(_flattened(table))}


def _read_toml(name: str, named_by: str) -> dict[str, Any]:
    try:
        return read_toml(Path(name).expanduser(), name, example='replicas = 8 or router = "prefix"')
    except OSError as error:
        known = ", ".join([*PRESETS, *_MODELS])
        raise InputError(f"{named_by} {name}: {error.strerror}. Give a TOML file, or one of: {known}.") from None


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value.item() if hasattr(value, "item") else value  # A numpy scalar.


def _nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, leaf = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, table)[leaf] = value
    return table


@cache
def _keys_of(section: type[Section]) -> dict[str, tuple[str, ...]]:
    """Each dotted key, with its choices if it is one of a few names."""
    keys: dict[str, tuple[str, ...]] = {}
    for field in msgspec.structs.fields(section):
        kinds = (field.type, *get_args(field.type))
        if inner := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None):
            keys |= {f"{field.name}.{key}": choices for key, choices in _keys_of(inner).items()}
        else:
            keys[field.name] = tuple(name for kind in kinds if get_origin(kind) is Literal for name in get_args(kind))
    return keys


def _checked(keys: dict[str, Any], place_of: Callable[[str], str]) -> ServerConfig:
    model_name = keys.pop("model")
    if not isinstance(model_name, str) or model_name not in _MODELS:
        raise InputError(f"{place_of('model')}: model is {model_name!r}. Use one of: {', '.join(_MODELS)}.")
    model = _MODELS[model_name]
    known, faults = _keys_of(model), []
    for key, value in keys.items():
        if key not in known:
            faults.append(f"{place_of(key)}: {_unknown_key(key, model_name, list(known))}")
            continue
        try:
            msgspec.convert(_nested({key: value}), model, strict=False)
        except msgspec.ValidationError as error:
            expected = _REMEDIES.get(key.rpartition(".")[2]) or re.sub(r" - at .*|`", "", str(error))
            expected = f"Use one of: {', '.join(known[key])}" if known[key] else expected
            faults.append(f"{place_of(key)}: {key} cannot be {value!r}. {expected}.")
    if faults:
        raise InputError(*faults)
    config: ServerConfig = msgspec.convert(_nested(keys), model, strict=False)
    return config


def _unknown_key(key: str, model_name: str, known: list[str]) -> str:
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in ("model", *known) if name.rpartition(".")[2] == leaf]
    near = misplaced or get_close_matches(key.lower(), known, n=1, cutoff=0.7)
    remedy = f"Did you mean {near[0]!r}?" if near else f"Its keys are: {', '.join(known)}."
    return f"the {model_name} model has no key {key!r}. {remedy}"


@attrs.frozen(kw_only=True)
class ServerOptions:
    """Which server to simulate."""

    server: ServerLike = declared(
        "A preset (see dagreplay presets), a TOML server file, or fixed, random or recorded.", text_form="text"
    )
    settings: Settings | None = declared(
        "Changes to the server's keys.", text_form="settings", text_name="set", example="replicas=8"
    )

    def scenario(self) -> Scenario:
        return load_scenario(self.server, self.settings)
