"""Print the time and peak memory of repairs to large bf16 tables of random weights."""

import argparse
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.clones import clone_revision
from benchmarks.scale import SPECIAL, generate_words, measure

SHAPES = {"150,000 by 2,048": (150_000, 2048), "Llama 3 8B's": (128_256, 4096)}
BROKEN_ROWS = 100


def write_decoder(directory: Path, height: int, width: int, *, is_tied: bool) -> None:
    """One thin layer, so that the tables are nearly all of it. Its donor goes beside it."""
    tokens = [*SPECIAL, *generate_words(height - len(SPECIAL))]
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=height, tie_word_embeddings=is_tied, **sizes
    )
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_config(config, dtype=torch.bfloat16)
    for name in ("donor", "broken"):
        model.save_pretrained(directory / name, max_shard_size="1100MB")
        tokenizer.save_pretrained(directory / name)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[500 :: height // BROKEN_ROWS] = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="store_true", help="two untied tables, in shards")
    parser.add_argument("--against", metavar="COMMIT", help="also time its default repair")
    options = parser.parse_args()
    name, shape = list(SHAPES.items())[options.llama]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # In a process of its own, as a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(write_decoder, directory, *shape, is_tied=not options.llama).result()
        runs: dict[str, tuple[list[str], Path | None]] = {
            "The default": ([], None),
            "Without running the model": (["-S", "output_prior.enabled=false"], None),
            "With a donor": (["--donor", str(directory / "donor")], None),
        }
        if options.against:
            runs[f"The default of {options.against}"] = (
                [],
                clone_revision(options.against, directory / "old"),
            )
        print(f"| {name} | Time | Peak memory |\n|---|---|---|")
        for title, (words, checkout) in runs.items():
            shutil.rmtree(out := directory / "out", ignore_errors=True)
            seconds, peak = measure(
                "run", directory / "broken", "--out", out, *words, checkout=checkout
            )
            print(f"| {title} | {seconds:.0f} s | {peak:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
