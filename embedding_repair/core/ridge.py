"""Multi-output ridge regression, from dense features and from sparse spelling features."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix, hstack
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import CHUNK_SIZE, compute_chunked_mean
from embedding_repair.core.checkpoint.vocabulary import Spelling
from embedding_repair.core.utils.log import track_progress

RowReader = Callable[[Tensor], Tensor]
# Few enough columns for the working set to stay in the CPU's cache.
CPU_COLUMN_COUNT, GPU_COLUMN_COUNT = 64, 512
TOLERANCE, MAX_ITERATIONS = 0.01, 500
# Beside TF-IDF features of unit norm.
ID_BIN_WEIGHT = 0.3


def solve_ridge(gram: Tensor, cross: Tensor, alpha: float | Tensor) -> Tensor:
    """Return the weights for `gram`, which is X'X, and `cross`, which is X'Y."""
    weights: Tensor = torch.linalg.solve(gram + alpha * torch.eye(len(gram)), cross)
    return weights


class RowRegression:
    """From tokens' rows in one matrix to their rows in another. Both are read by ids, in chunks."""

    def __init__(self, read_inputs: RowReader, read_targets: RowReader, token_ids: Tensor) -> None:
        self.read_inputs = read_inputs
        self.input_mean = compute_chunked_mean(read_inputs, token_ids)
        self.target_mean = compute_chunked_mean(read_targets, token_ids)
        self.gram = torch.zeros(len(self.input_mean), len(self.input_mean))
        self.cross = torch.zeros(len(self.input_mean), len(self.target_mean))
        for ids in track_progress(token_ids.split(CHUNK_SIZE), "Mapping rows"):
            inputs = read_inputs(ids) - self.input_mean
            self.gram.addmm_(inputs.T, inputs)
            self.cross.addmm_(inputs.T, read_targets(ids) - self.target_mean)
        self.mean_square_norm = (self.gram.trace() / len(token_ids)).clamp_min(1e-30)

    def fit(self, alpha: float) -> RowReader:
        """`alpha` is in units of an input row's squared norm."""
        weights = solve_ridge(self.gram, self.cross, alpha * self.mean_square_norm)
        return lambda ids: (self.read_inputs(ids) - self.input_mean) @ weights + self.target_mean


def build_spelling_features(
    spellings: list[Spelling], max_ngram: int, id_bins: Sequence[int], ids: Tensor | None = None
) -> csr_matrix:
    """`ids` are those of the tokens, if `spellings` is only a part of the vocabulary."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [f"^{item.letters}$" if item.starts_word else f"#{item.letters}" for item in spellings]
    ngrams = TfidfVectorizer(
        analyzer="char", ngram_range=(1, max_ngram), min_df=2, sublinear_tf=True
    ).fit_transform(texts)
    # Ids follow frequency, and tokens of similar frequency share a direction.
    rows, weights = np.arange(len(texts)), np.full(len(texts), ID_BIN_WEIGHT)
    token_ids = rows if ids is None else ids.numpy()
    bins = [csr_matrix((weights, (rows, token_ids // width))) for width in id_bins]
    return hstack([ngrams, *bins], format="csr")


def predict_sparse_ridge(
    features: csr_matrix, targets: Tensor, queries: csr_matrix, alpha: float
) -> Tensor:
    """Fit `features` to `targets`, with an intercept, and return the predictions for `queries`.

    Conjugate gradients on the dual problem need only sparse matmuls, never the Gram matrix.
    """
    multiply_transposed, multiply_features, multiply_queries = (
        _build_sparse_matmul(matrix, targets.device)
        for matrix in (features.T.tocsr(), features, queries)
    )

    def solve_dual(columns: Tensor) -> Tensor:
        residual = columns - columns.mean(0)
        dual, direction = torch.zeros_like(residual), residual.clone()
        error = residual.square().sum(0)
        max_error = TOLERANCE**2 * error.sum()
        for _ in range(MAX_ITERATIONS):
            if error.sum() <= max_error:
                break
            product = multiply_features(multiply_transposed(direction))
            product.sub_(product.mean(0)).add_(direction, alpha=alpha)
            step = error / (direction * product).sum(0).clamp_min(1e-30)
            dual.addcmul_(direction, step)
            residual.addcmul_(product, step, value=-1)
            previous_error, error = error, residual.square().sum(0)
            direction.mul_(error / previous_error.clamp_min(1e-30)).add_(residual)
        return dual

    predictions = []
    if 2 * queries.shape[0] < targets.shape[1]:
        # The system is symmetric, so it can be solved for each query instead of each column.
        uniform = targets.new_full((len(targets), 1), 1 / len(targets))
        mean_kernel = multiply_features(multiply_transposed(uniform))
        for start in range(0, queries.shape[0], CPU_COLUMN_COUNT):
            kernel = (features @ queries[start : start + CPU_COLUMN_COUNT].T).toarray()
            weights = solve_dual(targets.new_tensor(kernel) - mean_kernel) + 1 / len(targets)
            predictions.append(weights.T @ targets)
        return torch.cat(predictions)
    column_count = CPU_COLUMN_COUNT if targets.is_cpu else GPU_COLUMN_COUNT
    for columns in track_progress(targets.split(column_count, dim=1), "Ridge regression"):
        weights = multiply_transposed(solve_dual(columns))
        predictions.append(
            multiply_queries(weights) + (columns - multiply_features(weights)).mean(0)
        )
    return torch.cat(predictions, dim=1)


def _build_sparse_matmul(sparse: csr_matrix, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A weighted embedding bag is torch's fastest sparse-by-dense matmul on a CPU."""
    indices = torch.tensor(sparse.indices, device=device)
    offsets = torch.tensor(sparse.indptr[:-1], device=device)
    values = torch.tensor(sparse.data, dtype=torch.float32, device=device)
    return lambda dense: F.embedding_bag(
        indices, dense, offsets, mode="sum", per_sample_weights=values
    )
