"""Run as a script in a finished project: notes what each named stage reads."""

import gc
import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path

# They hold no code that could change a result.
NEUTRAL = re.compile(
    r"stages/__(init|main)__\.py|embedding_repair/(tasks/|steps/(\w+/)?)?(__init__|config)\.py"
)
# Each prior stores the digest of its upstream outputs, and `prepare` that of the tasks' code.
CHAIN = ["inputs/setup", "donor", "spell_prior", "structure_prior", "output_prior", "pieces_prior"]
CHAIN = [f"artifacts/{name}" for name in (*CHAIN, "context_prior")]
TRACKED = ("artifacts", "metrics", "embedding_repair", "stages")
SLOW_LIBRARIES = (
    "transformers.modeling_layers",
    "transformers.models.auto.tokenization_auto",
    "sklearn.feature_extraction.text",
)


def undeclared(reads, stages):
    """Each (stage, file or setting) that was read and is not listed in dvc.yaml."""
    missing = []
    for name, read in reads.items():
        stage = stages[name]
        outs = [*stage["outs"], *stage.get("metrics", ()), *stage.get("plots", ())]
        paths = [*stage["deps"], *(it if isinstance(it, str) else min(it) for it in outs)]
        if depth := max((CHAIN.index(path) for path in stage["deps"] if path in CHAIN), default=0):
            paths += [*CHAIN[:depth], "artifacts/damage.json", "artifacts/examples.json"]
        paths += ["embedding_repair/tasks", *filter(NEUTRAL.fullmatch, read["files"])]
        listed = [path.replace("${item}", "0") + "/" for path in paths]
        listed += [f"{key}." for key in stage["params"]]
        missing += [(name, it) for it in read["files"] if not f"{it}/".startswith(tuple(listed))]
        missing += [(name, it) for it in read["settings"] if not f"{it}.".startswith(tuple(listed))]
    return missing


def trace(stage):
    import stages.__main__  # noqa: F401
    from embedding_repair.config import RepairConfig
    from embedding_repair.core.config import ConfigSection
    from stages.support.workspace import read_params

    params, opened, settings = read_params(), set(), set()
    sections = {type(value): name for name, value in params}

    def spy(section, key):
        kind = type(section)
        if kind in sections and (key == "model_dump" or key in kind.model_fields):
            settings.add(f"{sections[kind]}.{key}".removesuffix(".model_dump"))
        elif kind is RepairConfig and key == "model_dump":
            settings.update(sections.values())
        return object.__getattribute__(section, key)

    ConfigSection.__getattribute__ = spy
    sys.addaudithook(lambda event, given: event == "open" and opened.add(str(given[0])))
    import_module(f"stages.{stage}").main(params, *(["0"] if stage == "polish_fold" else []))

    code = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    paths = [Path(os.path.relpath(path)) for path in (opened | code) - {None}]
    files = [
        path.as_posix()
        for path in paths
        if path.is_file() and path.parts[0] in TRACKED and path.suffix != ".pyc"
    ]
    Path(f".local/{stage}.reads").write_text(json.dumps({"files": files, "settings": [*settings]}))


if __name__ == "__main__":
    # Collecting garbage and taking the libraries down would cost more than the stages.
    gc.disable()
    for library in SLOW_LIBRARIES:
        import_module(library)
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")
    sys.path.insert(0, str(Path.cwd()))
    for stage in sys.argv[1:]:
        if not os.fork():
            trace(stage)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"{stage} failed.")
