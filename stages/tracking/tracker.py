"""Logging experiments to MLflow and reading them back."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import dirname
from statistics import fmean, pstdev
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np

from embedding_repair.core.utils.files import write_atomically
from embedding_repair.core.utils.log import logger
from stages.tracking.experiment import Experiment

EXPERIMENT_NAME = "embedding-repair"
RECORD_NAME = "experiment.json"
KEY_TAG = "result_key"
# Telemetry stays off, and a server that is down fails in seconds, not minutes.
QUIET_CLIENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def load_mlflow() -> Any:
    os.environ.update(QUIET_CLIENT | dict(os.environ))
    import mlflow

    # What fails is reported once, by us, and without the credentials that a log may show.
    for chatty in ("mlflow", "alembic"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    return mlflow


def read_record(path: Path) -> Experiment | None:
    """None if the file is missing or damaged."""
    try:
        return Experiment.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Tracker:
    """`record_cache` keeps what a server has sent. Without `artifact_folder`, it places files."""

    def __init__(self, uri: str, record_cache: Path, artifact_folder: Path | None) -> None:
        self.client: Any = load_mlflow().MlflowClient(uri)
        self.record_cache = record_cache
        found = self.client.get_experiment_by_name(EXPERIMENT_NAME)
        if found is None:
            location = artifact_folder.as_uri() if artifact_folder else None
            self.experiment_id = self.client.create_experiment(EXPERIMENT_NAME, location)
        else:
            self.experiment_id = found.experiment_id
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(self.experiment_id)

    def log(self, key: str, experiment: Experiment, directory: Path) -> None:
        """Log it with the files in `folder`. If `key` has been logged, add what that run lacks."""
        for run in self._search(f"tags.{KEY_TAG} = '{key}'"):
            if run.info.status == "FINISHED":
                if experiment.named and run.data.tags.get("named") != "True":
                    self.client.update_run(run.info.run_id, name=experiment.name)
                    self.client.set_tag(run.info.run_id, "named", "True")
                self._restore_artifacts(run, directory)
                return
            # An interrupted attempt.
            for part in [*self._search(f"tags.mlflow.parentRunId = '{run.info.run_id}'"), run]:
                self.client.delete_run(part.info.run_id)

        tags = {
            KEY_TAG: key,
            "named": str(experiment.named),
            "mlflow.source.git.commit": experiment.commit,
            "precision": experiment.precision,
            **{f"{kind}_fingerprint": value for kind, value in experiment.fingerprints.items()},
        }
        run_id = self.client.create_run(
            self.experiment_id, tags=tags, run_name=experiment.name
        ).info.run_id
        curves = {f"loss/{step}": losses for step, losses in experiment.losses.items()}
        self._log_values(run_id, _compute_summary_metrics(experiment), curves, experiment.settings)
        for fold, losses in enumerate(experiment.fold_losses):
            parent = {"mlflow.parentRunId": run_id}
            child = self.client.create_run(self.experiment_id, tags=parent, run_name=f"fold {fold}")
            scores = _compute_fold_metrics(experiment, [fold])
            self._log_values(child.info.run_id, scores, {"loss/polish": losses}, {"fold": fold})
            self.client.set_terminated(child.info.run_id)
        self.client.log_artifacts(run_id, str(directory))
        self.client.set_terminated(run_id)

    def experiments(self) -> dict[str, Experiment]:
        """Every finished experiment that can be read, by key, oldest first."""
        found = {}
        for run in self._search(f"attributes.status = 'FINISHED' and tags.{KEY_TAG} != ''"):
            if experiment := self._record(run):
                found[run.data.tags[KEY_TAG]] = replace(experiment, name=run.info.run_name)
            else:
                logger.info(
                    f"Passed over the run {run.info.run_name} ({run.info.run_id}): its "
                    f"{RECORD_NAME} is missing or damaged. Run it again, or delete it in MLflow."
                )
        return found

    def _record(self, run: Any) -> Experiment | None:
        place, run_id = urlparse(run.info.artifact_uri), run.info.run_id
        if place.scheme == "file":
            return read_record(Path(url2pathname(place.path), RECORD_NAME))
        cached = self.record_cache / run_id / RECORD_NAME
        if experiment := read_record(cached):
            return experiment
        try:
            with write_atomically(cached.parent) as temporary_path:
                temporary_path.mkdir()
                self.client.download_artifacts(run_id, RECORD_NAME, str(temporary_path))
        except load_mlflow().MlflowException:
            # A failed download hides its cause. A listing tells a lost file from a lost server.
            if RECORD_NAME in self._list_artifacts(run_id):
                raise
        return read_record(cached)

    def _list_artifacts(self, run_id: str, directory: str | None = None) -> set[str]:
        names: set[str] = set()
        for entry in self.client.list_artifacts(run_id, directory):
            names |= self._list_artifacts(run_id, entry.path) if entry.is_dir else {entry.path}
        return names

    def _restore_artifacts(self, run: Any, directory: Path) -> None:
        whole = self._list_artifacts(run.info.run_id) - (
            set() if self._record(run) else {RECORD_NAME}
        )
        for file in filter(Path.is_file, directory.rglob("*")):
            if (name := file.relative_to(directory).as_posix()) not in whole:
                self.client.log_artifact(run.info.run_id, str(file), dirname(name) or None)

    def _search(self, condition: str) -> list[Any]:
        runs, page_token = [], None
        while True:
            page = self.client.search_runs(
                [self.experiment_id], condition, order_by=["start_time ASC"], page_token=page_token
            )
            runs += list(page)
            if not (page_token := page.token):
                return runs

    def _log_values(
        self,
        run_id: str,
        scores: Mapping[str, float],
        curves: Mapping[str, Sequence[float]],
        settings: Mapping[str, object],
    ) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        series = {name: [score] for name, score in scores.items()} | dict(curves)
        metrics = [
            Metric(k, value, now, step)
            for k, values in series.items()
            for step, value in enumerate(values)
        ]
        config = [Param(k, v if isinstance(v, str) else json.dumps(v)) for k, v in settings.items()]
        self.client.log_batch(run_id, metrics, config)


def _compute_fold_metrics(experiment: Experiment, folds: list[int]) -> dict[str, float]:
    task = experiment.task
    parts = experiment.scorer.score_parts(experiment.guesses["polish"])[folds]
    scores = {task.metric.key: float(np.nanmean(parts, 1).mean())}
    for output, (name, part) in enumerate(zip(task.metric.parts, parts.T, strict=True)):
        if len(found := part[~np.isnan(part)]):
            # MLflow allows few characters in a name; the number keeps the names distinct.
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100]
            scores[f"{task.metric.part_key}/{output}_{safe}"] = float(found.mean())
    return scores


def _compute_summary_metrics(experiment: Experiment) -> dict[str, float]:
    scorer, top_k = experiment.scorer, experiment.settings.get("submit.top_k", 1)
    by_state = {
        state: scorer.score_folds(predictions) for state, predictions in experiment.guesses.items()
    }
    metrics: dict[str, float] = {}
    for state, logits in experiment.logits.items():
        suffix = "" if state == "polish" else f"/{state}"
        scores = scorer.summarize(np.array(logits), top_k)
        metrics |= {name + suffix: score for name, score in scores.items()}
    metrics |= scorer.score_slices(experiment.guesses["polish"])
    metrics |= _compute_fold_metrics(experiment, sorted(set(experiment.folds)))
    metrics[f"{scorer.task.metric.key}_std"] = pstdev(by_state["polish"])
    metrics["rows_trained"] = experiment.rows["polish"]
    metrics |= {
        f"{scorer.task.metric.key}/{state}": fmean(scores) for state, scores in by_state.items()
    }
    if experiment.submission_score is not None:
        metrics[f"submission_{scorer.task.metric.key}"] = experiment.submission_score
    return metrics
