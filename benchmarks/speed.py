"""Print speed ratios for the model and texts of the pipeline's last run."""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.baselines import BATCH_SIZE, OnnxInt8, Reference, Tuned, export_int8, split_chunks
from benchmarks.timing import measure_time
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import DirectorySource
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime.hardware import choose_device, choose_precision
from embedding_repair.core.runtime.inference import predict_with_fp32_fallback
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.statistics import count_document_frequencies
from embedding_repair.core.utils.files import read_json
from embedding_repair.core.utils.program import run_as_program
from stages.support import workspace as ws
from stages.support.state import load_inputs

MODEL = ws.EXPORT / "model"
REFERENCE_EPOCHS, REFERENCE_FOLDS, REFERENCE_MIN_COUNT = 4, 5, 20
WARM_UP = 8


def measure(
    name: str, config: RepairConfig, steps: int, text_count: int
) -> tuple[float, float, list[int]]:
    """Seconds per polish step and per predicted text, and the predictions."""
    inputs, device = load_inputs(config), choose_device(config.runtime)
    if name == "ours in fp32":
        config = config.with_settings({"runtime.precision": "fp32"})
    repaired = DirectorySource(name, MODEL)
    tables = repaired.find_embeddings(with_missing_rows=False)
    model = replace(inputs.model, source=repaired, tables=tables, runtime=config.runtime)

    def encode(texts: Sequence[str]) -> list[Example]:
        return model.task.encoder.encode(model.vocabulary, texts, config.runtime.max_length)

    train, test = read_json(ws.TRAIN_TEXTS), read_json(ws.TEST_TEXTS)[:text_count]
    encoded, broken = inputs.data.labeled, model.damage.input_table.ids
    counts = count_document_frequencies(encoded, model.damage.vocabulary_size)
    ids = broken[counts[broken] >= REFERENCE_MIN_COUNT]
    # Evenly spaced batches of a sorted epoch, so that every contender gets the same typical texts.
    batches = split_chunks(
        sorted(range(len(train)), key=lambda row: len(encoded[row].ids)), BATCH_SIZE
    )
    rows = [
        row for step in range(steps) for row in batches[int((step + 0.5) * len(batches) / steps)]
    ]
    texts, labels = [train[row] for row in rows], torch.tensor(read_json(ws.TARGETS))[rows]

    stack = ExitStack()
    epoch: Callable[[Sequence[str]], object]
    predict: Callable[[Sequence[str]], list[int]]
    if name.startswith("ours"):
        frozen = stack.enter_context(model.load_frozen_model().patched(Patch(), encoded))
        targets = labels.to(device)

        def compute_loss(batch: Batch) -> torch.Tensor:
            return F.cross_entropy(frozen.forward(batch), targets[batch.indices], reduction="sum")

        def epoch(batch_texts: Sequence[str]) -> object:
            training = TrainingConfig(
                title=name,
                steps=math.ceil(len(batch_texts) / BATCH_SIZE),
                batch_size=BATCH_SIZE,
                lr=1e-3,
                seed=0,
            )
            trainable_rows = [TrainableRows(frozen.table_name, ids, torch.ones(len(ids)))]
            return train_rows(frozen, trainable_rows, encode(batch_texts), compute_loss, training)

        def predict(batch_texts: Sequence[str]) -> list[int]:
            outputs = predict_with_fp32_fallback(frozen, encode(batch_texts))
            return model.task.decoder.decode_predictions(outputs)

    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            if "ONNX" in name:
                export_int8(MODEL, Path(temporary_directory))
            kind = Reference if name == "reference" else Tuned
            stock = (
                OnnxInt8(MODEL, Path(temporary_directory))
                if "ONNX" in name
                else kind(MODEL, device)
            )
        epoch, predict = partial(stock.epoch, labels=labels, ids=ids), stock.predict

    with stack:
        step_seconds = math.nan
        if "ONNX" not in name:
            # A GPU compiles and records for each new shape, and an epoch takes it only a second.
            epoch(texts if device.type == "cuda" else texts[:WARM_UP])
            step_seconds = measure_time(partial(epoch, texts))[0] / steps
        predict(test if device.type == "cuda" else test[:WARM_UP])
        seconds, predictions = measure_time(partial(predict, test))
    return step_seconds, seconds / len(test), predictions


def estimate_reference_seconds(step: float, text: float) -> float:
    """The script's `cv` and `final` runs, without their start-up, ridge regression and loading."""
    train, test = len(read_json(ws.TRAIN_TEXTS)), len(read_json(ws.TEST_TEXTS))
    held_out = train / REFERENCE_FOLDS
    fits = [train - held_out] * REFERENCE_FOLDS + [train]
    steps = REFERENCE_EPOCHS * sum(math.ceil(size / BATCH_SIZE) for size in fits)
    # It scores two repairs on every fold, and the unrepaired model on the first.
    return steps * step + (2 * train + held_out + test) * text


def main(config: RepairConfig) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="polish steps to time")
    parser.add_argument("--texts", type=int, default=1000, help="predictions to time")
    parser.add_argument("--pipeline", action="store_true", help="also time `dvc repro --force`")
    options = parser.parse_args()
    repro = partial(subprocess.run, check=True, stdout=sys.stderr)
    if options.pipeline:
        whole, _ = measure_time(partial(repro, ["dvc", "repro", "--force"]))
        idle, _ = measure_time(partial(repro, ["dvc", "repro"]))

    names = ["reference", "tuned stock", "ours", "ours in fp32"]
    device = choose_device(config.runtime)
    if device.type == "cpu" and find_spec("onnxruntime") and find_spec("onnx"):
        names.append("ONNX Runtime int8")
    # A process each, so that none gains from another's allocator settings.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = {
            name: pool.apply(measure, (name, config, options.steps, options.texts))
            for name in names
        }

    our_step, our_text, _ = results["ours"]
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else device
    print(
        f"{hardware} ({cpu}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads). Ours runs in {choose_precision(config.runtime)}, "
        f"the tuned stock model in {Tuned.precision_for(device)}.\n"
    )
    print("| | Polish step | Our lead | Texts a second | Our lead | Labels as in fp32 |")
    print("|---" * 6 + "|")
    for name, (step, text, predictions) in results.items():
        same = sum(map(int.__eq__, predictions, results["reference"][2])) / len(predictions)
        training = "|" if math.isnan(step) else f"{step:.3g} s | {step / our_step:.2f}x"
        print(f"| {name} | {training} | {1 / text:.0f} | {text / our_text:.2f}x | {same:.1%} |")
    reference = estimate_reference_seconds(*results["reference"][:2])
    print(f"\nThe reference's cv and final runs, extrapolated: {reference:.0f} s.")
    if options.pipeline:
        print(f"dvc repro: {whole:.0f} s, {reference / whole:.1f}x faster. Idle: {idle:.1f} s.")


if __name__ == "__main__":
    with run_as_program():
        main(ws.read_params())
