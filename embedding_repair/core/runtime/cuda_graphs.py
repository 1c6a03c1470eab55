"""Replaying small training passes as CUDA graphs, since Python cannot launch them fast enough."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.examples import Batch
from embedding_repair.core.runtime.embedding import TrainableTokenEmbedding

# A larger pass keeps a GPU busy by itself.
MAX_TOKEN_COUNT = 4096
# A shape that occurs no more often than this is not worth capturing.
EAGER_CALL_COUNT = 2
MIN_LENGTH = 32


class CudaGraphCache:
    """Each forward pass must be followed by its backward pass, as the graphs share their memory."""

    def __init__(self, embedding: TrainableTokenEmbedding, pad_id: int, max_length: int) -> None:
        self.embedding, self.pad_id, self.max_length = embedding, pad_id, max_length
        self.can_capture = True
        self.clear()
        # make_graphed_callables warms up on a stream of its own, and then warns about that.
        if hasattr(torch.autograd.graph, "set_warn_on_accumulate_grad_stream_mismatch"):
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    def clear(self) -> None:
        """The graphs refer back to the model, and would hold its memory until a collection."""
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, Callable[..., Any]] = {}
        self.call_counts: Counter[Hashable] = Counter()

    def run(self, name: Hashable, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Return `forward(batch)`, perhaps with extra padding along the tokens."""
        row_count, length = batch.ids.shape
        # Few shapes, so that each is captured once and replayed often.
        bucket = max(length, min(max(1 << (length - 1).bit_length(), MIN_LENGTH), self.max_length))
        can_replay = torch.is_grad_enabled() and row_count * bucket <= MAX_TOKEN_COUNT
        if self.embedding.substitution is None or not can_replay:
            return forward(batch)
        index_map, rows = self.embedding.substitution
        key = name, row_count, bucket, len(rows)
        self.call_counts[key] += 1
        if self.call_counts[key] <= EAGER_CALL_COUNT or not self.can_capture:
            return forward(batch)

        def forward_padded(ids: Tensor, mask: Tensor, index_map: Tensor, rows: Tensor) -> Tensor:
            with self.embedding.substitute_rows(index_map, rows):
                return forward(Batch(batch.indices, ids, mask))

        padding = (0, bucket - length)
        ids, mask = (
            F.pad(batch.ids, padding, value=self.pad_id),
            F.pad(batch.attention_mask, padding),
        )
        args = ids, mask, index_map, rows
        if key not in self.graphs:
            static = tuple(arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args)
            try:
                self.graphs[key] = torch.cuda.make_graphed_callables(
                    forward_padded, static, num_warmup_iters=1, pool=self.pool
                )
            except RuntimeError:
                # Some models synchronize with the host, which no graph can do.
                self.can_capture = False
                return forward(batch)
        result: Tensor = self.graphs[key](*args)
        return result.clone()
