"""Failing a stage whose parameters were edited while it ran.

DVC reads params.yaml for dvc.lock and its run cache after the stage exits. The outputs are right
exactly if those values equal the ones that the stage read, whatever the file held before that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embedding_repair.config import RepairConfig, validate_config
from embedding_repair.core.utils.errors import RepairError
from stages.support import workspace as ws


@contextmanager
def guard_params(stage_name: str) -> Iterator[RepairConfig]:
    """Yield the parameters, and raise on exit if one that dvc.yaml lists for the stage changed."""
    initial_values = ws.read_yaml(ws.PARAMS)
    yield validate_config(initial_values)
    final_values = ws.read_yaml(ws.PARAMS)
    if final_values == initial_values:
        return
    stage = ws.read_yaml(ws.PIPELINE)["stages"].get(stage_name, {})
    changed_keys = [
        key
        for key in stage.get("do", stage).get("params", ())
        if _get_value(initial_values, key) != _get_value(final_values, key)
    ]
    if changed_keys:
        raise RepairError(
            f"{', '.join(changed_keys)} in {ws.PARAMS} changed while the stage {stage_name} ran, "
            "so its outputs do not match the new values. Run `dvc repro` again."
        )


def _get_value(values: Any, dotted_key: str) -> Any:
    for name in dotted_key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values
