"""A language model's output projection, which in a small model is most of the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from embedding_repair.core.checkpoint.chunks import sample_evenly
from embedding_repair.core.examples import IGNORE_INDEX
from embedding_repair.core.runtime.embedding import TrainableTokenEmbedding
from embedding_repair.core.runtime.matmul import FLOAT_DTYPES
from embedding_repair.core.utils.errors import UnsupportedModelError

# The matrix is read in chunks of this many values, so that it is never copied whole.
CHUNK_VALUE_COUNT = 2**21


def remap_labels(token_ids: Tensor, labels: Tensor) -> Tensor:
    """Return `labels` as indices into the sorted `token_ids`."""
    return torch.searchsorted(token_ids, labels).masked_fill(labels == IGNORE_INDEX, IGNORE_INDEX)


class LMHead(nn.Module):
    """Keeps the `hidden_states` of its last call.

    The rows and the hidden states each have a large mean, which would use up 16-bit precision. So
    both are centered, and the states' mean is added back in fp32. The rows' mean shifts every logit
    alike, and matters only to a model that soft-caps them.
    """

    def __init__(
        self, linear: nn.Linear, embedding: TrainableTokenEmbedding, is_capped: bool
    ) -> None:
        super().__init__()
        self.weight, self.embedding, self.is_capped = linear.weight, embedding, is_capped
        self.bias: Tensor | None = linear.bias
        self.hidden_states = self.mean_row = torch.empty(0)
        self._dtype = torch.float32
        self._subset: tuple[Tensor, Tensor | float, bool] | None = None

    @classmethod
    def install(cls, model: Any, embeddings: list[TrainableTokenEmbedding]) -> "LMHead":
        linear = model.get_output_embeddings()
        address = linear.weight.data_ptr() if type(linear) is nn.Linear else None
        embedding = next((item for item in embeddings if item.matrix.data_ptr() == address), None)
        if embedding is None:
            raise UnsupportedModelError("Its LM head is not a plain linear layer.")
        is_capped = bool(getattr(model.config.get_text_config(), "final_logit_softcapping", None))
        head = cls(linear, embedding, is_capped)
        if head.bias is None and hasattr(model, "final_logits_bias"):
            # BART adds its bias outside the layer, where it would not fit a subset of the logits.
            head.bias = model.final_logits_bias[0]
            model.final_logits_bias = model.final_logits_bias.new_zeros(1, 1)
        name = next(name for name, module in model.named_modules() if module is linear)
        model.set_submodule(name, head)
        return head

    def calibrate(self, precision: str) -> None:
        """Small probabilities would vanish in int8, so that precision means fp32 here."""
        mean_row = sample_evenly(self.weight.data).float().nanmean(0).nan_to_num(0, 0, 0)
        self.mean_row = torch.zeros_like(mean_row) if self.is_capped else mean_row
        self._dtype = FLOAT_DTYPES.get(precision, torch.float32)

    @contextmanager
    def restrict_vocabulary(
        self, token_ids: Tensor, offsets: Tensor | float = 0.0, *, is_trainable: bool = True
    ) -> Iterator[None]:
        """Return only the logits of `token_ids`, plus `offsets`."""
        self._subset = token_ids, offsets, is_trainable
        try:
            yield
        finally:
            self._subset = None

    def forward(self, hidden_states: Tensor) -> Tensor:
        self.hidden_states = hidden_states.detach().float()
        mean_state = self.hidden_states.flatten(0, -2).mean(0)
        centered = (hidden_states - mean_state).to(self._dtype)

        def compute_logits(rows: Tensor, ids: Tensor | slice, offsets: Tensor | float) -> Tensor:
            rows = rows - self.mean_row
            bias = rows @ mean_state + offsets + (0 if self.bias is None else self.bias[ids])
            return (centered @ rows.to(self._dtype).T).float().add_(bias)

        if self._subset:
            token_ids, offsets, is_trainable = self._subset
            rows = self.embedding.get_rows(token_ids) if is_trainable else self.weight[token_ids]
            return compute_logits(rows, token_ids, offsets)
        row_count, hidden_size = self.weight.shape
        logits = mean_state.new_empty(*hidden_states.shape[:-1], row_count)
        chunk_size = CHUNK_VALUE_COUNT // hidden_size
        for chunk in (
            slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)
        ):
            logits[..., chunk] = compute_logits(self.weight[chunk], chunk, 0.0)
        return logits
