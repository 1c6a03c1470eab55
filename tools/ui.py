"""Serve the MLflow UI for the local store."""

import os
import subprocess
import sys

from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.program import run_as_program
from stages.support import workspace as ws
from stages.tracking.failures import translate_errors, without_credentials
from stages.tracking.store import Store
from stages.tracking.tracker import QUIET_CLIENT


def main(options: list[str]) -> int:
    if chosen := os.environ.get("MLFLOW_TRACKING_URI"):
        place = without_credentials(chosen, chosen)
        logger.info(
            f"MLFLOW_TRACKING_URI sends new runs to {place}. This UI shows the local store."
        )
    store = Store(ws.STORE)
    with store.lock(), translate_errors(store.uri):
        if store.is_blank():
            raise RepairError("nothing has been logged here yet. Run `python3 start.py` first.")
        store.update_artifact_paths()
    logger.info(
        "The UI takes a few seconds to start. Open the address below, and stop it with Ctrl+C."
    )
    server = [sys.executable, "-m", "mlflow", "server", f"--backend-store-uri={store.uri}"]
    # Its background job workers take gigabytes, and nothing here uses them.
    quiet = {**QUIET_CLIENT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [*server, "--workers=1", *options]
    return subprocess.call(command, cwd=store.directory, env=quiet | dict(os.environ))


if __name__ == "__main__":
    with run_as_program():
        sys.exit(main(sys.argv[1:]))
