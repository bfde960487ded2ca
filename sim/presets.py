"""Ready-made deployments, each of one replica. `python -m benchmarks.make_presets` estimates them."""

from pathlib import Path

import attrs
import msgspec

from sim.config import Batching, Deployment

DEFAULT_PRESET = "qwen3-32b-2xh200"


@attrs.frozen
class Preset:
    config: Batching

    @property
    def description(self) -> str:
        return deployment_words(self.config.deployment)


def deployment_words(deployment: Deployment) -> str:
    """As in "Qwen3-32B in fp8 on 2 h200, vllm"."""
    model = (deployment.model or "a model").rstrip("/").rpartition("/")[2]
    words = [
        (" in ", deployment.precision),
        (" on ", deployment.gpus),
        (" ", deployment.gpu),
        (", ", deployment.engine),
    ]
    return model + "".join(f"{joint}{word}" for joint, word in words if word)


_CONFIGS = msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes(), type=dict[str, Batching])
PRESETS = {name: Preset(config) for name, config in _CONFIGS.items()}
