import json
import random
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from dvc.utils.hydra import apply_overrides
from ruamel.yaml import YAML

from embedding_repair import RepairError
from embedding_repair.config import RepairConfig, parse_overrides
from stages.support import workspace
from tools import presets

ROOT = Path(__file__).parent.parent


def test_params_yaml_spells_out_every_default_with_a_comment():
    assert YAML(typ="safe").load(ROOT / "params.yaml") == RepairConfig().model_dump()
    lines = (ROOT / "params.yaml").read_text().splitlines()
    for above, line in pairwise(lines):
        assert not re.match(r"  \w+:", line) or "#" in line or above.startswith("  #"), line


@pytest.mark.parametrize("seed", range(3))
def test_params_yaml_survives_any_series_of_overrides(seed, tmp_path, monkeypatch):
    shutil.copy(ROOT / "params.yaml", tmp_path)
    monkeypatch.chdir(tmp_path)
    choices = {
        "data.labels": [None, ["a", "b"]],
        "cv.folds": [[0, 1], [0, 1, 2]],
        "detect.tokens": [[], ["a"]],
        "detect.ids": [[], [1, 2]],
        "spell_prior.id_bins": [[], [7]],
    }
    draw, expected = random.Random(seed), RepairConfig()
    for _ in range(8):
        if draw.random() < 0.25:
            name = draw.choice(["competition", "demo", "reference", "default"])
            settings = presets.build_preset(name)
            presets.main([name])
        else:
            settings = {key: draw.choice(choices[key]) for key in draw.sample(list(choices), 3)}
            apply_overrides("params.yaml", [f"{k}={json.dumps(v)}" for k, v in settings.items()])
        expected = expected.with_settings(settings)
        assert workspace.read_params() == expected


def test_overrides_take_dvcs_syntax():
    given = [
        "data.labels=[no,yes,1,true]",
        "polish.lr=2e-05",
        "polish.epochs=0",
        "model.revision=null",
    ]
    changes = RepairConfig().with_settings(parse_overrides(given)).get_changes()
    assert changes == {
        "data.labels": ["no", "yes", "1", "true"],
        "polish.lr": 2e-5,
        "polish.epochs": 0,
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("polish.min_cuont=3", r"Did you mean polish\.min_count"),
        (
            "polish.min_count=0",
            r"polish\.min_count: should be greater than or equal to 1, but it is 0",
        ),
        ("polish.min_count=2.5", "valid integer"),
        ("polish.lr=fast", "valid number"),
        ("polish.lr=nan", "finite"),
        ("polish.epochs=true", "valid number"),
        ("cv.folds=[1,2]", "from 0"),
        ("polish.lr=1,2", "several values"),
        ("polish.lr", "Write key=value"),
    ],
)
def test_a_bad_setting_names_its_key_and_rule(override, message):
    with pytest.raises(RepairError, match=message):
        RepairConfig().with_settings(parse_overrides([override]))


def test_presets_are_written_and_undone(tmp_path, monkeypatch):
    original = (ROOT / "params.yaml").read_text()
    monkeypatch.chdir(tmp_path)
    Path("params.yaml").write_text(original)
    presets.main(["competition", "reference"])
    params = workspace.read_params()
    assert (params.data.labels, params.polish.min_count) == (
        ["neutral", "positive", "negative"],
        20,
    )
    presets.main(["demo", "default"])
    assert Path("params.yaml").read_text().split() == original.split()
