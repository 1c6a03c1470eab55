"""Log this experiment to MLflow, and write the results table from there. It always runs."""

import os
import subprocess
from pathlib import Path

import numpy as np

from embedding_repair.config import RepairConfig
from embedding_repair.core.utils.files import digest_files, read_json
from embedding_repair.core.utils.log import logger
from embedding_repair.steps import STEPS
from stages.support import workspace as ws
from stages.tracking.experiment import Experiment
from stages.tracking.results import publish
from stages.tracking.store import Store

TABLE = ws.METRICS / "results.md"


def main(config: RepairConfig) -> None:
    store = Store(ws.STORE, os.environ.get("MLFLOW_TRACKING_URI"))
    files = {"figures": ws.FIGURES, ws.PATCH_NAME: ws.EXPORT / ws.PATCH_NAME}
    # The table goes into the original checkout, so that a queued experiment updates it too.
    if section := publish(_build_experiment(config), files, store, ws.ROOT / TABLE, config.report):
        logger.info(f"\n{section}\nThis table is in {TABLE}, and the report in {ws.REPORT}")


def _build_experiment(config: RepairConfig) -> Experiment:
    steps = {step: ws.read_result(step) for step in STEPS}
    folds = [ws.read_result("polish", fold) for fold in config.cv.folds]
    demo_name = f"{Path(config.demo.model).name}, {config.demo.damage:.0%} zeroed,"
    name = os.environ.get("DVC_EXP_NAME")
    task, predictions, outputs = (
        ws.read_task(),
        read_json(ws.PREDICTIONS),
        read_json(ws.STATE_OUTPUTS),
    )
    if ensemble := read_json(ws.ENSEMBLE_OUT_OF_FOLD):
        predictions["ensemble"], outputs["ensemble"] = (
            task.decoder.decode_predictions(np.array(ensemble)),
            ensemble,
        )
    plain = [ws.PLAIN_TEXTS] if config.data.texts else []
    files = config.data.train_files or [config.data.texts or "the VADER tweets"]
    return Experiment(
        name=name or _run_git("branch", "--show-current") or "workspace",
        named=bool(name),
        commit=os.environ.get("DVC_EXP_BASELINE_REV") or _run_git("rev-parse", "HEAD"),
        settings=config.flatten(),
        model=Path(config.model.source).name if config.model.source else demo_name,
        data=" and ".join(Path(file).name for file in files),
        fingerprints={
            "model": digest_files([ws.MODEL]),
            "data": digest_files([ws.TRAIN_TEXTS, ws.TARGETS, ws.TEST_TEXTS, *plain]),
            "folds": digest_files([ws.FOLDS]),
        },
        precision=",".join(sorted({step["precision"] for step in [*steps.values(), *folds]})),
        task_identity=task.identity,
        labels=read_json(ws.TARGETS),
        folds=read_json(ws.FOLDS),
        guesses=predictions,
        # Other outputs are large, and an embedding would give its text away.
        logits=outputs if task.linear_model else {},
        slices=read_json(ws.SLICES),
        rows={step: result["rows"] for step, result in steps.items()},
        losses={step: result["losses"] for step, result in steps.items()},
        fold_losses=[result["losses"] for result in folds],
        submission_score=read_json(ws.SUBMISSION_SCORE).get(f"submission_{task.metric.key}"),
    )


def _run_git(*arguments: str) -> str:
    return subprocess.run(
        ["git", *arguments], capture_output=True, text=True, check=False
    ).stdout.strip()
