"""The tests that classify a row as broken, relative to the norm of a healthy row."""

import math

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import CHUNK_SIZE, count_zeros, map_chunks
from embedding_repair.core.config import DetectionConfig

NOT_FINITE, ZERO, NEAR_ZERO, SHRUNK = "not finite", "zero", "near zero", "shrunk"
EXPLODED, PARTLY_ZEROED, IDENTICAL = "exploded", "partly zeroed", "identical"
# A row with one of these faults may have kept its direction, or some of its values.
RECOVERABLE_REASONS = NEAR_ZERO, SHRUNK, EXPLODED, NOT_FINITE, PARTLY_ZEROED
# The norms of rows that were trained or scaled together lie within this factor of their median.
NORM_GROUP_RATIO = 3.0
# Rare tokens have small norms in a healthy model, but never this fraction of the vocabulary.
MIN_SHRUNK_FRACTION = 0.05
# Duplicates agree along this many random directions, to this fraction of a typical value.
SKETCH_SIZE, DUPLICATE_TOLERANCE = 12, 0.01
# Noise is less aligned with a sample of healthy rows by this many standard errors.
NOISE_STANDARD_ERRORS, MIN_SAMPLE_SIZE = 4, 16


def find_norm_groups(norms: Tensor) -> list[tuple[float, int]]:
    """Return the median and the size of each group of similar norms, the largest group first."""
    remaining, groups = norms[norms.isfinite() & (norms > 0)].sort().values, []
    while len(remaining):
        ends = torch.searchsorted(remaining, remaining * NORM_GROUP_RATIO, right=True)
        start = int((ends - torch.arange(len(remaining))).argmax())
        median = float(remaining[start : ends[start]].median())
        in_group = (remaining >= median / NORM_GROUP_RATIO) & (
            remaining <= median * NORM_GROUP_RATIO
        )
        groups.append((float(remaining[in_group].median()), int(in_group.sum())))
        remaining = remaining[~in_group]
    return groups


def find_faults(
    matrix: Tensor, norms: Tensor, typical_norm: float, config: DetectionConfig
) -> dict[int, str]:
    """Return the reason for each broken row."""
    hidden_size = matrix.shape[1]
    faults = {NOT_FINITE: ~norms.isfinite(), ZERO: norms == 0}
    if typical_norm:
        ratios = norms / typical_norm
        faults[NEAR_ZERO], faults[EXPLODED] = ratios < config.min_norm, ratios > config.max_norm
        faults[SHRUNK] = torch.zeros_like(faults[ZERO])
        # Rows that were scaled together are broken together, also those just inside a limit.
        for median, count in find_norm_groups(ratios):
            in_group = (ratios > median / NORM_GROUP_RATIO) & (ratios < median * NORM_GROUP_RATIO)
            if median > config.max_norm and count > 1:
                faults[EXPLODED] |= in_group & (ratios > max(math.sqrt(median), NORM_GROUP_RATIO))
            elif median < 1 / config.max_norm and count >= MIN_SHRUNK_FRACTION * len(matrix):
                faults[SHRUNK] |= in_group & (ratios < math.sqrt(median))
        zero_counts = count_zeros(matrix)
        faults[PARTLY_ZEROED] = zero_counts >= compute_zero_threshold(
            zero_counts, hidden_size, config
        )
        healthy_ids = (~torch.stack(list(faults.values())).any(0)).nonzero()[:, 0]
        faults[IDENTICAL] = find_duplicate_rows(
            matrix, healthy_ids, typical_norm / math.sqrt(hidden_size), config.min_copies
        )
    # The first reason that applies wins.
    return {
        i: reason
        for reason, rows in reversed(faults.items())
        for i in rows.nonzero()[:, 0].tolist()
    }


def compute_alignment(directions: Tensor, healthy: Tensor) -> Tensor:
    """Return the log mean squared cosine. Trained rows are anisotropic, and noise is not."""
    return (directions @ healthy.T).square().mean(1).clamp_min(1e-30).log()


def is_noise(directions: Tensor, healthy: Tensor) -> bool:
    """Return whether the unit rows `directions`, as a group, lack the anisotropy of `healthy`."""
    if len(healthy) < MIN_SAMPLE_SIZE:
        return False
    actual, expected = (
        compute_alignment(rows, healthy[::2]) for rows in (directions[:CHUNK_SIZE], healthy[1::2])
    )
    gap, noise_gap = expected.mean() - actual.mean(), expected.mean() + math.log(healthy.shape[1])
    standard_error = expected.std() * math.sqrt(1 / len(actual) + 1 / len(expected))
    return bool(gap > max(noise_gap / 2, NOISE_STANDARD_ERRORS * standard_error))


def compute_zero_threshold(zero_counts: Tensor, hidden_size: int, config: DetectionConfig) -> float:
    """Return the zero count that marks a row, allowing for a pruned or dequantized table."""
    partial_counts = zero_counts[zero_counts < hidden_size].double()
    baseline = (
        float(partial_counts.quantile(0.1))
        if len(partial_counts) and partial_counts.quantile(0.01)
        else 0
    )
    return 2 * baseline + max(config.zero_share * hidden_size, 3)


def find_duplicate_rows(matrix: Tensor, ids: Tensor, value_scale: float, min_copies: int) -> Tensor:
    """Return a mask of the rows that are repeated, exactly or with the noise that a resize adds."""
    is_duplicate = torch.zeros(len(matrix), dtype=torch.bool)
    directions = torch.randn(
        matrix.shape[1], SKETCH_SIZE, generator=torch.Generator().manual_seed(0)
    )
    directions /= directions.norm(dim=0) * value_scale * DUPLICATE_TOLERANCE
    sketch = map_chunks(lambda rows: rows.float() @ directions, matrix)[ids]
    # Two offset grids, since a small group may straddle a cell boundary in one.
    is_grouped = torch.zeros(len(ids), dtype=torch.bool)
    for offset in (0.0, 0.5):
        cells: dict[bytes, list[int]] = {}
        for index, cell in enumerate((sketch + offset).floor().int().numpy()):
            cells.setdefault(cell.tobytes(), []).append(index)
        for indices in cells.values():
            if len(indices) >= min_copies and not is_grouped[indices].all():
                is_near = (sketch - sketch[indices].mean(0)).norm(dim=1) < math.sqrt(SKETCH_SIZE)
                group, is_grouped = ids[is_near].tolist(), is_grouped | is_near
                # Added tokens form one block. An earlier token with the same row is the original.
                is_block = len(group) > 1 and group[-1] - group[1] == len(group) - 2
                has_original = is_block and group[1] - group[0] > 1
                is_duplicate[group[1:] if has_original else group] = True
    return is_duplicate
