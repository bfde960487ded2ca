import logging
import os
import shutil
from pathlib import Path

import attrs
import pytest
from hypothesis import HealthCheck, settings

from dagreplay.cli.main import execute

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything that the tests need has been supplied, a skip is a check that silently did not run."""
    report = yield
    if report.skipped and os.environ.get("DAGREPLAY_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped, though DAGREPLAY_TEST_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGREPLAY_API_KEY", raising=False)
    monkeypatch.setattr(logging.getLogger("dagreplay"), "handlers", [])


@attrs.frozen
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        code = execute([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture
def public_data():
    """Third-party traces, which the repository does not hold."""
    if not (folder := os.environ.get("DAGREPLAY_TEST_DATA")):
        pytest.skip("the public traces are absent; set DAGREPLAY_TEST_DATA")
    return ROOT / folder


@pytest.fixture
def llama():
    """The program and the model file."""
    program, model = shutil.which("llama-server"), os.environ.get("DAGREPLAY_TEST_GGUF")
    if not (program and model):
        pytest.skip("needs llama-server on PATH and a model in DAGREPLAY_TEST_GGUF")
    return program, model
