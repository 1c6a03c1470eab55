"""Repair a transformer whose token-embedding rows are damaged."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedding_repair.core.utils.errors import RepairError

if TYPE_CHECKING:
    from embedding_repair.api import (
        apply_patch,
        compare,
        detect,
        predict,
        predict_file,
        repair,
        simulate_damage,
    )
    from embedding_repair.result import Repair

__version__ = "0.3.0"
__all__ = [
    "Repair",
    "RepairError",
    "apply_patch",
    "compare",
    "detect",
    "predict",
    "predict_file",
    "repair",
    "simulate_damage",
]


def __getattr__(name: str) -> Any:
    """The API loads torch, which `--help` and the light stages should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("embedding_repair.api"), name)
