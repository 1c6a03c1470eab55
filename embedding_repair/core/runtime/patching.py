"""Writing a patch into a loaded model, reversibly."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.utils.errors import RepairError


@contextmanager
def patch_parameters(
    model: nn.Module,
    matrices: Mapping[str, nn.Parameter],
    tables: Sequence[Table],
    patch: Patch,
    trainable: Collection[str] = (),
) -> Iterator[None]:
    """Apply `patch` and unfreeze the parameters named in `trainable`. Both are undone on exit."""
    parameters = dict(model.named_parameters()) if patch.weights or trainable else {}
    if unknown := patch.weights.keys() - parameters.keys():
        raise RepairError(f"The patch changes {min(unknown)}, which the model does not have.")
    with ExitStack() as stack:
        for table in tables:
            if (rows := patch.tables.get(table.name)) and table.name in matrices:
                matrix = matrices[table.name].data
                original = matrix.view(len(matrix), -1)[rows.ids.to(matrix.device)]
                stack.callback(Rows(rows.ids, original).write_into, matrix)
                # Rounded as the export will round them, so that we predict what the user gets.
                Rows(rows.ids, rows.values.to(table.dtype)).write_into(matrix)
        for name in {*patch.weights, *trainable}:
            parameter = parameters[name]
            parameter.data = parameter.data.float()
            stack.callback(parameter.data.copy_, parameter.detach().clone())
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(name in trainable)
            if name in patch.weights:
                parameter.data.copy_(patch.weights[name])
        yield
