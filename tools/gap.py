"""Run the three GAP systems as DVC experiments on the current settings, and then their mean."""

import subprocess
import sys

from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.program import run_as_program
from stages.support import workspace as ws
from tools import presets
from tools.ablate import run_dvc

SYSTEMS = {f"gap-{name}": f"pronoun_{name}" for name in ("spans", "choose", "answer")}


def main(options: list[str]) -> None:
    """`options` go to `dvc exp run`."""
    if ws.read_params().finetune.task not in SYSTEMS.values():
        presets.main(["gap"])
    for name, task in SYSTEMS.items():
        logger.info(f"\nExperiment: {name}")
        alone = ["-S", f"finetune.task={task}", "-S", "ensemble.experiments=[]"]
        # A name is free again once its experiment is removed. The results stay in the cache.
        forget = [sys.executable, "-m", "dvc", "exp", "remove", name]
        subprocess.run(forget, capture_output=True, check=False)
        run_dvc("exp", "run", "--name", name, *alone, *options)
    run_dvc("exp", "run", "-S", f"ensemble.experiments=[{','.join(SYSTEMS)}]", *options)


if __name__ == "__main__":
    with run_as_program():
        main(sys.argv[1:])
