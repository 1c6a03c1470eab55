"""The fine-tuning presets and an ensemble, through real DVC on a tiny healthy model."""

import numpy as np
import pytest

from embedding_repair import apply_patch
from tests import tiny
from tests.project import Project
from tests.trace import undeclared

VALUES = {"neutral": (3, 2), "positive": (4, 3), "negative": (2, 3)}


@pytest.fixture(scope="module")
def project(tmp_path_factory, intact, test_file):
    rows = [
        (n, text, label, n // 10, *VALUES[label])
        for n, (text, label) in enumerate(tiny.sentences(200, 4))
    ]
    header = ["id", "text", "label", "thread", "V", "A"]
    train = tiny.write_csv(tmp_path_factory.mktemp("valued") / "train.csv", header, rows)
    project = Project.create(
        tmp_path_factory.mktemp("presets"), intact, train=train, test=test_file
    )
    project.set("cv", group_column="thread")
    return project


def test_the_map_preset_and_an_ensemble_of_two_runs(project):
    project.run("python", "-m", "tools.presets", "map")
    project.commit()
    project.run("dvc", "exp", "run", "-n", "folds")
    cv, table = project.json("metrics/cv.json"), project.text("metrics/results.md")
    assert cv["map_at_3"] > 0.9
    (row,) = [line for line in table.splitlines() if line.startswith("| Polished: map recipe |")]
    assert f"| {cv['map_at_3']:.3f} |" in row
    assert "| outside |" in row
    assert "| TF-IDF linear baseline |" in table
    labels = tiny.read_csv(project.folder / "artifacts/submission.csv")[1][0]
    assert sorted(labels.split()) == sorted(tiny.CLASSES)

    mean, expected = np.array(project.json("artifacts/logits.json")["test"]), []
    texts = project.json("artifacts/inputs/texts/test.json")
    for fold in (0, 1):
        patch = project.folder / f"artifacts/polish_fold/{fold}/patch.safetensors"
        apply_patch(project.folder / "data/model", patch, project.folder / f"data/fold{fold}")
        expected.append(tiny.stock_logits(project.folder / f"data/fold{fold}", texts).numpy())
    assert np.allclose(mean, np.mean(expected, 0), atol=1e-4)

    (project.folder / "data/sample.csv").write_text("row_id,Category:Misconception\n1,a\n")
    project.set("submit", sample="data/sample.csv")
    again = project.stages_run("exp", "run", "-n", "final", "-S", "submit.source=final")
    assert again == {"prepare", "submit", "ensemble", "report"}
    blend = project.stages_run("exp", "run", "-S", "ensemble.experiments=[folds,final]")
    assert blend == {"prepare", "ensemble", "report"}
    assert project.json("metrics/ensemble.json")["map_at_3"] == cv["map_at_3"]
    assert "| Ensemble: folds + final, weighted |" in project.text("metrics/results.md")
    for name in ("submission.csv", "ensemble/submission.csv"):
        header, *rows = tiny.read_csv(project.folder / "artifacts" / name)
        assert (header, len(rows)) == (["row_id", "Category:Misconception"], len(texts))

    project.set("ensemble", experiments=["folds", "absent"])
    assert "cannot read the outputs of 'absent'" in project.run(
        "python", "-m", "stages", "prepare", succeeds=False
    )


def test_the_feedback_preset(project):
    project.run("python", "-m", "tools.presets", "feedback")
    project.set("data", targets=["V", "A"])
    project.set("submit", sample=None)
    project.run("dvc", "repro")
    cv = project.json("metrics/cv.json")
    assert cv["mcrmse"] < 0.8 * np.std(list(VALUES.values()), 0).mean()
    assert f"| Polished: feedback recipe | {cv['mcrmse']:.3f}" in project.text("metrics/results.md")
    assert tiny.read_csv(project.folder / "artifacts/submission.csv")[0] == ["V", "A", "id"]
    assert undeclared(project.trace(), project.stages()) == []
