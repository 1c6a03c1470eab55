"""Selecting the files of a directory or Hub repository that belong to the model."""

import json
import re
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from embedding_repair.core.utils.files import read_json

# In the order in which transformers prefers them.
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("tokenizer.model", "tokenizer.model.v?", "spiece.model", "spm.model", "spm_char.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json", "bpe.codes"),
    *("dict.txt", "emoji.json", "normalizer.json", "byte_maps.json", "prophetnet.tokenizer"),
    *("word_shape.json", "word_pronunciation.json"),
)
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
OTHER_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", "*processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *SENTENCE_FILES,
    *("README.md", "LICEN[CS]E", "LICEN[CS]E.*", "NOTICE", "NOTICE.*", "USE_POLICY.md"),
)
# The attributes under which torch.compile, FSDP and activation checkpointing keep a module.
PRIVATE_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# DistributedDataParallel and DeepSpeed use a name that custom code may use as well.
WRAPPERS = (*PRIVATE_WRAPPERS, "module")
TRAINING_FILES = ("*.pt", "*.pth", "*.ckpt")
TRAINING_ADVICE = (
    "Load its weights into the model with load_state_dict, then call save_pretrained on the model "
    "and on its tokenizer."
)
FSDP_FILES = ("*.distcp", "pytorch_model_fsdp_*")
FSDP_ADVICE = (
    "An FSDP shard contains only one rank's part of the weights. Save the model with "
    "state_dict_type=FULL_STATE_DICT, or merge sharded state dicts with `accelerate merge-weights`."
)
GGUF_ADVICE = (
    "GGUF files are not supported. Repair the transformers model that it was converted from, and "
    "convert the result."
)


def match_names(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the sorted matches. A pattern's `*` does not cross a directory separator."""
    depths = [(pattern, pattern.count("/")) for pattern in patterns]
    return sorted(
        name
        for name in names
        if any(name.count("/") == depth and fnmatch(name, pattern) for pattern, depth in depths)
    )


def select_model_files(directory: Path, names: list[str]) -> list[str]:
    """Return the `names` that belong to the model, including those that its files refer to."""
    patterns = [*TOKENIZER_FILES, *OTHER_FILES]
    if entry := find_weights_entry(names):
        patterns += [
            entry,
            *(list_shards(directory / entry) if (directory / entry).is_file() else []),
        ]
    if (directory / "modules.json").is_file():
        # The modules of a sentence-transformers model, such as its pooling.
        module_paths = filter(
            None, (module.get("path") for module in read_json(directory / "modules.json"))
        )
        patterns += [
            str(PurePosixPath(module_path, name))
            for module_path in module_paths
            if module_path != "."
            for name in ("config.json", *WEIGHT_NAMES)
        ]
    return match_names(names, [*patterns, *_find_code_files(directory)])


def find_weights_entry(names: Iterable[str]) -> str | None:
    """Return the weight file or shard index that transformers would read."""
    present = set(names)
    entries = (entry for name in WEIGHT_NAMES for entry in (name, f"{name}.index.json"))
    return next((entry for entry in entries if entry in present), None)


def list_shards(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    return sorted(set(read_json(entry)["weight_map"].values()))


def remove_wrappers(key: str, wrappers: tuple[str, ...] = WRAPPERS) -> str:
    *modules, parameter = key.split(".")
    return ".".join([*(module for module in modules if module not in wrappers), parameter])


def list_tensor_names(files: list[Path]) -> list[str] | None:
    """Return None for pickles, which cannot be listed without torch, and for a corrupt file."""
    names: list[str] = []
    try:
        for file in files:
            with safe_open(file, "np") as tensors:
                names += map(remove_wrappers, tensors.keys())
    except SafetensorError:
        return None
    return names


def get_format_advice(file_names: list[str]) -> str:
    """Return a hint for files that are often mistaken for a transformers model."""
    if "adapter_config.json" in file_names:
        return (
            " It contains an adapter. Repair the base model, or merge the two first with PEFT's "
            "merge_and_unload and save the result with its tokenizer."
        )
    if matches := sorted(name for name in file_names if name.lower().endswith(".gguf")):
        return f" It contains {matches[0]}. {GGUF_ADVICE}"
    if matches := match_names(file_names, FSDP_FILES):
        return f" It contains {matches[0]}. {FSDP_ADVICE}"
    if matches := match_names(file_names, TRAINING_FILES):
        return f" {matches[0]} looks like a training checkpoint. {TRAINING_ADVICE}"
    return ""


def list_tree(directory: Path) -> list[str]:
    """Return the relative name of every file under `directory`."""
    paths = (path for path in directory.rglob("*") if not path.is_dir())
    return [path.relative_to(directory).as_posix() for path in paths]


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _find_code_files(directory: Path) -> list[str]:
    """Return the modules in any `auto_map`, and those that they import. None is executed."""
    configs = [
        path for path in directory.glob("*config.json") if match_names([path.name], OTHER_FILES)
    ]
    configs += directory.glob("tokenizer_config.json")
    auto_maps = json.dumps([read_json(config).get("auto_map") for config in configs])
    files = list(dict.fromkeys(f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', auto_maps)))
    for file in files:
        if (directory / file).is_file():
            source = (directory / file).read_text(encoding="utf-8")
            imported = re.findall(r"^\s*from \.(?: import )?(\w+)", source, re.MULTILINE)
            files += {f"{module}.py" for module in imported} - set(files)
    return files
