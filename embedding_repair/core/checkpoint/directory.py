"""A model in a local directory or a Hub snapshot. Only methods that need torch import it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedding_repair.core.checkpoint import contents
from embedding_repair.core.checkpoint.hub import fetch_model
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary, load_tokenizer
from embedding_repair.core.config import DonorConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import digest_files, read_json

if TYPE_CHECKING:
    import torch

    from embedding_repair.core.checkpoint.tables import Table
    from embedding_repair.core.checkpoint.weights import StoredTensor

GENERATIVE_CLASS = (
    r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|MTModel|^EncoderDecoderModel)$"
)
MASKED_HEAD_KEY = r"predictions\.|lm_head\.|vocab_|^head\.|^decoder\."


@dataclass(frozen=True)
class DirectorySource(ModelSource):
    """`hub_files` lists a Hub repository, of which only the model's files are in `directory`."""

    name: str
    directory: Path
    hub_files: Sequence[str] = ()
    cached_fingerprint: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(read_json(self.directory / "config.json"))

    @cached_property
    def is_language_model(self) -> bool:
        if not self.head_class.endswith("ForMaskedLM"):
            return bool(re.search(GENERATIVE_CLASS, self.head_class))
        # Sentence encoders often keep the class of the model whose head they dropped.
        names = contents.list_tensor_names(self.weight_files)
        return names is None or any(re.search(MASKED_HEAD_KEY, name) for name in names)

    @cached_property
    def fingerprint(self) -> str:
        return self.cached_fingerprint or digest_files(self.weight_files)

    @cached_property
    def setup_fingerprint(self) -> str:
        """A digest of the config and the tokenizer files."""
        names = contents.match_names(_list_files(self.directory), contents.TOKENIZER_FILES)
        return digest_files(self.directory / name for name in ("config.json", *names))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(load_tokenizer(self.directory, self.name), self.config)

    @property
    def input_paths(self) -> list[Path]:
        return [self.directory]

    @cached_property
    def weight_files(self) -> list[Path]:
        names = _list_files(self.directory)
        if not (entry := contents.find_weights_entry(names)):
            expected = " or ".join(contents.WEIGHT_NAMES)
            advice = contents.get_format_advice([*names, *self.hub_files])
            raise RepairError(f"{self.name} has no weights: expected {expected}.{advice}")
        shards = contents.list_shards(path := self.directory / entry)
        for shard in shards:
            # Export writes each shard under its listed name, so it must not contain a directory.
            if shard not in names:
                raise RepairError(f"{path} lists {shard}, which is not in the same directory.")
        return [self.directory / shard for shard in shards]

    @cached_property
    def model_files(self) -> list[str]:
        """The relative names of the files that belong to the model."""
        return contents.select_model_files(self.directory, contents.list_tree(self.directory))

    def read_optional_json(self, relative_name: str) -> Any | None:
        path = self.directory / relative_name
        return read_json(path) if path.is_file() and relative_name in self.model_files else None

    def list_tensors(self) -> list[StoredTensor]:
        from embedding_repair.core.checkpoint.architecture import has_custom_code
        from embedding_repair.core.checkpoint.weights import list_stored_tensors

        return list_stored_tensors(self.weight_files, lambda: has_custom_code(self))

    def find_embeddings(self, *, with_missing_rows: bool = True) -> list[Table]:
        if not with_missing_rows:
            return list(self._stored_tables)
        return [table.extend_to(self.vocabulary) for table in self._stored_tables]

    def load_config(self) -> Any:
        from embedding_repair.core.checkpoint.architecture import load_pretrained_config

        return load_pretrained_config(self, self.directory)

    def load_model(
        self, auto_class_name: str, dtype: torch.dtype, config_overrides: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        from embedding_repair.core.checkpoint.pretrained import load_pretrained_model

        return load_pretrained_model(self, self.directory, auto_class_name, dtype, config_overrides)

    @cached_property
    def _stored_tables(self) -> list[Table]:
        from embedding_repair.core.checkpoint.table_search import find_stored_tables

        return find_stored_tables(self)


def open_source(
    name_or_path: str | Path, revision: str | None = None, base: Path = Path()
) -> DirectorySource:
    """Open a directory, relative to `base`, or fetch a Hub model at `revision`."""
    name, path, hub_files = str(name_or_path), base / Path(name_or_path).expanduser(), list[str]()
    if path.is_file():
        if path.suffix.lower() == ".gguf":
            raise RepairError(f"{name} is a GGUF file. {contents.GGUF_ADVICE}")
        advice = f" If it is a training checkpoint: {contents.TRAINING_ADVICE}"
        raise RepairError(
            f"{name} is a file. Pass the model's directory, which contains config.json."
            + (advice if contents.match_names([path.name], contents.TRAINING_FILES) else "")
        )
    if not path.is_dir():
        if isinstance(name_or_path, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise RepairError(f"The model directory {path} does not exist.")
        path, hub_files = fetch_model(name, revision)
    if not (path / "config.json").is_file():
        advice = contents.get_format_advice([*(file.name for file in path.glob("*")), *hub_files])
        raise RepairError(
            f"{name} is not a complete transformers model: it has no config.json.{advice}"
        )
    source = DirectorySource(name, path.resolve(), hub_files)
    tokenizer_files = contents.match_names(_list_files(path), contents.TOKENIZER_FILES)
    if not (source.weight_files and tokenizer_files):
        raise RepairError(f"{name} has no tokenizer files. Save the tokenizer into that directory.")
    return source


def open_donor(config: DonorConfig, base: Path = Path()) -> DirectorySource | None:
    try:
        return open_source(config.source, config.revision, base) if config.source else None
    except RepairError as error:
        raise RepairError(f"The donor: {error}") from error


def require_directory(source: ModelSource) -> DirectorySource:
    """Narrow `source` for code that copies its files."""
    if not isinstance(source, DirectorySource):
        raise RepairError(f"{source.name} is not a model directory, so it has no files to copy.")
    return source


def _list_files(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if path.is_file()]
