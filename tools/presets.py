"""Write presets into params.yaml: inputs (`demo`, `competition`, `gap`) and recipes."""

import sys

from ruamel.yaml import YAML

from embedding_repair.config import RepairConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import write_atomically
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.recipes import RECIPES, Settings
from embedding_repair.steps import STEPS
from stages.support import workspace as ws

INPUT_KEYS = ("model.", "data.", "cv.group_column", "cv.stratify_column", "submit.sample")
METHOD_KEYS = (*STEPS, "language.", "finetune.", "probe.", "submit.", "ensemble.")
INPUTS: dict[str, Settings] = {
    "demo": {},
    "competition": {
        "model.source": "Ilseyar-kfu/broken_bert",
        "data.train": "data/val_dataset.csv",
        "data.test": "data/test.csv",
        "data.labels": ["neutral", "positive", "negative"],
    },
    "gap": {
        "model.source": "google-bert/bert-base-uncased",
        "data.train": ["data/gap-development.tsv", "data/gap-validation.tsv"],
        "data.test": "data/gap-test.tsv",
    },
}


def build_preset(name: str) -> Settings:
    """Every key of the sections that it covers, so that nothing earlier lingers there."""
    if name not in INPUTS | RECIPES:
        raise RepairError(
            f"There is no preset {name!r}. Choose from: {', '.join(INPUTS | RECIPES)}."
        )
    sections = (INPUT_KEYS if name in INPUTS else ()) + (METHOD_KEYS if name in RECIPES else ())
    defaults = {
        key: value for key, value in RepairConfig().flatten().items() if key.startswith(sections)
    }
    if name not in INPUTS:
        del defaults["submit.sample"]  # An input, which a recipe leaves alone.
    return defaults | INPUTS.get(name, {}) | RECIPES.get(name, {})


def main(names: list[str]) -> None:
    settings = {key: value for name in names or [""] for key, value in build_preset(name).items()}
    yaml = YAML()
    yaml.width = 200
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(ws.PARAMS)
    for dotted, value in settings.items():
        section, key = dotted.split(".")
        if document[section].get(key, ...) != value:
            if isinstance(value, list):
                value = yaml.seq(value)
                value.fa.set_flow_style()
            document[section][key] = value
    with write_atomically(ws.PARAMS) as draft:
        yaml.dump(document, draft)
    logger.info(f"{ws.PARAMS} now holds: {', '.join(names)}.")


if __name__ == "__main__":
    with run_as_program():
        main(sys.argv[1:])
