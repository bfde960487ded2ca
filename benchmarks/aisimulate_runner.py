"""Runs in aisimulate's own environment: aisimulate_runner.py CONFIG.json RECORDS.jsonl. It is leaner than its CLI."""

import json
import sys
from pathlib import Path

from aisimulate import EngineReplayRunnerFactory, ReplayOutputRequirements
from aisimulate.config import CorePredictionConfig
from aisimulate.predict import run_prediction

result = run_prediction(
    CorePredictionConfig.model_validate(json.loads(Path(sys.argv[1]).read_text())),
    stack="engine",
    runner_factory=EngineReplayRunnerFactory(determinism="canonical_v1"),
    output_requirements=ReplayOutputRequirements(include_raw_report=True, capture_per_request=True),
)
with Path(sys.argv[2]).open("w") as file:
    file.writelines(json.dumps(record) + "\n" for record in result.native["per_request"])
