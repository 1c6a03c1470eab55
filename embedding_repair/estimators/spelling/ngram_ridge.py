"""Ridge regression from character n-grams to rows, fitted on the intact rows."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import CHUNK_SIZE, sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Spelling
from embedding_repair.core.config import SpellingConfig
from embedding_repair.core.model_context import DamagedTable, ModelContext
from embedding_repair.core.ridge import (
    RowReader,
    RowRegression,
    build_spelling_features,
    predict_sparse_ridge,
)
from embedding_repair.core.runtime.hardware import choose_sparse_device
from embedding_repair.core.utils.memory import require_memory
from embedding_repair.estimators.candidate_rows import list_substrings, select_candidate_rows
from embedding_repair.estimators.spelling.lexical_neighbors import fit_neighbor_weights

# These bound the time and the memory that a large matrix takes.
MAX_PAIRED_ROWS, CHUNK_VALUE_COUNT = 50_000, 2**26
ESTIMATE_COPY_COUNT, GPU_SCRATCH_BYTES = 3, 2**31


def get_spread(config: SpellingConfig, table: Table) -> float:
    """Scaling up an output row would make its logit overconfident."""
    return 1.0 if table.is_output or table.is_bias else config.spread


def estimate_rows_from_spelling(
    model: ModelContext,
    matrix: Tensor,
    damage: TableDamage,
    spread: float = 1.0,
    read_offsets: RowReader | None = None,
) -> Tensor:
    """Return estimates for `damage.ids`.

    Regression shrinks towards the mean row, and `spread` scales the estimates away from it again.
    `read_offsets` returns a part of the intact rows that is subtracted first.
    """
    spellings, hidden_size = model.get_spellings(damage), matrix.shape[1]
    ids = select_candidate_rows(spellings, damage)
    row_count = len(ids) + ESTIMATE_COPY_COUNT * len(damage.ids)
    byte_count = torch.float32.itemsize * hidden_size * row_count
    require_memory("The spelling prior", byte_count, "spell_prior.method=mean takes less.")
    device = choose_sparse_device(model.device, 2 * byte_count + GPU_SCRATCH_BYTES)
    is_intact = torch.isin(ids, damage.intact_ids)
    broken, intact = torch.isin(ids, damage.ids).nonzero()[:, 0], is_intact.nonzero()[:, 0]
    spellings = [spellings[token_id] for token_id in ids.tolist()]
    centered = torch.zeros(len(ids), hidden_size, device=device)
    for chunk in intact.split(CHUNK_SIZE):
        rows = matrix[ids[chunk]].float() - (read_offsets(ids[chunk]) if read_offsets else 0)
        centered[chunk] = rows.to(device)
    mean = centered.sum(0) / len(intact)
    centered.addr_(is_intact.to(centered), mean, alpha=-1)
    if model.spelling.method == "substrings":
        return (_average_substrings(spellings, centered, broken, intact) + mean).cpu()
    return (
        spread * _regress(spellings, ids, centered, broken, intact, model.spelling) + mean
    ).cpu()


def estimate_rows_from_paired_table(
    model: ModelContext, matrix: Tensor, damage: TableDamage, paired: DamagedTable
) -> Tensor:
    """Return estimates for those of `damage.ids` that are intact in the `paired` table.

    Ridge regression maps that table to `matrix`, and spelling explains the residual.
    """
    paired_matrix, paired_ids = paired[0].read(), paired[1].intact_ids
    is_shared = torch.isin(damage.intact_ids, paired_ids)
    shared_ids, unshared_ids = damage.intact_ids[is_shared], damage.intact_ids[~is_shared]
    damage = damage.select_rows(damage.ids[torch.isin(damage.ids, paired_ids)])
    damage = replace(damage, unused=[*damage.unused, *unshared_ids.tolist()])
    map_rows = RowRegression(
        lambda ids: paired_matrix[ids].float(),
        lambda ids: matrix[ids].float(),
        sample_evenly(shared_ids, MAX_PAIRED_ROWS),
    ).fit(model.spelling.paired_alpha)
    return map_rows(damage.ids) + estimate_rows_from_spelling(model, matrix, damage, 1.0, map_rows)


def _regress(
    spellings: list[Spelling],
    ids: Tensor,
    centered: Tensor,
    broken: Tensor,
    intact: Tensor,
    config: SpellingConfig,
) -> Tensor:
    """Return a weighted sum of lexical neighbors, plus the n-gram regression of its residual."""
    features = build_spelling_features(spellings, config.max_ngram, config.id_bins, ids)
    weights = centered.new_zeros(len(ids), 1)
    neighbors = weights.long()
    if 0 < config.relatives < len(intact):
        neighbors, weights = fit_neighbor_weights(spellings, ids, centered, intact, config)
    training, queries, estimates = features[intact.numpy()], features[broken.numpy()], []
    for columns in centered.split(max(CHUNK_VALUE_COUNT // len(ids), 1), 1):
        sums = F.embedding_bag(
            neighbors, columns.contiguous(), mode="sum", per_sample_weights=weights
        )
        residuals = columns[intact].sub_(sums[intact])
        estimates.append(
            sums[broken] + predict_sparse_ridge(training, residuals, queries, config.alpha)
        )
    return torch.cat(estimates, 1)


def _average_substrings(
    spellings: list[Spelling], centered: Tensor, broken: Tensor, intact: Tensor
) -> Tensor:
    """Return the mean of the intact tokens that occur inside each broken one, or else zeros."""
    by_letters: dict[str, list[int]] = {}
    for index in intact.tolist():
        by_letters.setdefault(spellings[index].letters, []).append(index)
    estimates = centered.new_zeros(len(broken), centered.shape[1])
    for row, index in enumerate(broken.tolist()):
        substrings = list_substrings(spellings[index].letters)
        if matches := sorted(match for part in substrings for match in by_letters.get(part, ())):
            estimates[row] = centered[matches].mean(0)
    return estimates
