"""The one validation that decides what is exported, by the best evidence that there is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from embedding_repair.core.baselines import zero_non_finite_rows
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Array, Targets
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import POLISH
from embedding_repair.validation.chat import validate_template_tokens
from embedding_repair.validation.label_free import validate_without_labels
from embedding_repair.validation.verdict import Verdict, apply_verdict, build_verdict, format_scores

# Fewer texts would decide nothing. Each plain text has many tokens to predict.
MIN_LABELED_COUNT, MIN_PLAIN_COUNT = 100, 2


class HeldOutOutputs(NamedTuple):
    """Outputs for the labeled examples at `indices`, from a polish that did not train on them."""

    indices: Sequence[int]
    outputs: Array


def validate_repair(
    inputs: RepairInputs, state: RepairState, held_out: HeldOutOutputs | None
) -> Verdict:
    """Select the state to export: the last one, unless an earlier one is clearly better.

    Args:
        inputs: The repair's inputs, with every label.
        state: The result of every step.
        held_out: From a validation split or from the folds, or None if there is neither.

    Returns:
        The verdict, which `apply_verdict` carries out.
    """
    patch, is_polished = state.patch, bool(state.results[POLISH].patch)
    if not patch:
        return Verdict("The result could not be checked, as nothing was repaired.")
    if patch.head or (patch.weights and not held_out):
        reason = "it has a new head" if held_out else "fine-tuning used every label"
        return Verdict(
            f"The result could not be checked against the input, as {reason}. "
            "The DVC pipeline cross-validates it."
        )
    verdict = None
    if (
        inputs.data.labeled
        and state.results[UNREPAIRED].outputs is not None
        and (held_out or not is_polished)
    ):
        verdict = validate_on_texts(inputs, state, held_out if is_polished else None)
    if not inputs.config.polish.best_start:
        return verdict or Verdict("The result could not be checked, as polish.best_start is false.")
    is_conclusive = _can_use_targets(inputs) and (held_out or has_enough_texts(inputs.data))
    try:
        if not (verdict and (is_conclusive or verdict.rolled_back_to)):
            label_free = validate_without_labels(inputs, _accumulate_patches(inputs, state))
            verdict = _merge_verdicts(inputs, verdict, label_free)
        return validate_template_tokens(
            inputs, apply_verdict(inputs.model, state, verdict).patch, verdict
        )
    except RepairError as error:
        # The model cannot be run here, and the steps that need no forward pass still apply.
        return verdict or Verdict(f"The result could not be checked. {error}")


def has_enough_texts(data: Split) -> bool:
    group_count = len({example.group for example in data.labeled})
    return group_count >= (MIN_PLAIN_COUNT if data.is_self_supervised else MIN_LABELED_COUNT)


def validate_on_texts(
    inputs: RepairInputs, state: RepairState, held_out: HeldOutOutputs | None
) -> Verdict:
    """Select by the task's metric. No prior has seen a target, so every text validates them."""
    task, all_indices = inputs.task, range(len(inputs.data.labeled))
    outputs = {name: values for name, values in state.outputs.items() if name != POLISH}
    *_, selected_state = outputs
    may_select_prior = inputs.config.polish.best_start and _can_use_targets(inputs)
    if may_select_prior:
        predictions = {
            state: task.decoder.decode_predictions(values) for state, values in outputs.items()
        }
        selected_state = _select_state(inputs, _build_scorer(inputs, all_indices), predictions)

    indices = [*(held_out.indices if held_out else all_indices)]
    scorer = _build_scorer(inputs, indices)
    predictions = {
        state: task.decoder.decode_predictions(values[indices]) for state, values in outputs.items()
    }
    if held_out:
        predictions[POLISH] = task.decoder.decode_predictions(held_out.outputs)
        states = [*([UNREPAIRED] if may_select_prior else []), selected_state, POLISH]
        if _select_state(inputs, scorer, {state: predictions[state] for state in states}) == POLISH:
            selected_state = POLISH

    scores = {state: scorer.score(values) for state, values in predictions.items()}
    formatted = format_scores(
        {state: task.metric.format_score(score) for state, score in scores.items()}
    )
    summary = f"The {task.metric.title} on {len(indices):,} held-out texts: {formatted}."
    verdict = build_verdict(scores, selected_state, task.metric.key, len(indices), summary)
    warnings = []
    if scorer.is_clearly_better(predictions[UNREPAIRED], predictions[selected_state]):
        warnings.append("That is worse than no repair.")
    if _is_poor(inputs, scores[selected_state]):
        warnings.append("The result is still poor: hardly better than a model that reads nothing.")
    summary = " ".join([verdict.summary, *warnings])
    return replace(verdict, summary=summary, is_poor=verdict.is_poor or bool(warnings))


def _select_state(inputs: RepairInputs, scorer: Scorer, predictions: Mapping[str, Targets]) -> str:
    """A poor input has little to lose, so its rows stay broken only to avoid gross harm."""
    if (best_state := scorer.select_best(predictions)) != UNREPAIRED:
        return best_state
    repaired = {state: values for state, values in predictions.items() if state != UNREPAIRED}
    if not repaired:
        return UNREPAIRED
    score, best_state = scorer.score(predictions[UNREPAIRED]), scorer.select_best(repaired)
    is_poor = _is_poor(inputs, score)
    margin = inputs.task.metric.get_tolerance(score, is_poor=is_poor)
    is_harmful = scorer.is_clearly_better(predictions[UNREPAIRED], repaired[best_state], margin)
    return UNREPAIRED if is_harmful else best_state


def _is_poor(inputs: RepairInputs, score: float) -> bool:
    metric = inputs.task.metric
    return metric.compute_gain(score, metric.get_chance_score(inputs.data.labeled)) < 0


def _can_use_targets(inputs: RepairInputs) -> bool:
    """With polish.epochs=0 a repair is label-free, so labels may score it but not select it."""
    return inputs.data.is_self_supervised or bool(inputs.config.polish.epochs)


def _build_scorer(inputs: RepairInputs, indices: Sequence[int]) -> Scorer:
    return Scorer(inputs.task, [inputs.data.labeled[index].target for index in indices])


def _merge_verdicts(inputs: RepairInputs, on_texts: Verdict | None, label_free: Verdict) -> Verdict:
    if on_texts and not label_free.rolled_back_to:
        return on_texts
    if on_texts:
        summary = f"{on_texts.summary} {label_free.summary}"
        return replace(label_free, summary=summary, is_poor=on_texts.is_poor or label_free.is_poor)
    if inputs.task.language_objective:
        return label_free
    needed = "texts" if inputs.task.objective else f"{MIN_LABELED_COUNT} labelled texts"
    caveat = f"That would show a collapse; a score on held-out data takes {needed}."
    return replace(label_free, summary=f"{label_free.summary} {caveat}")


def _accumulate_patches(inputs: RepairInputs, state: RepairState) -> Mapping[str, Patch]:
    patches = {step: result.patch for step, result in state.results.items() if result.patch}
    patches = {UNREPAIRED: zero_non_finite_rows(inputs.model)} | patches
    return dict(zip(patches, accumulate(patches.values(), Patch.merge), strict=True))
