"""Run recipes as DVC experiments on the current inputs, leaving params.yaml as it is."""

import json
import subprocess
import sys

from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.recipes import REPAIR_RECIPES, get_recipe_settings
from stages.support import workspace as ws
from tools.presets import METHOD_KEYS, build_preset


def run_dvc(*arguments: str) -> None:
    if code := subprocess.call([sys.executable, "-m", "dvc", *arguments]):
        sys.exit(code)


def main(names: list[str]) -> None:
    for name in names:
        get_recipe_settings(name)
    current = ws.read_params().flatten()
    for name in names or REPAIR_RECIPES:
        logger.info(f"\nRecipe: {name}")
        method = {key: it for key, it in build_preset(name).items() if key.startswith(METHOD_KEYS)}
        changed = {key: value for key, value in method.items() if value != current[key]}
        overrides = [f"--set-param={key}={json.dumps(value)}" for key, value in changed.items()]
        run_dvc("exp", "run", "--temp", *overrides)


if __name__ == "__main__":
    with run_as_program():
        main(sys.argv[1:])
