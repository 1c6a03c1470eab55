"""Real DVC runs on a tiny model. Each test works on its own copy of one finished run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from importlib.metadata import version

import pytest

from embedding_repair import repair
from tests import tiny
from tests.project import Project
from tests.trace import undeclared

LIGHT = {"prepare", "report"}
FOLDS = {"polish_fold@0", "polish_fold@1"}
POLISH = FOLDS | {"polish_shared"}
AFTER_POLISH = {"aggregate_cv", "final_fit", "submit", "ensemble", "export"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, broken, train_file, test_file):
    folder = tmp_path_factory.mktemp("finished")
    project = Project.create(folder, broken, tracks_code=True, train=train_file, test=test_file)
    project.run("dvc", "repro")
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return Project(shutil.copytree(finished.folder, tmp_path / "my project"))


@pytest.fixture(scope="module")
def five_folds(finished, tmp_path_factory):
    """As by default, and enough for the folds to share their first steps."""
    project = Project(shutil.copytree(finished.folder, tmp_path_factory.mktemp("five") / "project"))
    project.set("cv", folds=[0, 1, 2, 3, 4])
    project.run("dvc", "repro")
    assert len(project.json("artifacts/polish_shared/sides.json")) == 2
    return project


def outdated(project):
    return set(json.loads(project.run("dvc", "status", "--json"))) - LIGHT


def test_the_pipeline_and_the_api_give_the_same_repair(
    finished, broken, train_file, test_file, tmp_path
):
    header, *rows = tiny.read_csv(finished.folder / "artifacts/submission.csv")
    ids, texts = zip(*tiny.read_csv(test_file)[1:], strict=True)
    export = finished.folder / "artifacts/export"
    assert header == ["labels", "id"]
    assert list(map(tuple, rows)) == list(
        zip(tiny.stock_labels(export / "model", texts), ids, strict=True)
    )
    broken_ids = [
        row["id"] for row in finished.json("artifacts/damage.json")["tables"][0]["broken"]
    ]
    assert list(tiny.changed_rows(broken, export / "model").values()) == [broken_ids]

    repair(broken, train=train_file, test=test_file, out=tmp_path)
    assert tiny.files_in(export / "model") == tiny.files_in(tmp_path / "model")
    ours, theirs = (json.loads((it / "manifest.json").read_text()) for it in (export, tmp_path))
    assert ours.pop("files").items() < theirs.pop("files").items()
    assert (ours["verdict"]["texts"], ours["verdict"]["rolled_back_to"]) == (300, None)
    assert ours == theirs | {"verdict": ours["verdict"]}
    assert (tmp_path / "submission.csv").read_text() == finished.text("artifacts/submission.csv")

    cv = finished.json("metrics/cv.json")
    assert cv["macro_f1"] > cv["steps"]["unrepaired"]
    assert f"| Polished | {cv['macro_f1']:.3f} ± {cv['macro_f1_std']:.3f} |" in finished.text(
        "metrics/results.md"
    )
    assert not (finished.folder / ".local/demo").exists()


def test_harmful_polish_is_neither_exported_nor_submitted(project):
    project.set("polish", lr=30.0)
    assert "Rolled back as harmful" in project.run("dvc", "repro", "submit", "export")
    manifest, cv = project.json("artifacts/export/manifest.json"), project.json("metrics/cv.json")
    assert cv["macro_f1"] < cv["steps"][manifest["verdict"]["rolled_back_to"]]
    assert manifest["steps"]["polish"]["rows"] == 0
    texts = [text for _, text in tiny.read_csv(project.folder / "data/test.csv")[1:]]
    labels = [label for label, _ in tiny.read_csv(project.folder / "artifacts/submission.csv")[1:]]
    assert labels == tiny.stock_labels(project.folder / "artifacts/export/model", texts)


def test_an_ablation_reruns_what_it_must_commits_no_text_and_switches_back(project, train_file):
    before = project.json("metrics/cv.json")
    shutil.copy(train_file, project.folder / "stray.CSV")
    project.run("git", "switch", "-c", "frequent-only")
    assert (
        project.stages_run("exp", "run", "-n", "ten", "-S", "polish.min_count=10")
        == LIGHT | POLISH | AFTER_POLISH
    )
    assert project.json("metrics/cv.json")["rows_trained"] < before["rows_trained"]
    assert "rows_trained" in project.run("dvc", "metrics", "diff")
    commit = project.run(
        "git", "for-each-ref", "--format=%(objectname)", "refs/exps/*/*/ten"
    ).strip()
    project.run("git", "grep", "-F", tiny.read_csv(train_file)[1][1], commit, succeeds=False)
    assert "artifacts/" not in project.run("git", "ls-tree", "-r", "--name-only", commit)

    project.run("git", "commit", "-am", "Train only frequent rows")
    diff = json.loads(project.run("dvc", "metrics", "diff", "main", "frequent-only", "--json"))
    assert diff["metrics/cv.json"]["rows_trained"]["diff"] < 0
    assert not any(key.startswith("steps.") for key in diff["metrics/cv.json"])
    for branch in ("main", "frequent-only"):
        project.run("git", "switch", branch)
        assert project.stages_run("repro") == LIGHT | {"export"}
        assert project.run("git", "status", "--porcelain") == ""
        assert (project.json("metrics/cv.json") == before) == (branch == "main")

    project.run("git", "checkout", "main", "params.yaml")
    assert project.stages_run("repro") == LIGHT | {"export"}
    assert project.json("metrics/cv.json") == before
    table = project.text("metrics/results.md")
    assert (table.count("| Polished |"), table.count("| Polished: polish.min_count=10 |")) == (1, 1)


def test_edits_reach_exactly_the_stages_that_depend_on_them(project):
    assert project.stages_run("repro") == LIGHT
    for module, stages in [
        ("steps/spelling/partial_recovery.py", {"spell_prior"}),
        ("evaluation/ensemble.py", {"aggregate_cv", "submit", "ensemble", "export"}),
        ("steps/polish/supervised.py", POLISH | {"final_fit"}),
        ("report/page.py", {"export"}),
        ("cli.py", set()),
    ]:
        with (project.folder / "embedding_repair" / module).open("a") as file:
            file.write("# Edited.\n")
        assert outdated(project) == stages
        project.run("git", "checkout", "embedding_repair")

    versions = project.folder / "artifacts/inputs/setup/libraries.json"
    assert json.loads(versions.read_text())["torch"] == version("torch")
    versions.write_text(versions.read_text().replace(version("torch"), "99"))
    assert outdated(project) >= {"detect", "donor"}

    header, first, *rows = tiny.read_csv(project.folder / "data/train.csv")
    tiny.write_csv(project.folder / "data/train.csv", header, [[*first[:2], "negative"], *rows])
    project.run("dvc", "repro", "prepare")
    assert outdated(project) == POLISH | AFTER_POLISH

    tiny.edit_weights(
        project.folder / "data/model", lambda tensors: tensors["classifier.bias"].add_(1)
    )
    project.run("dvc", "repro", "prepare")
    assert outdated(project) >= {"detect", "donor"}


def test_task_edit_reruns_the_chain_only_if_the_task_is_used(project):
    def append_comment(module):
        with (project.folder / "embedding_repair/tasks" / module).open("a") as file:
            file.write("# Edited.\n")

    append_comment("pronoun.py")
    assert project.stages_run("repro", "donor") == {"prepare"}
    append_comment("classification.py")
    # The donor is skipped and its patch stays empty, so only its digest reruns the later steps.
    expected = {"prepare", "detect", "donor", "spell_prior", "structure_prior"}
    assert project.stages_run("repro", "structure_prior") == expected


def test_each_stage_lists_all_that_it_reads(five_folds, tmp_path):
    project = Project(shutil.copytree(five_folds.folder, tmp_path / "project"))
    reads = project.trace()
    assert undeclared(reads, project.stages()) == []

    stages = project.stages()
    stages["polish_fold"]["params"].remove("runtime")
    stages["submit"]["deps"].remove("embedding_repair/data")
    stages["final_fit"]["deps"].remove("artifacts/baselines.json")
    assert {
        ("polish_fold", "runtime.precision"),
        ("submit", "embedding_repair/data/predictions.py"),
        ("final_fit", "artifacts/baselines.json"),
    } <= set(undeclared(reads, stages))


@pytest.mark.parametrize("run", ["finished", "five_folds"])
def test_held_out_labels_do_not_reach_a_folds_patch(run, request, tmp_path):
    project = Project(shutil.copytree(request.getfixturevalue(run).folder, tmp_path / "project"))
    patch = project.folder / "artifacts/polish_fold/0/patch.safetensors"
    before, folds = patch.read_bytes(), project.json("artifacts/folds.json")
    for altered_fold, is_same in (0, True), (1, False):
        labels = project.json("artifacts/inputs/labels/targets.json")
        labels = [
            0 if fold == altered_fold else label for label, fold in zip(labels, folds, strict=True)
        ]
        (project.folder / "artifacts/inputs/labels/targets.json").write_text(json.dumps(labels))
        patch.unlink()
        project.run("python", "-m", "stages", "polish_shared")
        project.run("python", "-m", "stages", "polish_fold", "0")
        assert (patch.read_bytes() == before) == is_same


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("data", {"train": "data/absent.csv"}, "absent.csv does not exist"),
        ("data", {"text_column": "body"}, "no column is named 'body'"),
        ("data", {"labels": ["a", "b", "c"]}, "unknown class 'neutral'"),
        ("data", {"test": None}, "data.test must be set too"),
        ("model", {"source": "artifacts/export/model"}, "which DVC overwrites"),
        ("polish", {"lr": -1}, "polish.lr: should be greater than 0"),
    ],
)
def test_bad_input_gives_one_message(project, section, values, message):
    before = tiny.files_in(project.folder / "data")
    project.set(section, **values)
    (error,) = [
        line
        for line in project.run("python", "-m", "stages", "prepare", succeeds=False).splitlines()
        if "differ from" not in line
    ]
    assert error.startswith("error: ")
    assert message in error
    assert tiny.files_in(project.folder / "data") == before


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


@pytest.fixture
def start_server(project, port, tmp_path):
    servers = []

    def start():
        (tmp_path / "server").mkdir()
        command = [
            "mlflow",
            "server",
            "--backend-store-uri=sqlite:///server.db",
            f"--port={port}",
            "--workers=1",
        ]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        servers.append(
            subprocess.Popen(
                command,
                cwd=tmp_path / "server",
                env=project.environment | quiet,
                start_new_session=True,
            )
        )
        for _ in range(240):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                return
            time.sleep(0.5)
        raise TimeoutError("mlflow server did not start")

    yield start
    for server in servers:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_clones_share_folds_and_a_tracking_outage_loses_nothing(
    project, port, start_server, tmp_path
):
    project.run("dvc", "remote", "add", "--default", "shared", tmp_path / "remote")
    project.set("polish", seed=1)
    project.run("dvc", "repro", "polish_shared")
    project.commit()
    project.run("dvc", "push", "--run-cache")
    for fold in FOLDS:
        worker = project.clone(tmp_path / fold)
        assert worker.stages_run("repro", "--pull", fold) == {"prepare", fold}
        worker.run("dvc", "push", "--run-cache", fold)

    collector, tracking = (
        project.clone(tmp_path / "collector"),
        {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"},
    )
    assert collector.stages_run("repro", "--pull", **tracking) == LIGHT | AFTER_POLISH
    assert "could not be reached" in collector.text("metrics/results.md")
    start_server()
    assert collector.stages_run("repro", **tracking) == LIGHT
    score = collector.json("metrics/cv.json")["macro_f1"]
    assert f"| Polished: polish.seed=1 | {score:.3f}" in collector.text("metrics/results.md")
    assert not (collector.folder / "mlflow_store/mlflow.db").exists()
