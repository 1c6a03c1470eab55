"""The result of validation, and the rollback that it asks for."""

from dataclasses import dataclass, field, replace

import torch

from embedding_repair.core.baselines import remove_rows, zero_non_finite_rows
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED

ROLLBACK_NOTE = "it was undone, since an earlier state scored clearly better in validation"


@dataclass(frozen=True)
class Verdict:
    """What validation measured, and which state of the repair is exported.

    Attributes:
        summary: The verdict in words.
        measure: The key of the metric, or None if nothing was measured.
        texts: The number of texts that were scored.
        scores: The metric before the repair and after each step. A step that was rolled back
            has the score of `rolled_back_to`.
        rolled_back_to: The step whose result is exported, `unrepaired`, or None for the last.
        reverted_ids: Tokens whose rows are left as they were, because their repair did harm.
        is_poor: Whether the exported model scores poorly or below its input, or keeps broken rows
            because their repair did harm. False if nothing was measured.
    """

    summary: str
    measure: str | None = None
    texts: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    rolled_back_to: str | None = None
    reverted_ids: list[int] = field(default_factory=list)
    is_poor: bool = False


def apply_verdict(model: ModelContext, state: RepairState, verdict: Verdict) -> RepairState:
    """Return `state` without the rows and weights that `verdict` rejects."""
    if not (verdict.rolled_back_to or verdict.reverted_ids):
        return state
    kept = state.truncate(verdict.rolled_back_to) if verdict.rolled_back_to else state
    token_ids = torch.tensor(verdict.reverted_ids, dtype=torch.long)
    # A non-finite or missing row cannot be exported as it was, and gets zeros.
    results = {UNREPAIRED: replace(state.results[UNREPAIRED], patch=zero_non_finite_rows(model))}
    for step, result in state.results.items():
        if step not in kept.results and result.patch:
            results[step] = StepResult(note=ROLLBACK_NOTE, losses=result.losses)
        elif step != UNREPAIRED:
            patch = remove_rows(result.patch, dict.fromkeys(result.patch.tables, token_ids))
            note = ROLLBACK_NOTE if result.patch and not patch else result.note
            results[step] = replace(result, patch=patch, note=note)
    return RepairState(results)


def build_verdict(
    scores: dict[str, float], selected_state: str, metric: str, text_count: int, summary: str
) -> Verdict:
    """Record the selection of `selected_state` among the states that have `scores`."""
    states = [*scores]
    rejected_states = states[states.index(selected_state) + 1 :]
    if not rejected_states:
        return Verdict(summary, metric, text_count, scores)
    summary += f" Rolled back as harmful: {', '.join(rejected_states)}."
    if selected_state == UNREPAIRED:
        summary += " The broken rows are NOT repaired; try more texts, or a donor."
    scores = scores | dict.fromkeys(rejected_states, scores[selected_state])
    is_poor = selected_state == UNREPAIRED
    return Verdict(summary, metric, text_count, scores, selected_state, is_poor=is_poor)


def format_scores(scores: dict[str, str]) -> str:
    return ", ".join(
        f"{score} {'before repair' if state == UNREPAIRED else f'after {state}'}"
        for state, score in scores.items()
    )
