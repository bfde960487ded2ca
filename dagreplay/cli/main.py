"""The entry point: the table of commands, and how errors become exit codes."""

import keyword
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Group, Parameter

from dagreplay.support.version import VERSION

_COMMANDS = {
    "Replay": {
        "demo": ("replay", "Simulate an example, run it live on a built-in server, and compare the two."),
        "simulate": ("replay", "Replay traces on a simulated server."),
        "run": ("endpoints", "Replay traces against OpenAI- or Anthropic-compatible endpoints."),
        "presets": ("replay", "List the ready-made simulated servers."),
    },
    "Traces": {
        "inspect": ("traces", "Validate traces or agent logs, and show their shape and cache reuse."),
        "convert": ("traces", "Write traces as agentic Mooncake v2, without any recorded text."),
        "generate": ("generating", "Invent plays from distributions, or fit those to a trace."),
        "record": ("servers", "Record an agent's calls to a journal, as a pass-through proxy."),
        "show": ("recordings", "Print a recording's tree of sessions, or one call's input and reply."),
    },
    "Results": {
        "import": ("results", "Make a run folder from another tool's results, or from a table of requests."),
        "verify": ("results", "Recompute a run's deadlines and drain from its records."),
        "explain": ("results", "Say where the time of a run, a play or a request went."),
        "compare": ("results", "Compare two runs, or a frozen replay with its recording."),
        "report": ("results", "Write one HTML page for a run, several runs, a sweep or a plan."),
        "export": ("results", "Write a run as Parquet, CSV, a Perfetto trace or AIPerf's files."),
    },
    "Planning": {
        "plan": ("hardware", "Find which GPUs carry a load, how many, in what layout and at what cost."),
        "sweep": ("planning", "Try a grid of scenarios, or search for the capacity: simulated or live."),
        "estimate": ("planning", "Estimate a server file for a model on a type of GPU."),
        "calibrate": ("planning", "Fit a server file's step times to a run."),
        "serve": ("servers", "Serve a simulated server in real time, or play a journal back."),
    },
}


def _app() -> App:
    app = App(
        name="dagreplay",
        help="Replay LLM agent traces, simulated or live. Start with: dagreplay demo",
        help_format="plaintext",
        version=VERSION,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for heading, commands in _COMMANDS.items():
        group = Group.create_ordered(heading)
        for rank, (name, (module, summary)) in enumerate(commands.items()):
            # By name, so that only the chosen command's module is imported.
            app.command(
                f"dagreplay.cli.{module}:{name}{'_' * keyword.iskeyword(name)}",
                name=name,
                help=summary,
                group=group,
                sort_key=rank,
            )
    return app


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(("note: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _say(text: str) -> None:
    from dagreplay.support.display import printable

    with suppress(OSError):  # A terminal that has hung up must not stop a run from completing its folder.
        print(printable(text), file=sys.stderr, flush=True)


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit code."""
    from graphcore.errors import InputError, RunError

    log = logging.getLogger("dagreplay")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    try:
        exit_code = int(_app()(arguments, exit_on_error=False, print_error=False) or 0)
        sys.stdout.flush()  # Here, so that a failure is reported like any other.
        return exit_code
    except CycloptsError as error:
        _say(f"error: {error} See --help.")
        return 2
    except InputError as error:
        _say(f"error: {error}")
        return 2
    except RunError as error:
        _say(f"error: {error}")
        return 1
    except MemoryError:
        _say("error: out of memory. Use a smaller trace, or a machine with more memory.")
        return 2
    except BrokenPipeError:
        return 1
    except OSError as error:
        _say(f"error: {error.filename or 'standard output'}: {error.strerror or error}.")
        return 1
    except KeyboardInterrupt as interrupt:
        return int(getattr(interrupt, "exit_code", 130))


def main() -> None:
    # numpy would start a thread for each core, which costs start-up time and is never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed. In this order, each gets its own descriptor back.
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    exit_code = execute(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(exit_code)
