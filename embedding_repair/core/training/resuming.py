"""The state from which a training run resumes, as plain tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

VALUES_KEY = "values"


@dataclass(frozen=True)
class TrainingSnapshot:
    """A paused run that has trained on the labeled examples at `indices`."""

    indices: list[int]
    losses: list[float]
    optimizer_state: dict[str, Tensor]


def save_optimizer_state(optimizer: Optimizer, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {
        f"{index}.{key}": value.detach().cpu()
        for index, tensor in enumerate(tensors)
        for key, value in {VALUES_KEY: tensor, **optimizer.state[tensor]}.items()
    }


def restore_optimizer_state(
    optimizer: Optimizer, tensors: Sequence[Tensor], state: dict[str, Tensor]
) -> None:
    for name, value in state.items():
        index, key = name.split(".")
        tensor = tensors[int(index)]
        if key == VALUES_KEY:
            tensor.data.copy_(value)
        else:
            # A copy, since several runs resume from one state.
            optimizer.state[tensor][key] = value.to(tensor.device, copy=True)
