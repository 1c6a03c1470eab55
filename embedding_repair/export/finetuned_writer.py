"""Writing a fine-tuned model, whose tensors differ from the source files', with transformers."""

from pathlib import Path

from embedding_repair.core.checkpoint.contents import SENTENCE_FILES, copy_files
from embedding_repair.core.checkpoint.directory import require_directory
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import load_tokenizer
from embedding_repair.core.runtime.loading import load_task_model
from embedding_repair.core.runtime.patching import patch_parameters
from embedding_repair.export.writer import PatchWriter, resolve_tables
from embedding_repair.tasks import detect_task, restore_task


class FineTunedWriter(PatchWriter):
    def write(self, source: ModelSource, patch: Patch, directory: Path) -> list[str]:
        source = require_directory(source)
        patch, tables = resolve_tables(source, patch)
        task = restore_task(patch.head | {"is_new": True}) if patch.head else detect_task(source)
        model, matrices = load_task_model(source, tables, task)
        # The cached tokenizer must not gain tokens, and would save its last truncation setting.
        tokenizer = load_tokenizer(source.directory, source.name)
        tokenizer.add_tokens(list(task.head.added_tokens.values()), special_tokens=True)
        directory.mkdir(parents=True)
        with patch_parameters(model, matrices, tables, patch):
            model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        names = [name for name in source.model_files if name.startswith(("LICEN", "NOTICE"))]
        if not patch.head:  # A new head replaces the sentence-transformers modules.
            names += [name for name in source.model_files if name in SENTENCE_FILES or "/" in name]
        copy_files(names, source.directory, directory)
        changed = {matrices.get(name) for name in patch.tables}
        parameters = model.named_parameters()
        return [name for name, weight in parameters if name in patch.weights or weight in changed]
