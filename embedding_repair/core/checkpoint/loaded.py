"""Resolving a model argument: a Hub name, a directory or a loaded model."""

import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from embedding_repair.core.checkpoint.contents import (
    SENTENCE_FILES,
    copy_files,
    find_weights_entry,
    match_names,
    select_model_files,
)
from embedding_repair.core.checkpoint.directory import DirectorySource, open_source
from embedding_repair.core.checkpoint.hub import fetch_model
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import annotate_disk_errors
from embedding_repair.core.utils.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Model: TypeAlias = "str | Path | PreTrainedModel"
Tokenizer: TypeAlias = "PreTrainedTokenizerBase | None"

# What `save_pretrained` does not write: for any class, and for the class that they describe.
SHARED_FILES = (
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY.md"),
    *("*processor_config.json", "chat_template.json", "*.py"),
)
CLASS_FILES = ("README.md", *SENTENCE_FILES, "*/config.json", "*/*.safetensors", "*/*.bin")


def resolve_source(model: Model, tokenizer: Tokenizer, revision: str | None) -> ModelSource:
    """Open `model`. A loaded model is saved to a temporary directory, and is never modified."""
    if isinstance(model, str | Path):
        if tokenizer is not None:
            raise RepairError(
                "tokenizer= is only for a loaded model. Omit it for a name or a path."
            )
        return open_source(model, revision)
    if tokenizer is None:
        raise RepairError("A loaded model needs its tokenizer: pass tokenizer=.")
    source = DirectorySource(
        type(model).__name__, Path(tempfile.mkdtemp(prefix="embedding-repair-"))
    )
    weakref.finalize(source, shutil.rmtree, source.directory, ignore_errors=True)
    with annotate_disk_errors(source.directory):
        model.save_pretrained(source.directory)
        tokenizer.save_pretrained(source.directory)
        if origin := _find_origin(model.name_or_path, tokenizer):
            _copy_auxiliary_files(origin, model, source.directory)
    return source


def _copy_auxiliary_files(
    origin: DirectorySource, model: "PreTrainedModel", directory: Path
) -> None:
    # Pooling reads hidden states, so it applies to the bare encoder but not to a new head.
    is_embedder = model.base_model is model and _has_pooling(origin)
    is_same_class = origin.head_class == type(model).__name__
    patterns = [*SHARED_FILES, *(CLASS_FILES if is_embedder or is_same_class else ())]
    names = match_names(origin.model_files, patterns)
    absent_names = [name for name in names if not (directory / name).exists()]
    copy_files(absent_names, origin.directory, directory)


def _has_pooling(origin: DirectorySource) -> bool:
    modules = origin.read_optional_json("modules.json") or []
    return any(str(module.get("type")).endswith(".Pooling") for module in modules)


def _find_origin(name: str | None, tokenizer: "PreTrainedTokenizerBase") -> DirectorySource | None:
    """Return the directory or Hub snapshot that a model was loaded from, if it has one."""
    if not name:
        return None
    if Path(name, "config.json").is_file():
        return DirectorySource(name, Path(name))
    # Only a cached snapshot shows that `name` is a Hub model and not a deleted directory.
    commit = _find_cached_commit(name, tokenizer)
    directory, listing = fetch_model(name, commit) if commit else (None, [])
    # Offline, the snapshot may hold only what transformers loaded.
    is_complete = directory and all(
        (directory / file).is_file()
        for file in match_names(select_model_files(directory, listing), CLASS_FILES)
    )
    if not (listing and is_complete):
        logger.warning(
            f"Cannot get all the files of {name}, so its model card and any sentence-transformers "
            "modules may be missing. Pass a model directory to keep them."
        )
    return DirectorySource(name, directory) if directory else None


def _find_cached_commit(name: str, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    from huggingface_hub import try_to_load_from_cache

    # A model does not record its commit, but most tokenizers keep a path into their snapshot.
    paths = [str(value) for key, value in tokenizer.init_kwargs.items() if key.endswith("_file")]
    commits = re.findall(r"snapshots[/\\]([0-9a-f]{40})", " ".join(paths))
    for revision in (*commits, "main"):
        with suppress(ValueError):  # `name` is not a valid Hub name.
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            snapshot = Path(config).parent if isinstance(config, str) else None
            if snapshot and find_weights_entry(path.name for path in snapshot.iterdir()):
                return snapshot.name
    return None
