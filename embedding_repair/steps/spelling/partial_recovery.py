"""Recovering the values of a broken row that still carry information."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint import faults
from embedding_repair.core.checkpoint.chunks import count_zeros, sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.config import DetectionConfig

# Fewer rows cannot show that they share one scale factor.
MIN_GROUP_SIZE = 8


def recover_values(matrix: Tensor, damage: TableDamage, config: DetectionConfig) -> Tensor:
    """Return the broken rows at their healthy scale, with NaN for each value that is lost."""
    result = torch.full((len(damage.ids), matrix.shape[1]), torch.nan)
    reasons = {
        index: row.reason
        for index, row in enumerate(damage.broken)
        if row.reason in faults.RECOVERABLE_REASONS
    }
    if not reasons:
        return result
    healthy = matrix[sample_evenly(damage.intact_ids)].double()
    rows = matrix[damage.ids[[*reasons]]].double().nan_to_num(torch.nan, torch.nan, torch.nan)
    zero_threshold = faults.compute_zero_threshold(count_zeros(matrix), rows.shape[1], config)
    rows[(count_zeros(rows) >= zero_threshold)[:, None] & (rows == 0)] = torch.nan

    # By the median magnitude, which a few huge values do not move.
    scales = _compute_median_magnitudes(rows) / _compute_median_magnitudes(healthy).nanmedian()
    is_exploded = torch.tensor([reason == faults.EXPLODED for reason in reasons.values()])
    is_short = torch.tensor(
        [reason in (faults.NEAR_ZERO, faults.SHRUNK) for reason in reasons.values()]
    )
    is_long = scales > torch.where(is_exploded, faults.NORM_GROUP_RATIO, config.max_norm)
    for is_scaled in (is_short | (scales < config.min_norm), is_long):
        if is_scaled.any():
            rows[is_scaled] = _rescale_rows(rows[is_scaled], healthy, config)
    rows[rows.abs() > config.max_norm * healthy.abs().max()] = torch.nan
    result[[*reasons]] = rows.float()
    return result


def _compute_median_magnitudes(rows: Tensor) -> Tensor:
    return rows.abs().masked_fill(rows == 0, torch.nan).nanmedian(1).values


def _rescale_rows(rows: Tensor, healthy: Tensor, config: DetectionConfig) -> Tensor:
    """Return NaN for rows that were not scaled, but replaced by noise or by copies of one row."""
    rms, healthy_rms = (matrix.square().nanmean(1).sqrt() for matrix in (rows, healthy))
    directions = F.normalize((rows / rms[:, None]).nan_to_num(0)).float()
    indices, value_rms = torch.arange(len(rows)), 1 / math.sqrt(rows.shape[1])
    is_lost = faults.find_duplicate_rows(directions, indices, value_rms, config.min_copies)
    is_lost |= rms.isnan()
    if is_lost.all() or faults.is_noise(directions[~is_lost], F.normalize(healthy).float()):
        return torch.full_like(rows, torch.nan)
    # One factor for all rows keeps the differences in norm that they had.
    if len(rows) >= MIN_GROUP_SIZE and rms[~is_lost].log().std() < 2 * healthy_rms.log().std():
        rms = rms[~is_lost].median().expand_as(rms)
    return (rows / rms[:, None] * healthy_rms.median()).masked_fill(is_lost[:, None], torch.nan)
