"""`estimate`, with the real kernel library."""

import csv
import gzip
import json
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
from msgspec.structs import replace

import dagreplay
from benchmarks.deployments import predicted_ms, read_table
from benchmarks.make_presets import estimated_presets
from dagreplay.hardware.estimator import estimate_server, feasible_layouts, pooled_server
from dagreplay.hardware.launching import launch_commands
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware
from dagreplay.server_files.loading import load_scenario
from sim.presets import PRESETS

pytestmark = pytest.mark.integration
pytest.importorskip("aiconfigurator_core")

OSS = ("estimate", "--model", "openai/gpt-oss-120b", "--gpu", "h200")
R1_ON_H200 = Hardware(model="deepseek-ai/DeepSeek-R1", gpu="h200", engine="sglang")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def flags(command):
    words = [*shlex.split(command), "--"]
    return {flag: after.startswith("--") or after for flag, after in pairwise(words)}


def test_the_file_is_an_ordinary_server_with_the_engines_defaults_and_its_error(cli):
    said = cli(*OSS, "--tp", 4, "--replicas", 3, "--out", "oss.toml")
    config = load_scenario("oss.toml").config
    assert said.code == 0 and "12 h200" in said.out and f"within {config.basis.tpot_error:.0%}" in said.out
    assert config == dagreplay.estimate(model="gpt-oss-120b", gpu="H200 SXM", tp=4, replicas=3).config
    assert (config.block_tokens, config.max_batched_tokens, config.max_sequences) == (16, 8192, 1024)
    assert (config.total_gpus, config.context_tokens, config.async_scheduling) == (12, 131_072, True)
    assert config.basis.source.endswith("this layout")
    run = dagreplay.simulate(dagreplay.example_trace(3), server="oss.toml")
    assert run.exit_code == 0 and "gpt-oss-120b in fp4 on 4 h200, vllm (estimated step times)" in repr(run)


def test_a_file_is_replaced_only_on_request(cli):
    Path("mine.toml").write_text("replicas = 2")
    assert cli(*OSS, "--out", "mine.toml").code == 2 and Path("mine.toml").read_text() == "replicas = 2"
    written = json.loads(cli(*OSS, "--out", "mine.toml", "--overwrite", "--json").out)
    assert load_scenario("mine.toml").config == load_scenario(written["server"]).config


def test_less_evidence_means_a_larger_stated_error():
    bases = [
        dagreplay.estimate(model=model, gpu=gpu, precision="fp8", tp=tp).config.basis
        for model, gpu, tp in [
            ("Llama-3.1-70B", "h200", 8),
            ("Llama-3.1-70B", "h200", 4),
            ("Qwen3-8B", "h200", 1),
            ("Qwen3-8B", "l40s", 1),
        ]
    ]
    errors = [basis.tpot_error for basis in bases]
    assert len({basis.source for basis in bases}) == 4 and errors == sorted(errors) and errors[0] < errors[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--model DeepSeek-R1 --gpu h100 --tp 8", ["GB for weights", "--tp 16", "--gpu h200"]),
        ("--model Qwen3-32B --gpu h200 --tp 3", ["64 attention heads", "--tp 4", "--tp 2"]),
        ("--model Qwen3-32B --gpu h200 --tp 2 --ep 2", ["no experts", "--tp 2;"]),
        ("--model Qwen3-32B --gpu a100 --precision fp8", ["no fp8", "--precision bf16"]),
        ("--model gpt-oss-120b --gpu h200 --tp 4 --ep 2", ["all of the GPUs", "--tp 4 --ep 4"]),
        ("--model gpt-oss-120b --gpu h200 --tp 4 --ep 3", ["--ep 3 must divide"]),
        ("--model gpt-oss-120b --gpu h200 --tp 1 --ep 4 --replicas 6", ["a multiple of 4"]),
        ("--model gpt-oss-120b --gpu h200 --tp 0", ["--tp must be a whole number"]),
        ("--model Qwen3-33B --gpu h200", ["not a bundled model", "Qwen/Qwen3-32B"]),
        ("--model acme/unheard-of --gpu h200", ["HF_HUB_OFFLINE", "config.json"]),
        ("--model Qwen3-32B --gpu h20", ["Did you mean h200?"]),
        ("--model Qwen3-32B --gpu h200 --engine tgi", ["vllm", "sglang"]),
    ],
)
def test_a_refusal_gives_the_cause_and_the_nearest_choices(cli, arguments, expected):
    refused = cli("estimate", *arguments.split(), "--out", "never.toml")
    assert refused.code == 2 and not Path("never.toml").exists()
    assert [text for text in expected if text not in refused.err] == []


def test_a_model_of_ones_own_is_read_from_its_config(cli):
    keys = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 20,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
    }
    for folder, text in {"mine": json.dumps(keys), "broken": "{", "odd": '{"architectures": ["Odd"]}'}.items():
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(text)
    config = dagreplay.estimate(model="mine", gpu="h200").config
    assert (config.kv_bytes_per_token, config.context_tokens) == (2 * 20 * 4 * 128 * 2, 4096)
    for folder in ("broken", "odd"):
        assert f"--model {folder}: " in cli("estimate", "--model", folder, "--gpu", "h200").err
    kept = cli("estimate", "--model", "mine", "--gpu", "h200", "--out", "mine/config.json", "--overwrite")
    assert kept.code == 2 and json.loads(Path("mine/config.json").read_text()) == keys


