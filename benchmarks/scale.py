"""Print how time and peak memory grow with the work, on a small model with random weights."""

import csv
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

from benchmarks.timing import COMMAND

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WIDTH, LAYERS, ZEROED = 64, 2, 0.4
# (vocabulary size, texts in each file, words in each text)
REPAIRS = {
    "Base": (25_000, 1000, 49),
    "10x the texts": (25_000, 10_000, 49),
    "10x the length: 512 tokens": (25_000, 1000, 510),
    "10x the vocabulary: 250,000 rows": (250_000, 1000, 49),
}
PREDICTED_ROWS = (100_000, 1_000_000)


def generate_words(count: int) -> list[str]:
    generator, words = random.Random(0), dict[str, None]()
    while len(words) < count:
        words["".join(generator.choices(string.ascii_lowercase, k=generator.randint(3, 9)))] = None
    return list(words)


def write_model(directory: Path, size: int, zeroed: float = ZEROED) -> list[str]:
    """Returns its words."""
    words = generate_words(size)
    tokens = [*SPECIAL, *words]
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(directory)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    config = BertConfig.from_dict({"vocab_size": len(tokens), "num_attention_heads": 2, **sizes})
    torch.manual_seed(0)
    model = BertForSequenceClassification(config)
    model.bert.embeddings.word_embeddings.weight.data[torch.rand(len(tokens)) < zeroed] = 0
    model.save_pretrained(directory)
    return words


def write_texts(path: Path, words: list[str], count: int, length: int) -> None:
    generator, zipf = (
        random.Random(0),
        list(accumulate(1 / rank for rank in range(1, len(words) + 1))),
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for row in range(count):
            text = " ".join(generator.choices(words, cum_weights=zipf, k=length))
            writer.writerow([row, text, row % 2])


def measure(*arguments: str | Path, checkout: Path | None = None) -> tuple[float, float]:
    """One command's seconds, and its peak resident memory in GiB."""
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *arguments, "--overwrite"], cwd=checkout)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"embedding-repair {arguments[0]} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 2**30


def print_table(title: str, results: dict[str, tuple[float, float]]) -> None:
    base_seconds, base_memory = next(iter(results.values()))
    print(f"| {title} | Time | Growth | Peak memory | Growth |\n|---|---|---|---|---|")
    for name, (seconds, memory) in results.items():
        growth = f"{seconds / base_seconds:.1f}x", f"{memory / base_memory:.1f}x"
        print(f"| {name} | {seconds:.0f} s | {growth[0]} | {memory:.2f} GiB | {growth[1]} |")
    print(flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        model, texts, out = (
            Path(temporary_directory, name) for name in ("model", "texts.csv", "out")
        )
        results = {}
        for name, (size, count, length) in REPAIRS.items():
            write_texts(texts, write_model(model, size), count, length)
            files = ["--train", str(texts), "--test", str(texts), "--out", str(out)]
            results[name] = measure("run", model, *files, "-S", "runtime.max_length=512")
        print_table("`run`", results)
        words, results = write_model(model, 25_000), {}
        for count in PREDICTED_ROWS:
            write_texts(texts, words, count, 10)
            results[f"{count:,} rows"] = measure("predict", model, texts, "--out", f"{out}.csv")
        print_table("`predict`", results)


if __name__ == "__main__":
    main()
