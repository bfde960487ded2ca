"""Commands that read run folders."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import dagreplay
from dagreplay.cli.shared import Json, Out, Overwrite, show, show_path

Folder = Annotated[Path, Parameter(name="DIR", help="A run folder.")]


def import_(
    file: Annotated[Path, Parameter(name="FILE", help="A request table, or a load generator's per-request results.")],
    /,
    *,
    out: Out = None,
    benchmark: Annotated[int | None, Parameter(help="Which of the file's benchmarks to take, from 1.")] = None,
    loop: Annotated[
        Literal["auto", "open", "closed"],
        Parameter(help="Whether requests kept their times (open), or each waited for another to end (closed)."),
    ] = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> int:
    show(lambda: dagreplay.import_run(file, out, benchmark=benchmark, loop=loop, overwrite=overwrite), json=json)
    return 0  # Failures in the measurement are not failures of the import.


def verify(folder: Folder, /, *, json: Json = False) -> int:
    return show(lambda: dagreplay.verify(folder), json=json)


def explain(
    folder: Folder,
    subject: Annotated[str | None, Parameter(name="ID", help="A play or a request. By default, the whole run.")] = None,
    /,
    *,
    json: Json = False,
) -> int:
    return show(lambda: dagreplay.explain(folder, subject), json=json)


def compare(
    first: Annotated[Path, Parameter(name="A", help="A run folder, or the journal or branch log that B replayed.")],
    second: Annotated[
        Path | None, Parameter(name="B", help="Another run. Without it, A's outputs are held against its recording.")
    ] = None,
    /,
    *,
    fail_if: Annotated[
        list[str] | None,
        Parameter(
            help="Exit with 1 if B is worse than A by more than this, and by more than the noise. "
            "As in --fail-if 'ttft_ms.p90>10%' --fail-if 'output_tokens_per_s>5%'."
        ),
    ] = None,
    json: Json = False,
) -> int:
    return show(lambda: dagreplay.compare(first, second, fail_if=fail_if or ()), json=json)


def report(
    folder: Annotated[Path, Parameter(name="DIR", help="The folder of a run, a sweep or a plan.")],
    /,
    *others: Annotated[Path, Parameter(name="OTHER", help="Any number of runs, to compare with the first.")],
    out: Annotated[Path | None, Parameter(help="The page to write. By default, it goes into the last folder.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    show_path(dagreplay.report(folder, *others, out=out, overwrite=overwrite), json=json)


def export(
    folder: Folder,
    /,
    *,
    to: Annotated[Literal["parquet", "csv", "perfetto", "aiperf"], Parameter(help="The format.")],
    out: Annotated[Path | None, Parameter(help="The file to write (a folder for aiperf). By default, in DIR.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    show_path(dagreplay.export(folder, to, out=out, overwrite=overwrite), json=json)
