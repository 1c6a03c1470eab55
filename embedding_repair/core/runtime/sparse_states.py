"""Hidden states at a few positions, for which most of the last block needs no other token."""

from torch import Tensor

from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime.calibration_batch import CalibrationBatch
from embedding_repair.core.runtime.frozen_linear import (
    FrozenLinear,
    find_single_position_layers,
    record_calls,
)
from embedding_repair.core.runtime.frozen_model import FrozenModel


class SparseHiddenStates:
    """The states after `depth` blocks. A pass on `example` shows which layers can be sparse."""

    def __init__(self, model: FrozenModel, depth: int, example: Example) -> None:
        self.model, self.depth = model, depth
        # A GPU gains more from passes of a fixed shape.
        self.sparse_layers = self._find_sparse_layers(example) if model.device.type == "cpu" else []

    def __call__(self, batch: Batch, mask: Tensor) -> Tensor:
        """Return one row for each position in `mask`."""
        if not (self.sparse_layers and mask.any()):
            return self.model.compute_hidden_states(batch, self.depth)[mask]
        positions = mask.flatten().nonzero()[:, 0]
        for layer in self.sparse_layers:
            layer.positions = positions
        try:
            states = self.model.compute_hidden_states(batch, self.depth)
            return states.flatten(0, 1).index_select(0, positions)
        finally:
            for layer in self.sparse_layers:
                layer.positions = None

    def _find_sparse_layers(self, example: Example) -> list[FrozenLinear]:
        sample, block = CalibrationBatch(self.model, [example]), self.model.blocks[self.depth - 1]
        layers = [module for module in block.modules() if isinstance(module, FrozenLinear)]
        # In the middle, where a layer that mixes neighbors shows it from either side.
        position = len(example.ids) // 2

        def compute_state() -> Tensor:
            return self.model.compute_hidden_states(sample.batch, self.depth)[:, position]

        calls, result = record_calls(layers, lambda: sample.compute_outputs(compute_state))
        candidates = [call for call in calls if call.inputs.shape[:2] == sample.batch.ids.shape]
        sparse_layers = find_single_position_layers(position, candidates, calls, result)
        return [layer for layer in layers if layer in sparse_layers]
