"""Estimating the norm of a table's healthy rows from the model's other weights."""

import math
from statistics import median

import torch

from embedding_repair.core.checkpoint.faults import NORM_GROUP_RATIO, find_norm_groups
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.utils.errors import RepairError

# A trained table's RMS value is 0.7 to 4 times that of the layers' matrices.
TABLE_TO_LAYER_RATIO = 1.6
# A minority is the healthy group only if it is this large and the majority is this far off.
MIN_HEALTHY_FRACTION, MIN_HEALTHY_ROWS, IMPLAUSIBLE_RATIO, OUTLIER_RATIO = 0.01, 3, 4.0, 10.0
SAMPLED_ROWS = 64


def compute_expected_norm(source: ModelSource, table: Table, layer_scale: float) -> float:
    config, norm = source.config, TABLE_TO_LAYER_RATIO * layer_scale * math.sqrt(table.hidden_size)
    # Configs with this key alone start an input table at 1, and the layers at 1 / sqrt(width).
    is_unit = "initializer_factor" in config and not config.get("initializer_range")
    return norm * math.sqrt(table.hidden_size) if is_unit and table.is_input else norm


def find_healthy_norm(norms: torch.Tensor, expected: float) -> float | None:
    """Return the median norm of the group of rows that fits `expected`, or None if ambiguous."""
    groups = find_norm_groups(norms)
    if not groups:
        return 0.0
    largest = groups[0][0]
    if not expected:
        return largest if len(groups) == 1 or groups[0][1] > 0.99 * len(norms) else None

    def compute_ratio(norm: float) -> float:
        return max(norm / expected, expected / norm)

    closest, count = min(groups, key=lambda group: compute_ratio(group[0]))
    # A few outliers do not override a majority that is merely unusual.
    is_outlier = count < MIN_HEALTHY_FRACTION * len(norms) or count < MIN_HEALTHY_ROWS
    if closest == largest or compute_ratio(largest) <= (
        OUTLIER_RATIO if is_outlier else NORM_GROUP_RATIO
    ):
        return largest
    is_clear = (
        compute_ratio(closest) <= NORM_GROUP_RATIO and compute_ratio(largest) > IMPLAUSIBLE_RATIO
    )
    return closest if is_clear and not is_outlier else None


def scan_layers(source: ModelSource, tables: list[Table]) -> float:
    """Return the median RMS of the other matrices, and raise if any of them is not finite.

    One tensor is read at a time, so that memory stays small for any model.
    """
    table_tensors, scales = {copy for table in tables for copy in table.copies}, []
    for stored in source.list_tensors():
        tensor = stored.read()
        is_float = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
        if stored in table_tensors or not is_float:
            continue
        lowest, highest = tensor.aminmax()
        # Attention masks and banned logits hold minus infinity by design.
        may_be_mask = stored.name.rpartition(".")[2] not in ("weight", "bias", "gamma", "beta")
        if not (highest < math.inf and (may_be_mask or lowest > -math.inf)):
            raise RepairError(
                f"{stored.name} in {source.name} contains NaN or infinite values. That is damage "
                "outside the token embeddings, which this tool cannot repair."
            )
        if tensor.dim() == 2 and not may_be_mask:
            scales.append(float(tensor[:SAMPLED_ROWS].double().square().mean().sqrt()))
    return median(scales or [0])
