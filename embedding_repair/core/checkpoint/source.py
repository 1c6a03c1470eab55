"""The interface through which the library reads a model. Importing it does not import torch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.utils.memory import require_memory

if TYPE_CHECKING:
    import torch

    from embedding_repair.core.checkpoint.tables import Table
    from embedding_repair.core.checkpoint.weights import StoredTensor

LARGE_MODEL_PARAMETERS = 2**28


class ModelSource(ABC):
    """A model's config, tokenizer and weights, read lazily and never modified.

    `name` identifies it in messages. Every member raises `RepairError` if the data that it reads
    is missing or corrupt.
    """

    name: str

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The content of config.json."""

    @property
    def head_class(self) -> str:
        """The first class in the config's `architectures`, or "" if there is none."""
        return str((self.config.get("architectures") or [""])[0])

    @property
    @abstractmethod
    def is_language_model(self) -> bool:
        """Whether the model has an LM head, which outputs a logit for each token."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the weights that is independent of their location."""

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The tokenizer, loaded on first use and cached. Callers must not modify it."""

    @property
    def parameter_count(self) -> int:
        """The number of values in the stored tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.list_tensors())

    @property
    def is_large(self) -> bool:
        """Whether the model is large enough to trade speed for memory."""
        return self.parameter_count >= LARGE_MODEL_PARAMETERS

    @property
    @abstractmethod
    def input_paths(self) -> list[Path]:
        """The local paths that an output must not overlap."""

    @abstractmethod
    def read_optional_json(self, relative_name: str) -> Any | None:
        """Return the parsed file `relative_name`, or None if it is not part of the model."""

    @abstractmethod
    def list_tensors(self) -> list[StoredTensor]:
        """Return the name, shape and reader of every stored tensor, without reading its data."""

    @abstractmethod
    def find_embeddings(self, *, with_missing_rows: bool = True) -> list[Table]:
        """Return every token-indexed weight, the input embeddings first.

        With `with_missing_rows`, a table that lacks only the rows of added tokens includes them
        in its `row_count`. Raise `RepairError` if there is no table or a table is quantized.
        """

    @abstractmethod
    def load_config(self) -> Any:
        """Return a new transformers config. Raise `UnsupportedModelError` for custom code."""

    @abstractmethod
    def load_model(
        self, auto_class_name: str, dtype: torch.dtype, config_overrides: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        """Return a new transformers model, and its missing or mismatched keys.

        `auto_class_name` is a class such as "AutoModelForMaskedLM", `dtype` that of the weights,
        and `config_overrides` replaces config values. Raise `UnsupportedModelError` if the class
        does not support the architecture, and `RepairError` if memory or a backend is lacking.
        """

    def check_memory(self, dtype: torch.dtype) -> None:
        """Raise `RepairError` if the weights do not fit in main memory as `dtype`."""
        advice = (
            "Without texts, and with structure_prior.enabled and output_prior.enabled set to "
            "false, a repair does not run it."
        )
        require_memory(f"Running {self.name}", dtype.itemsize * self.parameter_count, advice)
