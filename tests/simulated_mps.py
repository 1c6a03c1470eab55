"""A compute device without float64, like Apple's MPS, simulated on the CPU."""

from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)


class SimulatedMps(TorchFunctionMode):
    """Tracks the storages that were moved to DEVICE, or computed from tensors there."""

    def __init__(self):
        super().__init__()
        self.storages, self.operation_count = WeakSet(), 0

    def is_on_device(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == torch.Tensor.device.__get__ and self.is_on_device(args[0]):
            return DEVICE
        result, leaves = function(*args, **kwargs), tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if function in (torch.Tensor.to, torch.Tensor.cpu):
            is_on_device = self.get_destination(function, args, devices, inputs)
            if is_on_device != self.is_on_device(args[0]):
                result = result.clone()
        elif devices:
            is_on_device = devices[0] == DEVICE
        else:
            is_on_device = any(map(self.is_on_device, inputs))
        for output in tree_leaves(result) if is_on_device else ():
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                self.record_output(function, output, inputs)
        return result

    def get_destination(self, function, args, devices, inputs):
        """Return whether a transfer ends on the device."""
        if function is torch.Tensor.cpu or any(isinstance(argument, str) for argument in args):
            return False
        return devices[0] == DEVICE if devices else self.is_on_device(inputs[-1])

    def record_output(self, function, output, inputs):
        # An in-place operation leaves its target where it was.
        if not any(output is tensor for tensor in inputs):
            self.storages.add(output.untyped_storage())
        if self.is_on_device(output):
            self.operation_count += 1
            assert output.dtype != torch.float64, f"{function} made a float64 tensor on the device."
