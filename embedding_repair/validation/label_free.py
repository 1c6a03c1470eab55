"""Validation without held-out data: by perplexity on built-in texts, or by the collapse check."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from embedding_repair.core.checkpoint.faults import EXPLODED
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.collapse import measure_input_dependence, sample_windows
from embedding_repair.core.examples import Example, Targets
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.task.base import Task
from embedding_repair.core.task.loss import compute_unigram_entropy
from embedding_repair.core.utils.errors import UnsupportedModelError
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.validation.builtin_texts import PASSAGES
from embedding_repair.validation.verdict import Verdict, build_verdict, format_scores

Measurement = TypeVar("Measurement")
# The built-in texts lack most broken tokens, so a repair can cost some perplexity on them.
PERPLEXITY_TOLERANCE = 0.05
# A state has collapsed if it keeps less than this fraction of an earlier one's input dependence.
COLLAPSE_FRACTION = 0.25
# This fraction of the built-in tokens is replaced by broken ones, so that their rows are read.
BROKEN_TOKEN_RATE = 0.1
LARGE_MODEL_TEXT_COUNT = 6


def validate_without_labels(inputs: RepairInputs, patches: Mapping[str, Patch]) -> Verdict:
    """Select among `patches`, the cumulative patch of each state in the order of the steps."""
    if inputs.task.language_objective:
        return _validate_perplexity(inputs, patches)
    if type(inputs.task) is Task and not _is_text_model(inputs):
        raise UnsupportedModelError("The model needs other inputs than a text.")
    return _validate_input_dependence(inputs, patches)


def predict_states(
    inputs: RepairInputs, patches: Mapping[str, Patch], examples: Sequence[Example]
) -> dict[str, Targets]:
    outputs = _measure_states(
        inputs, patches, examples, partial(predict_low_precision, title="Validating")
    )
    return {
        state: inputs.task.decoder.decode_predictions(values) for state, values in outputs.items()
    }


def _measure_states(
    inputs: RepairInputs,
    patches: Mapping[str, Patch],
    examples: Sequence[Example],
    measure: Callable[[FrozenModel, Sequence[Example]], Measurement],
) -> dict[str, Measurement]:
    # The layers are quantized once, since only rows differ between the states.
    frozen, measurements = inputs.model.load_frozen_model(), dict[str, Measurement]()
    for name, patch in reversed([*patches.items()]):
        with frozen.patched(patch, () if measurements else examples):
            measurements[name] = measure(frozen, examples)
    return {name: measurements[name] for name in patches}


def _encode_passages(inputs: RepairInputs) -> list[Example]:
    passages = PASSAGES[:LARGE_MODEL_TEXT_COUNT] if inputs.model.source.is_large else PASSAGES
    return [
        Example(windows[0])
        for windows in inputs.model.vocabulary.sequences.encode_windows(
            passages, inputs.model.window_length
        )
    ]


def _validate_perplexity(inputs: RepairInputs, patches: Mapping[str, Patch]) -> Verdict:
    task, texts = inputs.task, _encode_passages(inputs)
    predictions = predict_states(inputs, patches, [*map(task.apply_objective, texts)])
    scorer = Scorer(task, [0] * len(texts))
    scores = {state: scorer.score(values) for state, values in predictions.items()}
    best_score = min(scores.values())
    # A model of another language does not even beat the tokens' frequencies.
    is_poor = best_score > min(
        task.metric.get_chance_score(texts), math.exp(compute_unigram_entropy(texts))
    )
    margin = max(
        task.metric.get_tolerance(best_score, is_poor=is_poor), PERPLEXITY_TOLERANCE * best_score
    )
    formatted = format_scores(
        {state: task.metric.format_score(score) for state, score in scores.items()}
    )
    summary = f"The {task.metric.title} on {len(texts)} built-in English texts: {formatted}."
    if is_poor:
        summary += " The model predicts them poorly, so only gross harm would show. Give it texts."
    selected_state = scorer.select_best(predictions, margin)
    verdict = build_verdict(scores, selected_state, task.metric.key, len(texts), summary)
    return replace(verdict, is_poor=verdict.is_poor or is_poor)


def _validate_input_dependence(inputs: RepairInputs, patches: Mapping[str, Patch]) -> Verdict:
    windows = sample_windows(
        inputs.model.vocabulary,
        inputs.data.texts or _insert_broken_tokens(inputs, _encode_passages(inputs)),
    )
    scores = _measure_states(inputs, patches, windows, measure_input_dependence)
    candidates = dict(scores)
    if any(row.reason == EXPLODED for row in inputs.model.damage.broken):
        # Exploded rows inflate the outputs' variance.
        candidates.pop(UNREPAIRED, None)
    threshold = COLLAPSE_FRACTION * max(candidates.values())
    selected_state = [state for state, score in candidates.items() if score >= threshold][-1]
    formatted = format_scores({state: f"{score:.3g}" for state, score in scores.items()})
    source = "of your texts" if inputs.data.texts else "built-in texts"
    summary = f"The outputs' dependence on the input, on {len(windows)} {source}: {formatted}."
    return build_verdict(scores, selected_state, "input_dependence", len(windows), summary)


def _insert_broken_tokens(inputs: RepairInputs, texts: Sequence[Example]) -> list[Example]:
    """Also replace unknown tokens, which are all that some vocabularies make of English."""
    vocabulary, generator = inputs.model.vocabulary, random.Random(0)
    ordinary_ids = sorted(set(vocabulary.ids.values()) - set(vocabulary.special_ids))
    broken_ids: list[int] = sorted(
        set(inputs.model.damage.input_table.ids.tolist()) & set(ordinary_ids)
    )
    unknown_id = vocabulary.tokenizer.unk_token_id

    def replace_token(token_id: int) -> int:
        if broken_ids and generator.random() < BROKEN_TOKEN_RATE:
            return generator.choice(broken_ids)
        return generator.choice(ordinary_ids) if token_id == unknown_id else token_id

    bodies = (vocabulary.sequences.strip_special_tokens(text.ids) for text in texts)
    return [
        Example(vocabulary.sequences.add_special_tokens([*map(replace_token, body)]))
        for body in bodies
    ]


def _is_text_model(inputs: RepairInputs) -> bool:
    """Whether the model's body, without any head, runs on token ids alone."""
    from transformers.models.auto import modeling_auto

    config = inputs.model.source.config
    model_types = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }
    return config.get("model_type") in model_types and not config.get("is_encoder_decoder")
