"""Damage every table of a language model, repair it, and score it with plain transformers.

A decoder or masked model is scored on each SCORED file. An encoder-decoder is scored on the intact
model's own answers to the first file's texts, each put after --prompt. The cases are a mean fill,
our repair without and with texts, and one plain epoch of training the rows from a mean fill.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import embedding_repair
from embedding_repair.config import RepairConfig, parse_overrides
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.runtime.hardware import has_native_bf16
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.data.dataset import load_plain_texts

MAX_TOKENS, ANSWER_TOKENS, BATCH_SIZE, TIMED_STEPS = 128, 48, 8, 12
IGNORE_INDEX, MASK_EVERY = -100, 6
# Learning rates, in standard deviations of the table.
RATES, PROBE_STEPS = (0.003, 0.015, 0.075), 10
CASES = ("mean", "without", "with", "plain")
Inputs = dict[str, torch.Tensor]


def load_model(directory: Path, dtype: torch.dtype = torch.float32) -> Any:
    name = transformers.AutoConfig.from_pretrained(directory).architectures[0]
    return getattr(transformers, name).from_pretrained(directory, dtype=dtype, use_kernels=False)


def build_batches(tokenizer: Any, model: Any, texts: list[str]) -> list[Inputs]:
    """Of similar length, in random order, with the labels of the model's own objective."""
    results, texts = [], sorted(texts, key=len)
    for start in range(0, len(texts), BATCH_SIZE):
        options = {"truncation": True, "max_length": MAX_TOKENS, "return_token_type_ids": False}
        inputs = dict(
            tokenizer(
                texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt", **options
            )
        )
        ids, label_mask = inputs["input_ids"], inputs["attention_mask"].bool()
        if model.config.is_encoder_decoder:
            answers = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, num_beams=1)[:, 1:]
            ids, label_mask = answers, answers != tokenizer.pad_token_id
        elif type(model).__name__.endswith("ForMaskedLM"):
            label_mask &= torch.arange(ids.shape[1]) % MASK_EVERY == 1
            inputs["input_ids"] = ids.masked_fill(label_mask, tokenizer.mask_token_id)
        results.append(inputs | {"labels": ids.masked_fill(~label_mask, IGNORE_INDEX).contiguous()})
    order = torch.randperm(len(results), generator=torch.Generator().manual_seed(0))
    return [results[index] for index in order.tolist()]


@torch.no_grad()
def compute_mean_loss(model: Any, scored: list[Inputs]) -> float:
    # A decoder is not asked for a text's first token.
    first = int(model.can_generate() and not model.config.is_encoder_decoder)
    counts = [int((batch["labels"][:, first:] != IGNORE_INDEX).sum()) for batch in scored]
    losses = [float(model(**batch).loss) for batch in scored]
    return sum(map(float.__mul__, losses, counts)) / sum(counts)


def train(model: Any, weights: list[torch.Tensor], inputs: list[Inputs], lr: float) -> None:
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(inputs))
    for batch in inputs:
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train_rows_plainly(directory: Path, ids: list[int], inputs: list[Inputs], rate: float) -> Any:
    """Adam on the broken rows alone, as with PEFT's trainable tokens."""
    model = load_model(directory).requires_grad_(False)
    tables = list(
        {it.weight for it in (model.get_input_embeddings(), model.get_output_embeddings())}
    )
    for table in tables:
        trainable_mask = torch.zeros(len(table), 1).index_fill(0, torch.tensor(ids), 1)
        table.requires_grad_().register_hook(trainable_mask.mul)
    is_bf16 = transformers.AutoConfig.from_pretrained(directory).dtype == torch.bfloat16
    with torch.autocast("cpu", enabled=is_bf16 and has_native_bf16(), cache_enabled=False):
        train(model, tables, inputs, lr=rate * float(tables[0].detach().std(0).median()))
    return model


def select_learning_rate(directory: Path, ids: list[int], inputs: list[Inputs]) -> float:
    """By a few steps at each of RATES."""
    trained, checked = inputs[:PROBE_STEPS], inputs[-2:]
    return min(
        RATES,
        key=lambda it: compute_mean_loss(train_rows_plainly(directory, ids, trained, it), checked),
    )


