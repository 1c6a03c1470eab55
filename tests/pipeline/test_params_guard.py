"""A stage fails if, and only if, one of its own parameters changes while it runs."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from stages.__main__ import run
from tests.project import ROOT, Project


@pytest.fixture
def run_stage(tmp_path, monkeypatch):
    """Run a stage of the real dvc.yaml, with `main` as its body."""
    for name in "dvc.yaml", "params.yaml":
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_stage(name, main):
        monkeypatch.setitem(sys.modules, f"stages.{name}", SimpleNamespace(main=main))
        run(name)

    return run_stage


@pytest.mark.parametrize(
    ("stage", "section", "values", "changed_key"),
    [
        ("final_fit", "polish", {"epochs": 17}, "polish"),
        ("polish_fold", "polish", {"epochs": 17}, "polish"),
        ("submit", "polish", {"epochs": 17}, "polish.epochs"),
        ("submit", "polish", {"seed": 17}, None),
        ("detect", "polish", {"epochs": "invalid"}, None),
        ("prepare", "polish", {"epochs": 17}, None),
    ],
)
def test_an_edit_fails_the_stages_that_list_it(
    run_stage, capsys, stage, section, values, changed_key
):
    def edit(_):
        Project(Path()).set(section, **values)

    if changed_key:
        with pytest.raises(SystemExit, match="2"):
            run_stage(stage, edit)
        assert f"error: {changed_key} in params.yaml changed" in capsys.readouterr().err
    else:
        run_stage(stage, edit)


def test_a_comment_or_a_reverted_edit_does_not_fail_a_stage(run_stage):
    path = Path("params.yaml")

    def edit(_):
        original = path.read_text()
        Project(Path()).set("polish", epochs=17)
        path.write_text(original.replace("\npolish:", "\npolish:\n  # A comment", 1))

    run_stage("final_fit", edit)
    assert "# A comment" in path.read_text()
