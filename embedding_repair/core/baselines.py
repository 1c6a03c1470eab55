"""Patches that need no learning: the baselines, and the least change that makes rows healthy."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_mean_row, compute_row_norms
from embedding_repair.core.checkpoint.faults import find_duplicate_rows
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.config import DetectionConfig
from embedding_repair.core.model_context import ModelContext

# Norms stay inside the limits of detection by this factor.
NORM_MARGIN = 1.25
# Separates duplicate rows, as a fraction of a typical value.
NOISE_SCALE = 0.1


def zero_non_finite_rows(model: ModelContext) -> Patch:
    """Return zeros for the missing rows, and for those that would make the outputs NaN."""
    tables = {}
    for table, damage in model.damaged_tables:
        is_finite = table.read()[damage.ids].float().square().sum(1).isfinite()
        if len(ids := damage.ids[~is_finite | (damage.ids >= table.stored_row_count)]):
            tables[table.name] = Rows(ids, torch.zeros(len(ids), table.hidden_size))
    return Patch(tables)


def fill_with_mean(model: ModelContext) -> Patch:
    tables = {}
    for table, damage in model.damaged_tables:
        mean = compute_mean_row(table.read(), damage.intact_ids)
        tables[table.name] = Rows(damage.ids, mean.repeat(len(damage.ids), 1))
    return Patch(tables)


def remove_rows(patch: Patch, token_ids: Mapping[str, Tensor]) -> Patch:
    """Return `patch` without the rows in `token_ids`, which is keyed by table name."""
    tables = {}
    for name, rows in patch.tables.items():
        is_kept = ~torch.isin(rows.ids, token_ids.get(name, rows.ids[:0]))
        if is_kept.any():
            tables[name] = Rows(rows.ids[is_kept], rows.values[is_kept])
    return replace(patch, tables=tables)


def clamp_row_norms(model: ModelContext, patch: Patch) -> Patch:
    """Return `patch` without rows that detection would call too short, too long or identical."""
    if not model.spelling.is_ridge:
        # The other methods are baselines, which consist of such rows.
        return patch
    tables = dict(patch.tables)
    for damage in model.damage.tables:
        if (rows := tables.get(damage.table)) and damage.typical_norm:
            values = _clamp_and_separate(rows.values, damage.typical_norm, model.detection)
            tables[damage.table] = Rows(rows.ids, values)
    return replace(patch, tables=tables)


def _clamp_and_separate(values: Tensor, typical_norm: float, config: DetectionConfig) -> Tensor:
    min_norm = NORM_MARGIN * max(1 / config.max_norm, config.min_norm) * typical_norm
    max_norm = config.max_norm / NORM_MARGIN * typical_norm

    def clamp_norms(rows: Tensor) -> Tensor:
        norms = compute_row_norms(rows).clamp_min(1e-30)
        return rows * (norms.clamp(min_norm, max_norm) / norms).float()[:, None]

    values, value_rms = clamp_norms(values), typical_norm / math.sqrt(values.shape[1])
    is_duplicate = find_duplicate_rows(values, torch.arange(len(values)), value_rms, 2)
    is_duplicate |= ~values.any(1)
    noise = torch.randn(values[is_duplicate].shape, generator=torch.Generator().manual_seed(0))
    values[is_duplicate] = clamp_norms(values[is_duplicate] + NOISE_SCALE * value_rms * noise)
    return values
