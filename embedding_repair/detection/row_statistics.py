"""Finding untrained rows of normal magnitude."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_mean_row, map_chunks, sample_evenly
from embedding_repair.core.checkpoint.faults import compute_alignment

UNDER_TRAINED, DOMINANT_LOGIT = "under-trained", "takes over"
# As fractions of `RowStatistics.radius`.
MEAN_TOLERANCE, CLUSTER_RADIUS = 0.01, 0.25
# Above this relative norm of the mean row, the logits have an offset that a zero row's lacks.
OFFSET_NORM = 0.4
MIN_CLUSTER_SIZE, MAX_CENTERS, MAX_NEIGHBORS, SKETCH_SIZE = 8, 4096, 2**16, 64
# Unseen tokens are rare, and have neighbors at this multiple of their distance to their center.
MAX_UNSEEN_FRACTION, MIN_NEIGHBORS, NEIGHBOR_DISTANCE_RATIO = 0.02, 2, 10


class RowStatistics:
    """The distribution of a table's healthy rows.

    `radius` is their median distance from the mean row, and `init_std` the std of a resize's rows.
    """

    def __init__(self, matrix: Tensor, healthy_ids: Tensor, init_std: float | None) -> None:
        self.matrix, self.healthy_ids, self.init_std = matrix, healthy_ids, init_std
        self.sample = matrix[sample_evenly(healthy_ids)].float()
        self.mean = compute_mean_row(matrix, healthy_ids)
        self.radius = float((self.sample - self.mean).norm(dim=1).median())

    @property
    def has_offset(self) -> bool:
        return float(self.mean.norm()) > OFFSET_NORM * self.radius

    def is_mean_row(self, ids: Tensor) -> Tensor:
        """Test for the default initialization of `resize_token_embeddings`."""
        distances: Tensor = (self.matrix[ids].float() - self.mean).norm(dim=1)
        return distances < MEAN_TOLERANCE * self.radius

    def is_random_init(self, ids: Tensor) -> Tensor:
        """Test for its initialization with `mean_resizing=False`, if trained rows are distinct."""
        rows, hidden_size = self.matrix[ids].float(), self.matrix.shape[1]
        sample = F.normalize(self.sample)
        expected = compute_alignment(sample[1::2], sample[::2])
        if not self.init_std or expected.median() < math.log(2 / hidden_size):
            return torch.zeros(len(ids), dtype=torch.bool)
        error = rows.square().mean(1).sqrt() / self.init_std - 1
        is_unaligned = compute_alignment(F.normalize(rows), sample[::2]) < expected.quantile(0.05)
        return is_unaligned & (error.abs() < 3 / math.sqrt(hidden_size))

    def select_unseen_targets(self, duplicate_ids: Tensor) -> list[int]:
        """Return the duplicate output rows that converged in training, as they were never targets.

        Unlike damaged rows, they are surrounded by the rows of very rare tokens.
        """
        if not 0 < len(duplicate_ids) < MAX_UNSEEN_FRACTION * len(self.matrix):
            return []
        center, radius = (
            self.matrix[duplicate_ids].float().median(0).values,
            CLUSTER_RADIUS * self.radius,
        )
        distances = map_chunks(lambda rows: (rows - center).norm(dim=1), self.matrix)
        is_neighbor = (distances > NEIGHBOR_DISTANCE_RATIO * distances[duplicate_ids].median()) & (
            distances < radius
        )
        is_unseen = (distances[duplicate_ids] < radius) & ~self.is_mean_row(duplicate_ids)
        return duplicate_ids[is_unseen].tolist() if is_neighbor.sum() >= MIN_NEIGHBORS else []

    def find_untrained_cluster(self) -> Tensor:
        """Output rows that were never a target received the same gradients, and form a cluster."""
        hidden_size, radius = self.matrix.shape[1], CLUSTER_RADIUS * self.radius
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(hidden_size, SKETCH_SIZE, generator=generator) / math.sqrt(
            SKETCH_SIZE
        )
        sketch = map_chunks(lambda rows: rows.float() @ directions, self.matrix)
        sketch = sketch[self.healthy_ids] - self.mean @ directions
        centers, neighbors = (
            sample_evenly(sketch, MAX_CENTERS),
            sample_evenly(sketch, MAX_NEIGHBORS),
        )
        counts = map_chunks(
            lambda chunk: (torch.cdist(chunk, neighbors) < radius).sum(1, dtype=torch.int32),
            centers,
            64,
        )
        cluster_ids = self.healthy_ids[(sketch - centers[counts.argmax()]).norm(dim=1) < radius]
        return (
            cluster_ids
            if MIN_CLUSTER_SIZE <= len(cluster_ids) < len(sketch) / 2
            else cluster_ids[:0]
        )


def select_trailing_run(ids: Tensor, mask: Tensor) -> list[int]:
    """Return the longest suffix of `ids` in which `mask` is true."""
    return ids[mask.flip(0).cumprod(0).flip(0).bool()].tolist()
