"""Time every command of the CLI, and its function in the API, on one healthy classifier.

The commands include their start-up. The functions run in one process that has imported its
libraries. Without arguments, the model has two small layers, and there are 300 texts.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import embedding_repair as library
from benchmarks.pipeline import write_tiny_inputs
from benchmarks.timing import COMMAND, measure_time

Workload = tuple[list[str | Path], Callable[[], object]]


def build_workloads(model: str, texts: Path, share: float, directory: Path) -> dict[str, Workload]:
    """Each as a command's words and as a call. Later ones read what earlier ones wrote."""
    broken, plain, with_donor, labelled, rebuilt = (directory / name for name in "abcde")
    repair, patch = partial(library.repair, broken), labelled / "patch.safetensors"
    return {
        "damage": (
            ["damage", model, "--out", broken, "--share", str(share), "--no-special"],
            lambda: library.simulate_damage(model, broken, share=share, break_special=False),
        ),
        "detect": (["detect", broken], lambda: library.detect(broken)),
        "run, without texts": (["run", broken, "--out", plain], lambda: repair(out=plain)),
        "run --donor": (
            ["run", broken, "--donor", model, "--out", with_donor],
            lambda: repair(donor=model, out=with_donor),
        ),
        "run --train": (
            ["run", broken, "--train", texts, "--out", labelled],
            lambda: repair(train=texts, out=labelled),
        ),
        "apply": (
            ["apply", broken, patch, "--out", rebuilt],
            lambda: library.apply_patch(broken, patch, rebuilt),
        ),
        "predict": (
            ["predict", rebuilt, texts, "--out", directory / "labels.csv"],
            lambda: library.predict_file(rebuilt, texts, directory / "labels.csv"),
        ),
        "compare": (
            ["compare", rebuilt, model, "--texts", texts],
            lambda: library.compare(rebuilt, model, texts),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("texts", nargs="?", type=Path, help="labelled with the model's classes")
    parser.add_argument("--share", type=float, default=0.02, help="of the rows to zero")
    options = parser.parse_args()
    if options.model and not options.texts:
        parser.error("a model needs a file of texts")
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, stderr=sys.stderr)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model, texts = options.model, options.texts
        if not texts:
            model, texts = write_tiny_inputs(Path(temporary_directory), zeroed=0)
        cli, api = (
            build_workloads(
                str(model), texts, options.share, Path(tempfile.mkdtemp(dir=temporary_directory))
            )
            for _ in range(2)
        )
        print("| | CLI | API |\n|---|---|---|")
        for name in cli:
            by_command, _ = measure_time(partial(run, [*COMMAND, *cli[name][0]]))
            by_call, _ = measure_time(api[name][1])
            print(f"| {name} | {by_command:.1f} s | {by_call:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
