"""Time whole `predict` commands, start-up included, against other ways to label a CSV file."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from operator import eq
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.baselines import OnnxInt8, Tuned, export_int8
from benchmarks.timing import COMMAND


def read_column(file: Path, name: str) -> list[str]:
    with file.open(encoding="utf-8", newline="") as stream:
        return [row[name] for row in csv.DictReader(stream)]


def predict_as(kind: str, model: Path, file: Path, out: Path) -> None:
    stock = Tuned(model, torch.device("cpu")) if kind == "stock" else OnnxInt8(model, out.parent)
    names = [stock.config.id2label[it] for it in stock.predict(read_column(file, "text"))]
    with out.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([["labels"], *([it] for it in names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's directory")
    parser.add_argument("file", type=Path, help="with a column called text")
    parser.add_argument("--as", dest="kind", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.kind:
        return predict_as(options.kind, options.model, options.file, options.out)
    other, results = [sys.executable, "-m", "benchmarks.predict", "--as"], {}
    commands = {"Ours": [*COMMAND, "predict"], "Tuned stock loop": [*other, "stock"]}
    with tempfile.TemporaryDirectory() as temporary_directory:
        if find_spec("onnxruntime") and find_spec("onnx"):
            export_int8(options.model, Path(temporary_directory))
            commands["ONNX Runtime, exported beforehand"] = [*other, "onnx"]
        for number, (name, command) in enumerate(commands.items()):
            start, out = time.perf_counter(), Path(temporary_directory, f"{number}.csv")
            subprocess.run([*command, options.model, options.file, "--out", out], check=True)
            results[name] = time.perf_counter() - start, read_column(out, "labels")
    our_seconds, our_labels = results["Ours"]
    print("| | Time | Our lead | Labels as ours |\n|---|---|---|---|")
    for name, (seconds, labels) in results.items():
        same = fmean(map(eq, labels, our_labels))
        print(f"| {name} | {seconds:.1f} s | {seconds / our_seconds:.2f}x | {same:.1%} |")
    return None


if __name__ == "__main__":
    main()
