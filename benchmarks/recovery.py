"""Damage a model with any head, repair it, and see how closely it follows its intact self.

Both are run by plain transformers, on the sentences of SCORED. The cases are no repair, our repair
without and with TEXTS, with a donor, and a polish of the repair with TEXTS, on
labels that the intact model gives to some of their sentences.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import embedding_repair
from benchmarks.language import load_model
from benchmarks.texts import load_sentences
from embedding_repair.config import parse_overrides
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.tasks.token_classification import WORD

BATCH_SIZE, QUESTION_WORDS = 32, 4
CASES = ("none", "without", "with", "donor", "labels")
NO_PRIORS = {f"{step}_prior.enabled": False for step in ("spell", "structure", "context")}


def generate_question(sentence: str) -> str:
    """Some of its own words, which give the model a reason to answer with others."""
    words, generator = sentence.rstrip(".").split(), random.Random(sentence)
    start = generator.randrange(2, len(words) - QUESTION_WORDS + 1)
    phrase = " ".join(words[start : start + QUESTION_WORDS])
    return f"{generator.choice(['Who', 'What', 'When', 'Where'])} {phrase}?"


@torch.no_grad()
def compute_outputs(model: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    """Each text's class, span or mean state, or each token's tag."""
    outputs, head = [], type(model).__name__
    for start in range(0, len(texts), BATCH_SIZE):
        parts = [texts[start : start + BATCH_SIZE]]
        if head.endswith("QuestionAnswering"):
            parts.insert(0, [*map(generate_question, parts[0])])
        encoded = tokenizer(*parts, padding=True, return_tensors="pt")
        result, segment_ids = model(**encoded), [it.sequence_ids for it in encoded.encodings]
        inside = torch.tensor([[it == len(parts) - 1 for it in row] for row in segment_ids])
        if head.endswith("QuestionAnswering"):
            ends = torch.stack([result.start_logits, result.end_logits], 2)
            outputs.append(ends.masked_fill(~inside[..., None], -torch.inf).argmax(1))
        elif head.endswith("TokenClassification"):
            outputs.append(result.logits.argmax(2)[inside])
        elif head.endswith("SequenceClassification"):
            outputs.append(result.logits.argmax(1))
        else:
            outputs.append((result[0] * encoded["attention_mask"][..., None]).sum(1))
    return torch.cat(outputs)


def format_agreement(outputs: Tensor, expected: Tensor, outside: int | None) -> str:
    """`outside` is the tag of a token that belongs to no entity."""
    if outputs.is_floating_point():
        return f"cosine {F.cosine_similarity(outputs, expected).mean():.3f}"
    same = (outputs == expected).view(len(outputs), -1).all(1)
    shown = f"agreement {same.float().mean():.2%}"
    if outside is None:
        return shown
    shared = (same & (expected != outside)).sum()
    return (
        f"{shown}, F1 {2 * shared / ((outputs != outside).sum() + (expected != outside).sum()):.3f}"
    )


def label_with_model(model: Any, directory: Path, texts: list[str]) -> list[Any]:
    head = type(model).__name__
    if head.endswith("QuestionAnswering"):
        rows = [{"context": text, "question": generate_question(text)} for text in texts]
        answers = zip(rows, embedding_repair.predict(directory, rows), strict=True)
        return [row | {"answer": answer} for row, answer in answers if answer.strip()]
    pairs = list(zip(texts, embedding_repair.predict(directory, texts), strict=True))
    if head.endswith("TokenClassification"):
        return [{"tokens": WORD.findall(text), "tags": tags} for text, tags in pairs]
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", metavar="TEXTS")
    parser.add_argument("scored", metavar="SCORED")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:3])
    parser.add_argument("--donor")
    parser.add_argument("--share", type=float, default=0.3, help="of the rows to zero")
    parser.add_argument("--seed", type=int, default=1, help="of the damage")
    parser.add_argument("--count", type=int, default=1000, help="sentences to score")
    parser.add_argument("--labelled", type=int, default=1500, help="sentences to label")
    parser.add_argument("-S", dest="overrides", action="append", default=[])
    options = parser.parse_args()
    if "labels" in options.cases and "with" not in options.cases:
        parser.error("the case labels follows the case with")
    settings, intact = parse_overrides(options.overrides), open_source(options.model).directory
    model, tokenizer = load_model(intact), transformers.AutoTokenizer.from_pretrained(intact)
    scored = sorted(random.Random(0).sample(load_sentences(options.scored), options.count), key=len)
    expected = compute_outputs(model, tokenizer, scored)
    outside = next((tag for tag, name in model.config.id2label.items() if name == "O"), None)
    repairs: dict[str, dict[str, Any]] = {
        "none": {"recipe": "zeros"},
        "without": {},
        "with": {"texts": options.texts},
        "donor": {"donor": options.donor and open_source(options.donor).directory},
    }
    if "labels" in options.cases:
        chosen = random.Random(0).sample(load_sentences(options.texts), options.labelled)
        repairs["labels"] = {"train": label_with_model(model, intact, chosen)}

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        broken = Path(temporary_directory, "broken")
        ids = embedding_repair.simulate_damage(
            intact, broken, share=options.share, seed=options.seed
        )
        for case in options.cases:
            start, out = time.perf_counter(), Path(temporary_directory, case)
            source, chosen_settings = broken, settings
            if case == "labels":
                source = Path(temporary_directory, "with", "model")
                chosen_settings = settings | NO_PRIORS | {"detect.ids": ids}
            embedding_repair.repair(source, out=out, settings=chosen_settings, **repairs[case])
            seconds, outputs = (
                time.perf_counter() - start,
                compute_outputs(load_model(out / "model"), tokenizer, scored),
            )
            cells = (
                options.model,
                case,
                format_agreement(outputs, expected, outside),
                f"{seconds:.0f} s",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with run_as_program():
        main()
