"""The presets, which need no extra."""

import json
import subprocess
import sys
import tomllib

import pytest

import dagreplay
from dagreplay.server_files.loading import load_scenario
from dagreplay.server_files.writing import to_toml
from sim.presets import PRESETS

WITHOUT_THE_EXTRA = "import sys; sys.modules['aiconfigurator_core'] = None; from dagreplay.cli.main import main; main()"


def without_the_extra(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_serves_a_trace_and_says_what_it_is(name):
    run = dagreplay.simulate(dagreplay.example_trace(3), server=name)
    assert run.exit_code == 0 and set(run.records["status"]) == {"ok"}
    assert run.manifest.server["description"].startswith(f"{name} (estimated step times)")
    config = PRESETS[name].config
    gpus = config.total_gpus
    assert name.endswith(f"-{gpus}x{config.deployment.gpu}" if gpus > 1 else f"-{config.deployment.gpu}")
    assert 0 < config.basis.tpot_error < config.basis.tpot_error_p90


@pytest.mark.parametrize(
    ("name", "parameters", "flops", "bytes_per_s", "weight_bytes"),
    [
        ("llama-3.1-8b-h100", 7.5e9, 989e12, 3.35e12, 2),
        ("qwen3-32b-2xh200", 32e9, 2 * 1979e12, 2 * 4.8e12, 1),
        ("llama-3.1-70b-4xh200", 69.5e9, 4 * 989e12, 4 * 4.8e12, 2),
        ("llama-3.3-70b-b200", 69.5e9, 9e15, 8e12, 0.5),
    ],
)
def test_no_dense_preset_comes_near_its_gpus_data_sheet(name, parameters, flops, bytes_per_s, weight_bytes):
    step = PRESETS[name].config.step
    (tokens, from_ms), (most_tokens, to_ms) = step.token_curve[-2:]
    assert 2 * parameters / flops * 1e3 < 0.85 * (to_ms - from_ms) / (most_tokens - tokens)
    assert parameters * weight_bytes / bytes_per_s * 1e3 < 0.85 * step.base_ms


def test_a_preset_with_other_times_no_longer_claims_to_be_that_deployment():
    run = dagreplay.simulate(dagreplay.example_trace(1), settings={"step.base_ms": 1})
    assert run.manifest.server["description"].startswith("the batching model")


def test_a_server_file_has_its_curve_on_one_line_and_comments_that_stay_comments():
    config = PRESETS["gpt-oss-120b-b200"].config
    text = to_toml(config, ["one\nreplicas = 9", "two\rreplicas = 8\0"])
    assert load_scenario(tomllib.loads(text)).config == config
    assert next(line for line in text.splitlines() if line.startswith("token_curve")).endswith("]]")


def test_presets_need_no_extra_and_estimate_says_how_to_get_it():
    assert json.loads(without_the_extra("presets", "--json").stdout).keys() == PRESETS.keys()
    refused = without_the_extra("estimate", "--model", "Qwen/Qwen3-32B", "--gpu", "h200")
    assert refused.returncode == 2 and '".[hardware]"' in refused.stderr and "Traceback" not in refused.stderr
