"""The report's tables of repaired tokens and their nearest intact neighbors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_mean_row, map_chunks, sample_evenly
from embedding_repair.core.checkpoint.patch import Rows
from embedding_repair.core.state import RepairState
from embedding_repair.core.training.statistics import count_document_frequencies
from embedding_repair.pipeline.inputs import RepairInputs

TOKEN_COUNT, NEIGHBOR_COUNT = 12, 5


@dataclass(frozen=True)
class TokenRow:
    """`distance` is from the token's first estimate to its final row."""

    token: str
    text_count: int
    distance: float
    neighbors: list[str]


def build_token_tables(
    inputs: RepairInputs, state: RepairState, matrix: Tensor
) -> dict[str, list[TokenRow]]:
    """Return the tables by title. `matrix` holds the damaged input embeddings."""
    damage, vocabulary, data = inputs.model.damage.input_table, inputs.model.vocabulary, inputs.data
    rows = state.patch.tables.get(damage.table)
    if not (damage.broken and damage.matches_tokenizer and rows):
        return {}
    is_listed = torch.isin(rows.ids, damage.ids) & (rows.ids < len(vocabulary.tokens))
    token_ids, values = rows.ids[is_listed], rows.values[is_listed]
    initial = Rows(token_ids, matrix[token_ids].float())
    initial = initial.merge(state.truncate("spell_prior").patch.tables.get(damage.table, initial))
    distances = (values - initial.values[torch.searchsorted(initial.ids, token_ids)]).norm(dim=1)
    counts = count_document_frequencies(data.labeled + data.unlabeled, len(matrix))[token_ids]
    intact_ids, mean = damage.intact_ids, compute_mean_row(matrix, sample_evenly(damage.intact_ids))

    def list_top_rows(scores: Tensor) -> list[TokenRow]:
        top = scores.argsort(descending=True, stable=True)[:TOKEN_COUNT]
        if not len(top := top[scores[top] > 0]):
            return []
        queries = values[top] - mean
        similarities = map_chunks(
            lambda ids: F.normalize(matrix[ids] - mean) @ queries.T, intact_ids
        )
        nearest = intact_ids[similarities.T.topk(min(NEIGHBOR_COUNT, len(intact_ids))).indices]
        return [
            TokenRow(
                vocabulary.format_token(int(token_ids[index])),
                int(counts[index]),
                float(distances[index]),
                [*map(vocabulary.format_token, neighbor_ids)],
            )
            for index, neighbor_ids in zip(top.tolist(), nearest.tolist(), strict=True)
        ]

    rankings = {"Most frequent broken tokens": counts, "Tokens that moved most": distances}
    return {title: table for title, scores in rankings.items() if (table := list_top_rows(scores))}
