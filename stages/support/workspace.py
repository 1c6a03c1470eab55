"""Where the stages find their settings and inputs, and put their outputs."""

import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from embedding_repair.config import RepairConfig, validate_config
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import read_json
from embedding_repair.tasks import restore_task

# Queued and --temp experiments run in a copy that lacks ignored files. This is the original.
ROOT = Path(os.environ.get("DVC_ROOT", ".")).resolve()
LOCAL = ROOT / ".local"
CPU_LOCK, DEMO = LOCAL / "cpu.lock", LOCAL / "demo"
STORE = ROOT / "mlflow_store"
PARAMS, ARTIFACTS, METRICS = Path("params.yaml"), Path("artifacts"), Path("metrics")
PIPELINE = Path("dvc.yaml")

INPUTS = ARTIFACTS / "inputs"
MODEL, LIBRARIES = INPUTS / "setup/model.json", INPUTS / "setup/libraries.json"
DONOR = INPUTS / "setup/donor.json"
PRIOR_TASK_CODE, TASK_CODE = INPUTS / "setup/task_code.json", INPUTS / "labels/task_code.json"
TRAIN_TEXTS, TEST_TEXTS, PLAIN_TEXTS = (
    INPUTS / f"texts/{it}.json" for it in ("train", "test", "plain")
)
READING = INPUTS / "texts/reading.json"
TASK, TARGETS, GROUPS, SLICES = (
    INPUTS / f"labels/{it}.json" for it in ("task", "targets", "groups", "slices")
)
IDS, MEMBERS = INPUTS / "ids.json", INPUTS / "members.json"
MODEL_FILES, DEMO_TRUTH = INPUTS / "model_files.json", INPUTS / "demo_truth.json"
FOLDS = ARTIFACTS / "folds.json"
DAMAGE, EXAMPLES = ARTIFACTS / "damage.json", ARTIFACTS / "examples.json"
BASELINES, SNAPSHOTS = ARTIFACTS / "baselines.json", ARTIFACTS / "polish_shared/sides.json"
PREDICTIONS, STATE_OUTPUTS = ARTIFACTS / "guesses/all.json", ARTIFACTS / "guesses/outputs.json"
OUT_OF_FOLD, LOGITS = ARTIFACTS / "out_of_fold.json", ARTIFACTS / "logits.json"
ENSEMBLE_OUT_OF_FOLD = ARTIFACTS / "ensemble/out_of_fold.json"
ENSEMBLE_SUBMISSION = ARTIFACTS / "ensemble/submission.csv"
SUBMISSION = ARTIFACTS / "submission.csv"
REPORT, FIGURES = ARTIFACTS / "report.html", ARTIFACTS / "figures"
EXPORT = ARTIFACTS / "export"
SUBMISSION_SCORE, ENSEMBLE_SCORE = METRICS / "submission.json", METRICS / "ensemble.json"
LOGITS_FORMAT_VERSION = 1
PATCH_NAME, RESULT_NAME = "patch.safetensors", "outcome.json"


def get_step_directory(step: str, fold: int | None = None) -> Path:
    if step != "polish":
        return ARTIFACTS / step
    return ARTIFACTS / ("final_fit" if fold is None else f"polish_fold/{fold}")


def get_snapshot_path(side: int) -> Path:
    return SNAPSHOTS.with_name(f"{side}.safetensors")


def read_result(step: str, fold: int | None = None) -> dict[str, Any]:
    return dict(read_json(get_step_directory(step, fold) / RESULT_NAME))


def read_task() -> Task:
    return restore_task(read_json(TASK))


def read_scorer() -> Scorer:
    return Scorer(read_task(), *map(read_json, (TARGETS, FOLDS, SLICES)))


def read_params() -> RepairConfig:
    return validate_config(read_yaml(PARAMS))


def read_yaml(path: Path) -> Any:
    try:
        # YAML 1.2, as DVC reads it: 2e-05 is a number, and no is a word.
        return YAML(typ="safe", pure=True).load(path)
    except YAMLError as error:
        raise RepairError(f"{path} is not valid YAML: {error}") from error
