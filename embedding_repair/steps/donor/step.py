"""Taking broken rows from a healthy model, through a map that is fitted on the intact rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint import faults
from embedding_repair.core.checkpoint.chunks import CHUNK_SIZE, compute_mean_row, sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.donor import AlignedDonorMatrix, Donor, is_related
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.config import DonorConfig
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.ridge import RowRegression
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.estimators.spelling.ngram_ridge import estimate_rows_from_spelling, get_spread

VALIDATION_FRACTION, MAX_VALIDATION_ROWS, MAX_TRAINING_ROWS = 0.2, 1000, 40_000
# Leaves only the intercept.
INFINITE_ALPHA = 1e12
# A blend must explain this much more variance than spelling alone, by this many standard errors.
MIN_GAIN, MIN_Z_SCORE = 0.01, 3


class DonorEstimate(NamedTuple):
    """`rows` is None if the donor is of no use. `note` says why, or how well it predicts."""

    note: str
    rows: Rows | None = None
    is_final: bool = False


def run(model: ModelContext, data: Split, state: RepairState, config: DonorConfig) -> StepResult:
    if model.donor is None:
        return StepResult.skip("no donor is set")
    donor, tables, finalized_ids, notes = Donor(model.donor, model.vocabulary), {}, {}, []
    for table, damage in model.damaged_tables:
        note, rows, is_final = DonorEstimate("it shares too few intact tokens")
        if aligned := donor.align_matrix(table, damage):
            note, rows, is_final = _estimate_rows(model, table, damage, aligned, config)
        if rows:
            tables[table.name] = rows
            finalized_ids[table.name] = rows.ids.tolist() if is_final else []
        notes.append(f"in {table.name}, {note}" if len(model.tables) > 1 else note)
    note = "; ".join(notes)
    return StepResult(Patch(tables), note, origin=RowOrigin.DONOR, finalized_ids=finalized_ids)


def _estimate_rows(
    model: ModelContext,
    table: Table,
    damage: TableDamage,
    donor: AlignedDonorMatrix,
    config: DonorConfig,
) -> DonorEstimate:
    matrix, query_ids = table.read()[: damage.size], donor.select_available(damage.ids)
    if not len(query_ids):
        return DonorEstimate("it has no intact row for any broken token")
    ids = donor.select_available(damage.intact_ids)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    count = min(int(VALIDATION_FRACTION * len(ids)), MAX_VALIDATION_ROWS)
    validation_ids, training_ids = ids[:count].sort().values, ids[count:][:MAX_TRAINING_ROWS]
    mean = donor.get_rows(training_ids[:CHUNK_SIZE]).mean(0)
    samples = (donor.get_rows(sample_evenly(part)) for part in (query_ids, training_ids))
    if faults.is_noise(*(F.normalize(rows - mean) for rows in samples)):
        return DonorEstimate("its rows for the broken tokens look like noise")

    # A related donor's rows are copied, so that the regression only has their drift to explain.
    is_copy = is_related(donor.compute_cosines(matrix, training_ids))

    def read_base(ids: Tensor) -> Tensor:
        return donor.get_rows(ids) if is_copy else torch.zeros(())

    drift = RowRegression(
        donor.get_rows, lambda ids: matrix[ids].float() - read_base(ids), training_ids
    )
    expected, base = matrix[validation_ids].float(), read_base(validation_ids)
    predict_drift = max(
        map(drift.fit, [*config.alphas, INFINITE_ALPHA]),
        key=lambda predict: _compute_explained_variance(base + predict(validation_ids), expected),
    )
    ids = torch.cat([validation_ids, query_ids])
    rows = read_base(ids) + predict_drift(ids)
    explained = _compute_explained_variance(rows[:count], expected)
    if explained >= config.min_explained_variance:
        note = f"it predicts {explained:.1%} of the variance of intact rows"
        return DonorEstimate(note, Rows(query_ids, rows[count:]), is_final=True)

    # A distant donor is worth less than what survived of a row, in this table or another.
    excluded = {row.id for row in damage.broken if row.reason in faults.RECOVERABLE_REASONS}
    excluded |= model.find_added_words(damage).keys()
    if paired := model.find_paired_table(table, damage):
        excluded |= set(paired[1].intact_ids.tolist())
    is_kept = ~torch.isin(query_ids, query_ids.new_tensor([*excluded]))
    if not is_kept.any():
        return DonorEstimate(f"it predicts only {explained:.1%} of the variance of intact rows")
    rows = torch.cat([rows[:count], rows[count:][is_kept]])
    return _blend_with_spelling(model, table, damage, validation_ids, query_ids[is_kept], rows)


def _blend_with_spelling(
    model: ModelContext,
    table: Table,
    damage: TableDamage,
    validation_ids: Tensor,
    query_ids: Tensor,
    mapped: Tensor,
) -> DonorEstimate:
    """Fit the two estimates' weights on the validation rows, which spelling treats as broken."""
    matrix, count = table.read()[: damage.size], len(validation_ids)
    ids = torch.cat([validation_ids, query_ids])
    simulated = damage.simulate_broken(ids, model.vocabulary.tokens)
    spelled = estimate_rows_from_spelling(model, matrix, simulated)
    spelled = spelled[torch.searchsorted(simulated.ids, ids)]
    mean, expected = compute_mean_row(matrix, damage.intact_ids), matrix[validation_ids].float()
    estimates = torch.stack([spelled - mean, mapped - mean], 2)
    inputs = estimates[:count].flatten(0, 1).double()
    weights = torch.linalg.pinv(inputs.T @ inputs) @ inputs.T @ (expected - mean).flatten().double()
    blend = estimates @ weights.float()

    sides = blend[:count] + mean, spelled[:count]
    blend_score, spelling_score = (_compute_explained_variance(side, expected) for side in sides)
    gains = (sides[1] - expected).square().sum(1) - (sides[0] - expected).square().sum(1)
    is_significant = gains.mean() > MIN_Z_SCORE * gains.std() / count**0.5
    if not (blend_score > spelling_score + MIN_GAIN and weights[1] > 0 and is_significant):
        return DonorEstimate(
            f"it adds nothing to spelling, which predicts {spelling_score:.1%} of intact "
            "rows' variance"
        )
    return DonorEstimate(
        f"with spelling it predicts {blend_score:.1%} of the variance of intact rows, and spelling "
        f"alone {spelling_score:.1%}",
        Rows(query_ids, mean + get_spread(model.spelling, table) * blend[count:]),
    )


def _compute_explained_variance(actual: Tensor, expected: Tensor) -> float:
    variance = (expected - expected.mean(0)).square().sum().clamp_min(1e-30)
    return 1 - float((actual - expected).square().sum() / variance)
