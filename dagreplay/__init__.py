"""Replay LLM agent traces, simulated or live. This package is the only public import."""

from importlib import import_module
from typing import TYPE_CHECKING

from dagreplay.own_packages import claim_own_packages

if TYPE_CHECKING:
    from dagreplay.analysis.comparison import Comparison, compare
    from dagreplay.analysis.explanation import Explanation, explain
    from dagreplay.planning.calibration import calibrate
    from dagreplay.planning.calibration_result import Calibration
    from dagreplay.planning.sweep_result import Sweep, load_sweep
    from dagreplay.planning.sweeping import sweep
    from dagreplay.recording.journal import Dependency, Journal
    from dagreplay.recording.proxy import record
    from dagreplay.replay.demonstration import demo
    from dagreplay.replay.live_run import run
    from dagreplay.replay.simulation import presets, simulate
    from dagreplay.reporting.exports import export
    from dagreplay.reporting.page import report
    from dagreplay.runs.run import Run, load_run
    from dagreplay.runs.verification import verify
    from dagreplay.serving.endpoint import serve
    from dagreplay.traces.example import example_trace
    from dagreplay.traces.overview import inspect
    from dagreplay.traces.trace import Trace, load
    from dagreplay.traces.writer import convert
    from graphcore.errors import InputError, RunError, UnreplayableBranchError
    from graphcore.graph import Request
    from sim.batching.routers import ReplicaView
    from sim.latency import Latency

__all__ = [
    "Calibration",
    "Comparison",
    "Dependency",
    "Explanation",
    "InputError",
    "Journal",
    "Latency",
    "ReplicaView",
    "Request",
    "Run",
    "RunError",
    "Sweep",
    "Trace",
    "UnreplayableBranchError",
    "calibrate",
    "compare",
    "convert",
    "demo",
    "example_trace",
    "explain",
    "export",
    "inspect",
    "load",
    "load_run",
    "load_sweep",
    "presets",
    "record",
    "report",
    "run",
    "serve",
    "simulate",
    "sweep",
    "verify",
]

# Imported on first use, so that a command pays only for its own libraries.
_NAMES_BY_MODULE = {
    "dagreplay.analysis.comparison": ("Comparison", "compare"),
    "dagreplay.analysis.explanation": ("Explanation", "explain"),
    "dagreplay.planning.calibration": ("calibrate",),
    "dagreplay.planning.calibration_result": ("Calibration",),
    "dagreplay.planning.sweep_result": ("Sweep", "load_sweep"),
    "dagreplay.planning.sweeping": ("sweep",),
    "dagreplay.recording.journal": ("Dependency", "Journal"),
    "dagreplay.recording.proxy": ("record",),
    "dagreplay.replay.demonstration": ("demo",),
    "dagreplay.replay.live_run": ("run",),
    "dagreplay.replay.simulation": ("presets", "simulate"),
    "dagreplay.reporting.exports": ("export",),
    "dagreplay.reporting.page": ("report",),
    "dagreplay.runs.run": ("Run", "load_run"),
    "dagreplay.runs.verification": ("verify",),
    "dagreplay.serving.endpoint": ("serve",),
    "dagreplay.traces.example": ("example_trace",),
    "dagreplay.traces.overview": ("inspect",),
    "dagreplay.traces.trace": ("Trace", "load"),
    "dagreplay.traces.writer": ("convert",),
    "graphcore.errors": ("InputError", "RunError", "UnreplayableBranchError"),
    "graphcore.graph": ("Request",),
    "sim.batching.routers": ("ReplicaView",),
    "sim.latency": ("Latency",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                claim_own_packages()
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'dagreplay' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