def test_each_feasible_layout_can_be_estimated_and_the_smallest_is_the_default():
    layouts = feasible_layouts(R1_ON_H200, 16)
    assert {Layout(8), Layout(8, 8), Layout(1, 16, 16)} <= set(layouts) and min(one.gpus for one in layouts) == 8
    assert [estimate_server(R1_ON_H200, layout).total_gpus for layout in layouts] == [one.gpus for one in layouts]
    assert estimate_server(R1_ON_H200) == estimate_server(R1_ON_H200, Layout(8))


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", {"--tensor-parallel-size": "1", "--data-parallel-size": "4", "--enable-expert-parallel": True}),
        ("sglang", {"--tp-size": "4", "--dp-size": "4", "--ep-size": "4", "--chunked-prefill-size": "8192"}),
        ("trtllm", {"--tp_size": "4", "--ep_size": "4", "--enable_attention_dp": True}),
    ],
)
def test_the_command_counts_gpus_as_its_engine_does(engine, expected):
    found = dagreplay.estimate(model="Qwen/Qwen3-30B-A3B-FP8", gpu="h200", engine=engine, tp=1, ep=4)
    assert found.gpus == found.config.replicas == 4
    assert flags(found.command).items() >= expected.items() and "Qwen/Qwen3-30B-A3B-FP8" in found.command.split()


def test_the_command_does_not_name_a_checkpoint_of_another_precision():
    assert flags(dagreplay.estimate(model="Qwen3-32B", gpu="h200", precision="fp8").command)["--quantization"] == "fp8"
    assert dagreplay.estimate(model="Qwen3-32B", gpu="b200", precision="fp4").command.split()[2] == "FP4_CHECKPOINT"


def test_two_estimates_make_separate_pools_with_a_command_for_each():
    prefill, decode = estimate_server(R1_ON_H200, Layout(8)), estimate_server(R1_ON_H200, Layout(1, 16, 16))
    host_blocks = int(8 * 100e9) // prefill.kv_bytes_per_token
    config = pooled_server(replace(prefill, host_blocks=host_blocks), decode)
    commands = {role: flags(command) for role, command in launch_commands(config).items()}
    assert config.total_gpus == 24 and config.basis.source.endswith("separate pools")
    assert {role: own["--disaggregation-mode"] for role, own in commands.items()} == {role: role for role in commands}
    assert commands["prefill"]["--hicache-size"] == "100" and "--hicache-size" not in commands["decode"]


def test_calibrate_starts_from_an_estimate_and_drops_its_stated_error():
    found = dagreplay.estimate("start.toml", model="openai/gpt-oss-120b", gpu="h200", tp=2)
    trace, slower = dagreplay.example_trace(12), {"step.base_ms": 2 * found.config.step.base_ms}
    real = dagreplay.simulate(trace, "real", server=found.server, settings=slower, lanes=4)
    fit = dagreplay.calibrate(real, "fitted.toml", server="start.toml")
    fitted = load_scenario("fitted.toml").config
    assert fit.error < 0.1 and fitted.basis.tpot_error is None
    assert (fitted.deployment, fitted.kv_blocks) == (found.config.deployment, found.config.kv_blocks)
    assert dagreplay.calibrate(real).config.total_gpus is None  # The default preset is only a starting point.


def test_the_presets_are_what_estimate_gives_today():
    for name, config in estimated_presets().items():
        shipped = PRESETS[name].config
        assert replace(config, step=shipped.step) == shipped
        assert config.step.base_ms == pytest.approx(shipped.step.base_ms, rel=0.01)
        assert config.step.token_curve[-1] == pytest.approx(shipped.step.token_curve[-1], rel=0.01)


def test_every_model_of_the_public_table_works_under_its_name_there(public_data):
    with gzip.open(public_data / "gpu/deployments.csv.gz", "rt") as file:
        rows = {(row["model_path"], row["precision"]): row for row in csv.DictReader(file)}
    for (model, precision), row in rows.items():
        found = dagreplay.estimate(model=model, gpu=row["system"], engine=row["backend"], precision=precision or None)
        assert found.config.kv_tokens > 10_000 and found.config.step.base_ms > 1


def test_the_kv_cache_is_the_size_that_vllm_reported(public_data):
    for file in public_data.glob("gpu/b200-*/server.json"):
        facts = json.loads(file.read_text())
        config = dagreplay.estimate(model=facts["model"], gpu=facts["gpu"], tp=facts["tp"], ep=facts.get("ep")).config
        real_tokens = next(iter(facts["runs"].values()))["kv_blocks"] * facts["block_size"]
        assert config.kv_tokens == pytest.approx(real_tokens, rel=0.03)


def test_the_simulated_file_matches_measurements_that_its_corrections_were_fitted_to(public_data):
    """It fails if the library's timings or the simulator have moved since the fit."""
    rows = [
        row
        for row in read_table(public_data / "gpu/deployments.csv.gz")
        if row.by_inferencex and not row.is_pooled and row.hardware.gpu == "h200_sxm" and row.load.clients == 8
    ]
    errors = sorted(
        abs(predicted_ms(estimate_server(row.hardware, row.pool.layout), row.load)[0] / row.times_ms[0] - 1)
        for row in rows
    )
    assert len(errors) > 50 and errors[len(errors) // 2] < 0.05


def test_the_command_and_its_notes_agree_with_the_checkpoint():
    wide = dagreplay.estimate(model="nvidia/Kimi-K2.5-NVFP4", gpu="b200", tp=8, kv_precision="bf16")
    assert (flags(wide.command)["--kv-cache-dtype"], "--trust-remote-code" in repr(wide)) == ("bfloat16", True)
    relative = dagreplay.estimate(model="moonshotai/Kimi-K2.7-Code", gpu="b200")
    assert (relative.gpus <= 8, "taken to be in int4" in " ".join(repr(relative).split())) == (True, True)
