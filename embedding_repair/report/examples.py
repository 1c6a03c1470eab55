"""The example texts and sample generations that the report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from embedding_repair.core.baselines import zero_non_finite_rows
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.types import ModelInput, get_text
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.report.data import ReportData

EXAMPLE_COUNT, MAX_CHARACTERS = 12, 400
PROMPT_COUNT, PROMPT_LENGTH, GENERATED_LENGTH = 3, 10, 24
DEFAULT_PROMPTS = ("The weather today is", "She opened the door and", "The best way to learn is")


@dataclass(frozen=True)
class ReportExample:
    """`segments` splits the text, and tells for each part whether its token is broken."""

    segments: list[tuple[str, bool]]
    label: str | None
    before: str
    after: str


def select_examples(
    model: ModelContext, data: ReportData, states: Sequence[str]
) -> list[ReportExample]:
    """Return the first texts whose prediction changed, followed by others."""
    if UNREPAIRED not in states or model.task.objective:
        return []
    before, after = data.predictions[states[0]], data.predictions[states[-1]]
    indices = sorted(range(len(before)), key=lambda index: before[index] == after[index])

    def describe_target(targets: Sequence[Any], index: int) -> str:
        return model.task.decoder.describe_target(targets[index], data.texts[index])

    return [
        ReportExample(
            _segment_text(model, _format_input(data.texts[index])[:MAX_CHARACTERS]),
            describe_target(data.scorer.targets, index) if data.scorer else None,
            describe_target(before, index),
            describe_target(after, index),
        )
        for index in indices[:EXAMPLE_COUNT]
    ]


def generate_samples(model: ModelContext, data: ReportData) -> list[tuple[str, str, str]]:
    """Return a few prompts, each with its greedy generation before and after the repair."""
    is_slow = model.device.type == "cpu" and model.source.is_large
    if is_slow or not ((generate := model.task.generator) and data.state.patch):
        return []
    tokenizer, texts = model.vocabulary.tokenizer, data.texts[:PROMPT_COUNT] or DEFAULT_PROMPTS
    prompts = model.task.encoder.encode(model.vocabulary, texts, PROMPT_LENGTH)
    length = min(len(prompt.ids) for prompt in prompts)
    token_ids, generations = torch.tensor([prompt.ids[:length] for prompt in prompts]), []
    try:
        for patch in (zero_non_finite_rows(model), data.state.patch):
            with model.load_frozen_model().patched(patch, prompts) as frozen, torch.no_grad():
                sequences = generate(frozen.model, token_ids, GENERATED_LENGTH, None)
            generations.append(tokenizer.batch_decode([ids[length:] for ids in sequences]))
    except RepairError:  # The model is too large to run, or its architecture is unsupported.
        return []
    return list(zip(tokenizer.batch_decode(token_ids), *generations, strict=True))


def _format_input(model_input: ModelInput) -> str:
    question = None if isinstance(model_input, str) else model_input.get("question")
    return f"{question}\n{get_text(model_input)}" if question else get_text(model_input)


def _segment_text(model: ModelContext, text: str) -> list[tuple[str, bool]]:
    encoded = model.vocabulary.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True
    )
    broken_ids, segments, offset = set(model.damage.input_table.ids.tolist()), [], 0
    # Only fast tokenizers return offsets.
    spans = encoded.get("offset_mapping", ())
    for token_id, (start, end) in zip(encoded["input_ids"], spans, strict=False):
        if token_id in broken_ids and end > offset:
            segments += [(text[offset:start], False), (text[max(start, offset) : end], True)]
            offset = end
    return [*segments, (text[offset:], False)]
