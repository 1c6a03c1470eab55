"""Logging an experiment, and writing the results table from all that the tracker holds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from embedding_repair.config import ReportConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import digest_files, write_atomically
from embedding_repair.core.utils.log import logger
from embedding_repair.steps import PREDICTION_SECTIONS
from stages.tracking.experiment import Experiment
from stages.tracking.failures import OutageError, translate_errors
from stages.tracking.outbox import Outbox
from stages.tracking.store import Store
from stages.tracking.table import format_results_table

OUTAGE_NOTICE = (
    "> MLflow could not be reached, so the latest experiment may be missing here. "
    "The next run logs it.\n\n"
)


def publish(
    experiment: Experiment,
    files: Mapping[str, Path],
    store: Store,
    table: Path,
    config: ReportConfig,
) -> str | None:
    """Log `experiment` with `files`, by name, and return its section of the table if rewritten.

    The experiment stays in the outbox after any failure, and only an outage is not an error.
    """
    key, outbox = compute_result_key(experiment), Outbox(store.directory / "outbox")
    stamp, request = store.directory / "table.stamp", f"{key} {experiment.name} {config}"
    with store.lock():
        # Loading MLflow takes seconds, which an idle run need not spend.
        state = _digest_store_state(request, store, table)
        if state and not outbox.waiting() and stamp.exists() and stamp.read_text() == state:
            logger.info(f"{table.name} is up to date.")
            return None
        outbox.post(key, experiment, files)
        try:
            with translate_errors(store.uri, f"What it has not taken waits in {outbox.directory}."):
                tracker = store.open()
                outbox.deliver(tracker)
                logged = tracker.experiments()
        except OutageError as outage:
            logger.info(f"{outage} The experiment is kept, and the next run logs it.")
            earlier = table.read_text(encoding="utf-8") if table.exists() else "# Results\n"
            _write(table, OUTAGE_NOTICE + earlier.removeprefix(OUTAGE_NOTICE))
            return None
        if key not in logged:
            outbox.post(key, experiment, files)
            raise RepairError("MLflow took the experiment, but does not give its files back.")
        # This experiment's section comes first.
        ordered = sorted(logged.values(), key=lambda it: it.fingerprints == experiment.fingerprints)
        text = format_results_table(ordered, config)
        _write(table, text)
        stamp.write_text(_digest_store_state(request, store, table))
    return text.split("\n## ")[1]


def compute_result_key(experiment: Experiment) -> str:
    """The same for the same settings and results, whoever ran them and wherever the files lay."""
    settings = {
        k: v
        for k, v in experiment.settings.items()
        if k.split(".")[0] in (*PREDICTION_SECTIONS, "ensemble")
    }
    content = json.dumps([settings, experiment.fingerprints, experiment.guesses], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _digest_store_state(request: str, store: Store, table: Path) -> str:
    """Changes with the store, its place, the table or the code. Empty where we cannot tell."""
    if not (store.database and store.database.exists() and table.exists()):
        return ""
    stored = [store.database, *sorted(store.files.rglob("*"))]
    written = [(str(path), path.stat().st_mtime_ns) for path in stored]
    root = Path(__file__).parents[2]
    patterns = "stages/tracking/*.py", "embedding_repair/**/*.py", "embedding_repair/recipes.yaml"
    code = sorted(path for pattern in patterns for path in root.glob(pattern))
    content = json.dumps([request, written, digest_files([table, *code])])
    return hashlib.sha256(content.encode()).hexdigest()


def _write(table: Path, text: str) -> None:
    with write_atomically(table) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
