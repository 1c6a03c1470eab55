"""The other heads, and the gap preset, through real DVC."""

import numpy as np
import pytest

from embedding_repair import predict
from tests import heads, tiny
from tests.project import Project


def project_for(model, rows, tmp_path, **files):
    project = Project.create(tmp_path / "project", model, **files)
    for role, part in ("train", rows[:150]), ("test", rows[150:]):
        if part:
            heads.write_lines(project.folder / f"data/{role}.jsonl", part)
            project.set("data", **{role: f"data/{role}.jsonl"})
    project.commit()
    return project


@pytest.mark.parametrize(
    ("head", "make", "metric"),
    [("tag", heads.tagged, "entity_f1"), ("answer", heads.questions, "answer_f1")],
)
def test_a_repair_is_cross_validated_and_exported(head, make, metric, tmp_path):
    (model, tokenizer), rows = heads.trained(head), make(180, 0)
    tiny.break_rows(model, range(31, 150, 3))
    project = project_for(tiny.save(model, tokenizer, tmp_path / "model"), rows, tmp_path)
    project.run("dvc", "repro")
    cv = project.json("metrics/cv.json")
    assert cv[metric] > cv["steps"]["unrepaired"]
    assert f"| Polished | {cv[metric]:.3f} ±" in project.text("metrics/results.md")
    answers = predict(project.folder / "artifacts/export/model", rows[150:])
    written = [row[0] for row in tiny.read_csv(project.folder / "artifacts/submission.csv")[1:]]
    assert written == [it if head == "answer" else " ".join(it) for it in answers]
    stored = b"".join(it.read_bytes() for it in project.folder.glob("mlflow_store/**/*.json"))
    assert stored
    assert not any(f"{stem}ing".encode() in stored for stem in tiny.STEMS["positive"])


def test_an_embedder_is_scored_on_plain_text(tmp_path):
    model, tokenizer = tiny.language_model("masked")
    tiny.break_rows(model, range(31, 150, 3))
    folder = heads.as_embedder(tiny.save(model.base_model, tokenizer, tmp_path / "model"))
    texts = tiny.write_csv(tmp_path / "texts.csv", ["text"], [[it] for it in tiny.stories(300, 1)])
    project = project_for(folder, [], tmp_path, texts=texts)
    project.run("dvc", "repro")
    score = project.json("metrics/cv.json")["matching_mrr"]
    assert f"| Polished | {score:.3f} ±" in project.text("metrics/results.md")
    assert (project.folder / "artifacts/export/model/1_Pooling/config.json").is_file()


def test_one_command_runs_the_gap_systems_and_writes_their_mean(intact, tmp_path):
    rows, project = heads.pronouns(240, 0), Project.create(tmp_path / "project", intact)
    parts = {"development": rows[:160], "validation": rows[160:200], "test": rows[200:]}
    for name, part in parts.items():
        lines = [part[0].keys(), *(map(str, row.values()) for row in part)]
        (project.folder / f"data/gap-{name}.tsv").write_text("\n".join(map("\t".join, lines)))
    settings = ["model.source=data/model", "finetune.lr=2e-3", "polish.epochs=10"]
    project.run("python", "-m", "tools.gap", *(it for key in settings for it in ("-S", key)))

    header, *written = tiny.read_csv(project.folder / "artifacts/ensemble/submission.csv")
    assert header == ["ID", "A", "B", "NEITHER"]
    assert [row[0] for row in written] == [row["ID"] for row in rows[200:]]
    members = project.json("artifacts/inputs/members.json").values()
    odds = np.exp([member["test"] for member in members])
    mean = (odds / odds.sum(2, keepdims=True)).mean(0)
    assert len(members) == 3
    assert np.allclose(np.array(written)[:, 1:].astype(float), mean, atol=1e-5)

    scores, table = project.json("metrics/ensemble.json"), project.text("metrics/results.md")
    assert scores["gap_f1"] > 0.8
    assert scores["f1_ratio"] == pytest.approx(scores["f1_feminine"] / scores["f1_masculine"], 1e-3)
    assert all(f"{scores[key]:.3f}" in table for key in ("log_loss", "f1_feminine", "f1_ratio"))
    genders = np.array([row["Pronoun"] for row in rows[:200]]) == "she"
    folds = np.array(project.json("artifacts/folds.json"))
    assert abs(genders[folds == 0].sum() - genders[folds == 1].sum()) <= 1
