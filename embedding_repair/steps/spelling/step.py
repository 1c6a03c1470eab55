"""The first estimate of every broken row: its surviving values, and else its token's spelling."""

import torch
from torch import Tensor

from embedding_repair.core.baselines import fill_with_mean, remove_rows, zero_non_finite_rows
from embedding_repair.core.checkpoint.chunks import compute_column_std, compute_mean_row
from embedding_repair.core.checkpoint.damage import MISSING, NEW, TableDamage
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.subwords import Subwords
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.config import SpellingConfig
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.estimators.spelling.ngram_ridge import (
    estimate_rows_from_paired_table,
    estimate_rows_from_spelling,
    get_spread,
)
from embedding_repair.steps.spelling.partial_recovery import recover_values

# A row is finalized if this fraction of its values survived.
FINAL_FRACTION = 0.9
NO_ROWS_NOTE = "every row already has an estimate"


def run(model: ModelContext, data: Split, state: RepairState, config: SpellingConfig) -> StepResult:
    repaired_ids = {name: rows.ids for name, rows in state.patch.tables.items()}
    if not config.enabled:
        zeros = remove_rows(zero_non_finite_rows(model), repaired_ids)
        note = "disabled, so it only zeroes non-finite rows" if zeros else "disabled"
        return StepResult(zeros, note, origin=RowOrigin.BROKEN)
    if any(len(damage.intact_ids) < 2 for _, damage in model.damaged_tables):
        raise RepairError("Every row is broken, which leaves nothing to learn a repair from.")
    if config.method == "mean":
        means = remove_rows(fill_with_mean(model), repaired_ids)
        return StepResult(means) if means else StepResult.skip(NO_ROWS_NOTE)

    tables, recovered_ids, finalized_ids = {}, {}, {}
    for table, damage in model.damaged_tables:
        if not (
            damage := damage.select_rows(state.get_mutable_ids(damage, RowOrigin.BROKEN))
        ).broken:
            continue
        values = torch.full((len(damage.ids), table.hidden_size), torch.nan)
        if not table.is_bias:
            values = recover_values(table.read()[: damage.size], damage, model.detection)
        is_lost = values.isnan()
        if (is_incomplete := is_lost.any(1)).any():
            estimates = _estimate_rows(model, table, damage.select_rows(damage.ids[is_incomplete]))
            values[is_incomplete] = torch.where(
                is_lost[is_incomplete], estimates, values[is_incomplete]
            )
        rows = Rows(damage.ids, values)
        words = model.find_added_words(damage.select_rows(damage.ids[is_lost.all(1)]))
        if words and config.method == "ridge":
            repaired = state.patch.merge(Patch({table.name: rows})).tables[table.name]
            rows = rows.merge(_average_subwords(table, repaired, words))
        is_final = is_lost.sum(1) <= (1 - FINAL_FRACTION) * table.hidden_size
        tables[table.name], finalized_ids[table.name] = rows, damage.ids[is_final].tolist()
        recovered_ids[table.name] = damage.ids[~is_lost.all(1)].tolist()
    if not tables:
        return StepResult.skip(NO_ROWS_NOTE)
    final_count = sum(map(len, finalized_ids.values()))
    note = f"{final_count:,} of them from their own surviving values" if final_count else ""
    return StepResult(Patch(tables), note, recovered_ids=recovered_ids, finalized_ids=finalized_ids)


def _estimate_rows(model: ModelContext, table: Table, damage: TableDamage) -> Tensor:
    config, matrix = model.spelling, table.read()[: damage.size]
    spread = get_spread(config, table)
    if config.method != "ridge" or not damage.matches_tokenizer:
        return estimate_rows_from_spelling(model, matrix, damage, spread)
    words, added_ids = model.find_added_words(damage), model.vocabulary.added_ids
    is_new = torch.tensor(
        [row.id in added_ids and row.reason in (NEW, MISSING) for row in damage.broken]
    )
    is_spelled = torch.tensor([bool(row.token) and row.id not in words for row in damage.broken])
    is_spelled &= ~is_new
    estimates, is_pending = torch.empty(len(damage.ids), table.hidden_size), is_spelled.clone()
    spelled = damage.select_rows(damage.ids[is_spelled])
    if paired := model.find_paired_table(table, spelled):
        is_paired = is_spelled & torch.isin(damage.ids, paired[1].intact_ids)
        estimates[is_paired] = estimate_rows_from_paired_table(model, matrix, spelled, paired)
        is_pending &= ~is_paired
    if is_pending.any():
        pending = damage.select_rows(damage.ids[is_pending])
        estimates[is_pending] = estimate_rows_from_spelling(model, matrix, pending, spread)
    if not is_spelled.all():
        # The mean row's logit never wins, which suits a row without a token or a meaning yet.
        estimates[~is_spelled] = compute_mean_row(matrix, damage.intact_ids)
    is_reserved = torch.isin(damage.ids, damage.ids.new_tensor(model.vocabulary.reserved_ids))
    if (needs_noise := is_reserved | is_new).any() and not table.is_bias:
        generator = torch.Generator().manual_seed(config.seed + table.is_input)
        noise = torch.randn(estimates[needs_noise].shape, generator=generator)
        std = compute_column_std(matrix, damage.intact_ids)
        estimates[needs_noise] += config.reserved_noise * std * noise
    return estimates


def _average_subwords(table: Table, repaired: Rows, words: dict[int, Subwords]) -> Rows:
    """An added word is read like the mean of its subwords, and predicted like the first."""
    ids = torch.tensor([token_id for word in words.values() for token_id in word.ids]).unique()
    rows = Rows(ids, table.read()[ids].float()).merge(repaired)
    groups = (torch.tensor(word.ids if table.is_input else word.ids[:1]) for word in words.values())
    values = [rows.values[torch.searchsorted(rows.ids, group)].mean(0) for group in groups]
    return Rows(torch.tensor([*words]), torch.stack(values))