def estimate_epoch_seconds(directory: Path, inputs: list[Inputs]) -> float:
    """Of plain training of every weight, in bf16 where that is faster, from a few steps."""
    model = load_model(directory, torch.bfloat16 if has_native_bf16() else torch.float32)
    train(model, list(model.parameters()), inputs[:2], lr=1e-5)
    start, measured = time.perf_counter(), inputs[2 : 2 + TIMED_STEPS]
    train(model, list(model.parameters()), measured, lr=1e-5)
    sizes = [sum(batch["input_ids"].numel() for batch in part) for part in (inputs, measured)]
    return (time.perf_counter() - start) * sizes[0] / sizes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", help="the file to learn from")
    parser.add_argument("scored", metavar="SCORED", nargs="+")
    parser.add_argument("--count", type=int, default=200, help="texts to score from each file")
    parser.add_argument("--seed", type=int, default=1, help="of the damage")
    parser.add_argument("--prompt", default="translate English to German: ")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--donor", help="for our repairs")
    parser.add_argument("--time", action="store_true", help="compare with a plain training epoch")
    parser.add_argument("-S", dest="overrides", action="append", default=[])
    options = parser.parse_args()
    settings, intact = parse_overrides(options.overrides), open_source(options.model).directory
    settings |= {"donor.source": options.donor}
    model, tokenizer = load_model(intact), transformers.AutoTokenizer.from_pretrained(intact)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompt = options.prompt if model.config.is_encoder_decoder else ""
    scored = []
    for file in options.scored:
        texts = load_plain_texts(file, RepairConfig())
        chosen = texts[:: max(len(texts) // options.count, 1)][: options.count]
        scored.append(build_batches(tokenizer, model, [prompt + text for text in chosen]))
    best = [compute_mean_loss(model, it) for it in scored]

    def print_row(name: str, repaired: Any) -> None:
        losses = zip((compute_mean_loss(repaired, it) for it in scored), best, strict=True)
        cells = [f"{math.exp(min(own - it, 60)):.3g}x, {own - it:+.2f}" for own, it in losses]
        print(f"| {options.model} | {options.seed} | {name} | {' | '.join(cells)} |", flush=True)

    shown = " and ".join(f"{math.exp(loss):.1f}" for loss in best)
    print(f"Perplexity over the intact model's ({shown}), and excess loss:")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        broken, inputs = Path(temporary_directory, "broken"), list[Inputs]()
        ids = embedding_repair.simulate_damage(
            intact, broken, share=0.2, seed=options.seed, break_special=False, tables="all"
        )
        if "plain" in options.cases or options.time:
            inputs = build_batches(
                tokenizer, model, load_plain_texts(options.texts, RepairConfig())
            )
        repairs: dict[str, tuple[str, dict[str, Any]]] = {
            "mean": ("Mean fill", {"recipe": "mean"}),
            "without": ("Without texts", {"settings": settings}),
            "with": ("With texts", {"settings": settings, "texts": options.texts}),
        }
        for case, (name, arguments) in repairs.items():
            if case in options.cases:
                start = time.perf_counter()
                embedding_repair.repair(broken, out=Path(temporary_directory, case), **arguments)
                seconds = time.perf_counter() - start
                print_row(
                    f"{name} ({seconds:.0f} s)",
                    load_model(Path(temporary_directory, case, "model")),
                )
            if case == "with" and case in options.cases and options.time:
                epochs = seconds / estimate_epoch_seconds(intact, inputs)
                print(f"That took {epochs:.2f} plain epochs.")
        if "plain" in options.cases:
            embedding_repair.repair(broken, out=Path(temporary_directory, "filled"), recipe="mean")
            rate = select_learning_rate(
                filled := Path(temporary_directory, "filled", "model"), ids, inputs
            )
            trained = train_rows_plainly(filled, ids, inputs, rate)
            print_row(f"Rows trained from a mean fill (rate {rate})", trained)


if __name__ == "__main__":
    with run_as_program():
        main()
