"""Add words to a tokenizer, repair the model, and score it with plain transformers.

The words are the commonest in TEXTS that the tokenizer splits. An encoder's error is 1 - the cosine
of a sentence's mean state to that under the old tokenizer. A decoder's is the extra loss for each
occurrence of an added word, and the rise of its loss on sentences without one.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import embedding_repair
from benchmarks.language import load_model
from benchmarks.texts import load_sentences
from embedding_repair.config import RepairConfig, parse_overrides
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.data.dataset import load_plain_texts

BATCH_SIZE = 16


@torch.no_grad()
def compute_outputs(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    """For each text, a decoder's summed loss or an encoder's mean state."""
    outputs = []
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for start in range(0, len(texts), BATCH_SIZE):
        encoded = tokenizer(texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt")
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        if model.can_generate():
            logits = model(ids, attention_mask=mask).logits[:, :-1].flatten(0, 1)
            losses = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
            outputs.append((losses.view(len(ids), -1) * mask[:, 1:]).sum(1))
        else:
            outputs.append((model.base_model(ids, attention_mask=mask)[0] * mask[..., None]).sum(1))
    return torch.cat(outputs)


def find_split_words(tokenizer: Any, file: str, count: int) -> list[str]:
    """None that occurs inside another word, which adding it would cut apart."""
    text = " ".join(load_plain_texts(file, RepairConfig()))
    text = text.lower() if getattr(tokenizer, "do_lower_case", False) else text
    counts = Counter(re.findall(r"(?<= )[^\W\d_]{5,}\b", text))
    every = " ".join([*counts, *tokenizer.get_vocab()])
    split = (word for word, _ in counts.most_common() if len(tokenizer.tokenize(f" {word}")) > 1)
    return list(islice((word for word in split if every.count(word) == 1), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", metavar="TEXTS")
    parser.add_argument("scored", metavar="SCORED")
    parser.add_argument("--words", type=int, default=200)
    parser.add_argument("--count", type=int, default=300, help="sentences to score")
    parser.add_argument("--bare", action="store_true", help="add a decoder's words without a space")
    parser.add_argument("-S", dest="overrides", action="append", default=[])
    options = parser.parse_args()
    intact = open_source(options.model).directory
    model = load_model(intact)
    old, new = (transformers.AutoTokenizer.from_pretrained(intact) for _ in range(2))
    space = " " if model.can_generate() and not options.bare else ""
    words = [space + word for word in find_split_words(old, options.texts, options.words)]
    new.add_tokens(words)

    scored = load_sentences(options.scored)
    counts = [sum(it >= len(old) for it in ids) for ids in new(scored)["input_ids"]]
    chosen = [row for row, count in enumerate(counts) if count][: options.count]
    with_words = sorted((scored[row] for row in chosen), key=len)
    others = sorted(
        [it for it, n in zip(scored, counts, strict=True) if not n][: options.count], key=len
    )
    expected = compute_outputs(model, old, with_words)
    expected_others = compute_outputs(model, old, others) if model.can_generate() else None

    def print_row(name: str, changed: Any) -> None:
        outputs = compute_outputs(changed, new, with_words)
        if expected_others is None:
            cells = f"{1 - F.cosine_similarity(outputs, expected).mean():.4f}"
        else:
            extra = (outputs - expected).sum() / sum(counts[row] for row in chosen)
            increase = compute_outputs(changed, new, others).sum() / expected_others.sum() - 1
            cells = f"{extra:.2f} | {increase:+.2%}"
        print(f"| {options.model} | {name} | {cells} |", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        model.resize_token_embeddings(len(new))
        for part in (model, new):
            part.save_pretrained(Path(temporary_directory, "resized"))
        print_row("A resize alone", model)
        for layer in filter(None, {model.get_input_embeddings(), model.get_output_embeddings()}):
            for word in words:
                subword_ids = old(f" {word.strip()}", add_special_tokens=False)["input_ids"]
                layer.weight.data[new.convert_tokens_to_ids(word)] = layer.weight[subword_ids].mean(
                    0
                )
        print_row("The mean of the old pieces", model)
        for name, texts in ("Without texts", None), ("With texts", options.texts):
            start, settings = time.perf_counter(), parse_overrides(options.overrides)
            result = embedding_repair.repair(
                Path(temporary_directory, "resized"), texts=texts, settings=settings
            )
            print_row(f"{name} ({time.perf_counter() - start:.0f} s)", result.load_model())


if __name__ == "__main__":
    with run_as_program():
        main()
