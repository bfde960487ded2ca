"""An option is declared once, and shows up everywhere."""

import inspect
import pydoc

import pytest

import dagreplay
from benchmarks.servers import referee
from graphcore.declaring import declarations
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from live.options import LiveOptions
from tests.support.traces import FIXTURE


def test_each_declared_option_is_a_flag_a_keyword_with_help_and_an_entry_of_run_json(cli):
    with referee() as server:
        stored = dagreplay.run(FIXTURE, url=server.url, time_scale=0).manifest.options
    flags, notebook_help = cli("run", "--help").out.split(), pydoc.render_doc(dagreplay.run)
    for group in (LiveOptions, ReplayOptions, TraceOptions):
        for field, declaration in declarations(group):
            assert "--" + (declaration.text_name or field.alias).replace("_", "-") in flags
            assert field.alias in inspect.signature(dagreplay.run).parameters
            assert declaration.help in notebook_help
            assert field.name in stored


def test_an_unknown_keyword_or_choice_is_refused_by_name():
    with pytest.raises(TypeError, match="'lane'"):
        dagreplay.simulate(FIXTURE, lane=2)
    with pytest.raises(dagreplay.InputError, match="floors must be one of all, roots"):
        dagreplay.simulate(FIXTURE, floors="none")
