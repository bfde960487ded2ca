"""What the README, the docs and the notebooks show must work."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.servers import announcing_server
from tests.conftest import ROOT
from tests.support.processes import COMMAND

pytestmark = pytest.mark.integration


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_readmes_commands_run():
    """Its ports are swapped for free ones."""
    lines = [
        line
        for block in code_blocks(ROOT / "README.md", "sh")
        for line in block.splitlines()
        if line.startswith("dagreplay ")
    ]
    assert len(lines) > 8
    urls = {}
    with ExitStack() as servers:
        for line in lines:
            _, *arguments = (urls.get(word, word) for word in shlex.split(line, comments=True))
            if arguments[-1] == "&":
                at = arguments.index("--port") + 1
                port, arguments[at] = arguments[at], "0"
                urls[f"http://localhost:{port}"] = servers.enter_context(announcing_server([*COMMAND, *arguments[:-1]]))
            else:
                done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
                assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_a_pages_python_runs_as_a_plain_script(page):
    Path("script.py").write_text("\n".join(code_blocks(page, "python")), encoding="utf-8")
    subprocess.run([sys.executable, "script.py"], check=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_with_no_outside_data(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=600)
    shown = [kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})]
    assert {"text/html", "application/vnd.plotly.v1+json"} <= set(shown)
