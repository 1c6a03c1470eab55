"""Operations over a few rows at a time, which avoid copying a large table."""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK_SIZE = 2048


def sample_evenly(ids: Tensor, max_count: int = CHUNK_SIZE) -> Tensor:
    return ids[:: len(ids) // max_count + 1]


def map_chunks(
    compute: Callable[[Tensor], Tensor], inputs: Tensor, size: int = CHUNK_SIZE
) -> Tensor:
    """Apply `compute` to chunks of `inputs`, and concatenate the results.

    The output is preallocated: small results between large temporaries would fragment the heap.
    """
    first = compute(inputs[:size])
    outputs = first.new_empty(len(inputs), *first.shape[1:])
    outputs[:size] = first
    for start in range(size, len(inputs), size):
        outputs[start : start + size] = compute(inputs[start : start + size])
    return outputs


def compute_chunked_mean(read: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    total = read(ids[:CHUNK_SIZE]).sum(0)
    for start in range(CHUNK_SIZE, len(ids), CHUNK_SIZE):
        total += read(ids[start : start + CHUNK_SIZE]).sum(0)
    return total / len(ids)


def compute_mean_row(matrix: Tensor, ids: Tensor) -> Tensor:
    return compute_chunked_mean(lambda chunk: matrix[chunk].float(), ids)


def compute_column_std(matrix: Tensor, ids: Tensor) -> Tensor:
    """Return each column's standard deviation, in a sample of the rows."""
    return matrix[sample_evenly(ids, 2 * CHUNK_SIZE)].float().std(0)


def compute_row_norms(matrix: Tensor) -> Tensor:
    """Return the L2 norms in float64, and therefore on the CPU: MPS has no float64."""
    norms = map_chunks(lambda rows: rows.float().norm(dim=1), matrix).cpu().double()
    # In float32, squaring underflows at 1e-21 and overflows at 1e30.
    for ids in (~((norms > 1e-12) & (norms < 1e18))).nonzero()[:, 0].split(CHUNK_SIZE):
        norms[ids] = matrix[ids].cpu().double().norm(dim=1)
    return norms


def count_zeros(matrix: Tensor) -> Tensor:
    return matrix.shape[1] - map_chunks(lambda rows: rows.bool().sum(1, dtype=torch.int32), matrix)
