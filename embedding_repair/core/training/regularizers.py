"""Early stopping, adversarial weight perturbation and gradient normalization."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class EarlyStopping:
    def __init__(self, compute_validation_loss: Callable[[], float], patience: int) -> None:
        self.compute_validation_loss, self.patience = compute_validation_loss, patience
        self.best_loss, self.bad_epoch_count = math.inf, 0
        self.best_values: list[Tensor] = []

    @torch.no_grad()
    def should_stop(self, tensors: Sequence[Tensor]) -> bool:
        if (loss := self.compute_validation_loss()) < self.best_loss:
            self.best_loss, self.bad_epoch_count = loss, 0
            self.best_values = [tensor.detach().clone() for tensor in tensors]
        else:
            self.bad_epoch_count += 1
        return self.bad_epoch_count >= self.patience

    def restore_best(self, tensors: Sequence[Tensor]) -> None:
        # There are no values if the loss was never finite, which the loop goes on to report.
        for tensor, value in zip(tensors, self.best_values, strict=False):
            tensor.data.copy_(value)


@contextmanager
def perturb_weights(
    tensors: Sequence[Tensor], norms: Sequence[Tensor], radius: float
) -> Iterator[None]:
    """Move each matrix along its gradient by `radius` times its norm, and clear the gradients."""
    originals = [tensor.detach().clone() for tensor in tensors]
    for tensor, norm in zip(tensors, norms, strict=True):
        if tensor.grad is not None and tensor.dim() > 1:
            tensor.data += tensor.grad * (radius * norm / tensor.grad.norm().clamp_min(1e-12))
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data.copy_(original)


def normalize_gradients(tensors: Sequence[Tensor], norm: float) -> None:
    """Gradients through a deep network are heavy-tailed, so one outlier would dominate."""
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    torch._foreach_mul_(gradients, norm / torch.nn.utils.get_total_norm(gradients).clamp_min(1e-12))
