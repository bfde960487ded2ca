"""The outcome of `estimate`."""

from pathlib import Path
from typing import Any

import attrs
import msgspec

from dagreplay.hardware.catalogue import find_gpu, find_model
from dagreplay.hardware.launching import checkpoint_notes, launch_commands
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.library import library_name
from dagreplay.runs.load_range import describe_range
from dagreplay.support.display import Displayable, Table, format_ms
from graphcore.wording import counted
from sim.batching.costs import FS_PER_NS, StepCosts, Work
from sim.config import Batching

_SHOWN_BATCHES, _SHOWN_TOKENS = (1, 8, 64), 4096


@attrs.frozen(repr=False)
class Estimate(Displayable):
    config: Batching
    path: Path | None = None

    @property
    def server(self) -> dict[str, Any]:
        """The estimated server, for `simulate`, `sweep`, `calibrate` or `serve`."""
        return dict(msgspec.to_builtins(self.config))

    @property
    def gpus(self) -> int | None:
        """Over all the replicas."""
        return self.config.total_gpus

    @property
    def command(self) -> str:
        """Starts one copy of the model with these limits."""
        return launch_commands(self.config)["server"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "server": self.server,
            "gpus": self.gpus,
            "command": self.command,
            "notes": self._notes(),
            "path": self.path and str(self.path),
        }

    def comments(self) -> list[str]:
        """For the top of the file."""
        return [f"Estimated by dagreplay, with {library_name()}.", *self._notes(), f"Start it with: {self.command}"]

    def tables(self) -> list[Table]:
        config, deployment = self.config, self.config.deployment
        layout = Layout(deployment.gpus or 1, deployment.ep, deployment.dp)
        kv_tokens, work_ms = config.kv_tokens, self._step_ms
        batches = [batch for batch in _SHOWN_BATCHES if batch * _SHOWN_TOKENS <= kv_tokens]
        decode_steps = ", ".join(f"{format_ms(work_ms(decoding=batch))} at batch {batch}" for batch in batches)
        rows = [
            ("Model", f"{deployment.model} in {deployment.precision}, on {deployment.engine}"),
            ("GPUs", f"{self.gpus} {deployment.gpu}: {counted(config.replicas, 'replica')}, {layout}"),
            ("KV cache", f"{kv_tokens:,} tokens in {deployment.kv_precision} for each replica"),
            ("Context", f"{config.largest_request_tokens:,} tokens"),
            ("A step", f"at most {config.max_batched_tokens:,} tokens and {config.max_sequences:,} requests"),
            (f"Decode at {_SHOWN_TOKENS:,} tokens", decode_steps),
            (f"Prefill of {_SHOWN_TOKENS:,} tokens", format_ms(work_ms(prompt_tokens=_SHOWN_TOKENS))),
        ]
        return [
            Table(rows=rows),
            Table(notes=self._notes()),
            Table(title="To start it", notes=[self.command]),
            *[Table(title=f"OK: wrote {self.path}")] * bool(self.path),
        ]

    def _step_ms(self, *, decoding: int = 0, prompt_tokens: int = 0) -> float:
        work = Work()
        work.tokens, work.decoding, work.prompt_tokens = decoding + prompt_tokens, decoding, prompt_tokens
        work.context, work.attention = decoding * _SHOWN_TOKENS, prompt_tokens**2
        return StepCosts(self.config.step, self.config.speculation).piece(work, 1)[0] / FS_PER_NS / 1e6

    def _notes(self) -> list[str]:
        config, deployment, basis = self.config, self.config.deployment, self.config.basis
        model, gpu = find_model(deployment.model or ""), find_gpu(deployment.gpu or "")
        notes = [
            f"The times are {basis.source}.",
            f"Expect mean TPOT within {basis.tpot_error:.0%} of the real server's in half of the cases and "
            f"{basis.tpot_error_p90:.0%} in nine of ten, and mean TTFT within {basis.ttft_error:.0%} in half.",
            f"That holds for {describe_range(config.fitted)}. Outside that, the error is unknown.",
            "The measured servers were tuned for benchmarks. One that is not tuned can take up to twice as long.",
        ]
        if model.is_stand_in:
            notes.append(f"The sizes and the context limit are those of {model.facts.path}.")
        notes += checkpoint_notes(config)
        if config.largest_request_tokens < config.context_tokens:
            notes.append(f"The KV cache is too small for the model's full context of {config.context_tokens:,} tokens.")
        if (machines := -(-(deployment.gpus or 1) * deployment.dp // gpu.machine_gpus)) > 1:
            notes.append(f"A copy of the model spans {machines} machines, so add the engine's flags for joining them.")
        return notes
