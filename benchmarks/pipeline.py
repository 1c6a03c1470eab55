"""Time DVC's commands in fresh clones of HEAD and of another commit.

Without settings they run the demo. With --tiny, start-up is nearly all of the work.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML

from benchmarks.clones import clone_revision
from benchmarks.scale import ZEROED, write_model, write_texts
from benchmarks.timing import measure_time
from embedding_repair.config import parse_overrides

ROWS, TEXTS, WORDS = 2000, 300, 12
COMMANDS = {
    "repro": "repro",
    "ablation": "exp run -S polish.min_count=10",
    "idle": "repro",
}


def configure(checkout: Path, settings: Mapping[str, object]) -> None:
    yaml = YAML()
    params = yaml.load(checkout / "params.yaml")
    for key, value in settings.items():
        section, name = key.split(".")
        params[section][name] = value
    yaml.dump(params, checkout / "params.yaml")


def measure(checkout: Path, command: str) -> float:
    words = [sys.executable, "-m", "dvc", *COMMANDS[command].split()]
    # A process group each, as from a terminal, so that none finds a warm process waiting.
    return measure_time(
        lambda: subprocess.run(words, cwd=checkout, check=True, stdout=sys.stderr, process_group=0)
    )[0]


def write_tiny_inputs(directory: Path, zeroed: float = ZEROED) -> tuple[Path, Path]:
    model, texts = directory / "model", directory / "texts.csv"
    write_texts(texts, write_model(model, ROWS, zeroed), TEXTS, WORDS)
    return model, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="the commit to compare HEAD with")
    parser.add_argument("--tiny", action="store_true", help="two layers and 300 texts")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=[*COMMANDS])
    parser.add_argument("-S", dest="overrides", action="append", default=[], help="absolute paths")
    options = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = parse_overrides(options.overrides)
        if options.tiny:
            model, texts = map(str, write_tiny_inputs(Path(temporary_directory)))
            settings = {"model.source": model, "data.train": texts, "data.test": texts} | settings
        sides = {"old": options.revision, "new": "HEAD"}
        checkouts = [
            clone_revision(revision, Path(temporary_directory, name))
            for name, revision in sides.items()
        ]
        for checkout in checkouts:
            configure(checkout, settings)
        print(f"| Command | {options.revision} | HEAD | Lead |\n|---|---|---|---|")
        # The sides take turns, as a shared machine's speed drifts.
        for command in options.commands:
            old, new = (measure(checkout, command) for checkout in checkouts)
            print(f"| {command} | {old:.1f} s | {new:.1f} s | {old / new:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
