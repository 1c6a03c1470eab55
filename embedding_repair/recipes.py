"""Loading the published methods from recipes.yaml."""

from importlib.resources import files

import yaml

from embedding_repair.core.utils.errors import RepairError

Settings = dict[str, object]

_SECTIONS = yaml.safe_load(files("embedding_repair").joinpath("recipes.yaml").read_bytes())
REPAIR_RECIPES: dict[str, Settings] = _SECTIONS["repair"]
RECIPES: dict[str, Settings] = REPAIR_RECIPES | _SECTIONS["fine_tuning"]


def get_recipe_settings(name: str) -> Settings:
    if name not in RECIPES:
        raise RepairError(f"There is no recipe {name!r}. Choose from: {', '.join(RECIPES)}.")
    return RECIPES[name]
