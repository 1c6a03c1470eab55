import json
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from embedding_repair.config import RepairConfig, ReportConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.recipes import RECIPES
from stages.tracking.experiment import Experiment
from stages.tracking.failures import OutageError, translate_errors
from stages.tracking.results import OUTAGE_NOTICE, publish
from stages.tracking.store import Store
from stages.tracking.table import format_results_table
from stages.tracking.tracker import RECORD_NAME, load_mlflow
from tools import ui

LABELS = [0, 1] * 20


def experiment(wrong=0, changes=None, **fields):
    polished = [1 - label for label in LABELS[:wrong]] + LABELS[wrong:]
    base = Experiment(
        name="main",
        named=False,
        commit="abc",
        settings=RepairConfig().with_settings(changes or {}).flatten(),
        model="tiny",
        data="train.csv",
        fingerprints={"model": "m", "data": "d", "folds": "f"},
        precision="fp32",
        task_identity={"names": ["no", "yes <b>"], "regression": False},
        labels=LABELS,
        folds=[0] * 20 + [1] * 20,
        guesses={"unrepaired": [0] * 40, "spell_prior": [1] * 40, "polish": polished},
        rows={"spell_prior": 9, "polish": 4},
        losses={"polish": [3.0, 2.0, 1.0]},
        fold_losses=[[2.0, 1.0], [4.0, 3.0]],
        submission_score=None,
    )
    return replace(base, **fields)


def rows(*experiments):
    lines = format_results_table(experiments, ReportConfig()).splitlines()
    return [[cell.strip() for cell in line.split(" |")] for line in lines if line.startswith("| ")]


class Clone:
    """What the report stage does, in the project folder `root`."""

    def __init__(self, root):
        self.root, self.store, self.table = root, Store(root / "mlflow_store"), root / "results.md"
        (root / "figures").mkdir(parents=True, exist_ok=True)
        (root / "figures/scores.png").write_bytes(b"picture")

    def publish(self, record, uri=None):
        files, store = {"figures": self.root / "figures"}, replace(self.store, chosen_uri=uri)
        return publish(record, files, store, self.table, ReportConfig())

    def scores(self):
        lines = self.table.read_text(encoding="utf-8").splitlines()
        return [line.split(" | ")[1][:5] for line in lines if line.startswith("| Polished")]

    def waiting(self):
        return len(list(self.store.directory.glob(f"outbox/*/{RECORD_NAME}")))

    def sql(self, statement):
        with closing(sqlite3.connect(self.store.database)) as connection, connection:
            return connection.execute(statement).fetchall()


def forget_places():
    """MLflow remembers where a run's files lie, and the clones here share a run."""
    load_mlflow().tracking._tracking_service.utils._artifact_repos_cache.clear()


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    clone = Clone(tmp_path_factory.mktemp("used"))
    clone.publish(experiment(4, name="first"))
    return clone.root


@pytest.fixture
def clone(used, tmp_path):
    """It holds one experiment, which scored 0.9."""
    forget_places()
    return Clone(shutil.copytree(used, tmp_path / "my clone"))


@pytest.fixture
def server(monkeypatch):
    """It answers every request with `server.status`, until it is closed."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(self.server.status)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with HTTPServer(("127.0.0.1", 0), Handler) as made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        made.uri = f"http://ann:s3cr%40t@127.0.0.1:{made.server_port}"
        yield made
        made.shutdown()


def test_rows_are_labelled_by_what_differs_and_shared_steps_appear_once():
    table = rows(experiment(), experiment(4, {"polish.min_count": 10}))
    assert [row[:2] for row in table[2:]] == [
        ["| Unrepaired", "0.333 ± 0.000"],
        ["| Spelling prior", "0.333 ± 0.000"],
        ["| Polished: polish.min_count=10", "0.900 ± 0.100"],
        ["| Polished", "1.000 ± 0.000"],
    ]


def test_the_lead_is_over_the_reference_recipe_once_it_has_run():
    table = rows(experiment(), experiment(8, RECIPES["reference"]))
    assert table[0][2] == "Lead over reference recipe"
    assert table[-2][:3] == ["| Polished: reference recipe", "0.800 ± 0.200", ""]
    assert table[-1][2].startswith("+0.200 (+0.")


def test_other_data_gets_a_ranking_of_its_own_and_names_stay_text():
    other = experiment(
        fingerprints={"model": "m", "data": "e", "folds": "f"}, data="<script>|*.csv"
    )
    table = format_results_table([experiment(), other], ReportConfig())
    assert table.count("| Polished |") == 2
    assert r"## tiny on \<script\>\|\*.csv" in table


def test_the_store_holds_each_experiment_once_under_its_first_name(clone):
    named = experiment(4, name="first-try", named=True)
    clone.publish(named)
    clone.publish(replace(named, name="second-try"))

    tracker = clone.store.open()
    found = tracker.client.search_runs([tracker.experiment_id])
    runs = {run.info.run_name: run for run in found}
    assert len(found) == 3
    parent = runs["first-try"]
    assert parent.data.metrics["macro_f1"] == pytest.approx(0.9)
    assert parent.data.metrics["f1/1_yes__b_"] == pytest.approx(0.9)
    assert parent.data.params["polish.min_count"] == str(RepairConfig().polish.min_count)
    assert runs["fold 0"].data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert runs["fold 0"].data.metrics["macro_f1"] == pytest.approx(0.8)
    curve = tracker.client.get_metric_history(runs["fold 1"].info.run_id, "loss/polish")
    assert [point.value for point in curve] == [4, 3]


def test_an_idle_run_leaves_mlflow_closed(clone, monkeypatch):
    assert "| Polished | 1.000" in clone.publish(experiment())
    monkeypatch.setattr(Store, "open", None)
    assert clone.publish(experiment()) is None


def test_the_ui_of_a_moved_clone_finds_the_files(clone, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(ui.ws, "STORE", clone.store.directory)
    monkeypatch.setattr(subprocess, "call", lambda command, **_: commands.append(command))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://ann:s3cret@127.0.0.1:1")
    ui.main([])
    assert f"--backend-store-uri=sqlite:///{clone.root}/mlflow_store/mlflow.db" in commands[0]
    (record,) = clone.store.files.rglob(RECORD_NAME)
    assert (record.parent.as_uri(),) in clone.sql("SELECT artifact_uri FROM runs")
    assert "runs to http://127.0.0.1:1." in capsys.readouterr().err


def test_a_relative_uri_starts_at_the_clone_and_moves_with_it(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(tmp_path / "temporary")
    Clone(tmp_path / "here").publish(experiment(4), "sqlite:///runs/mine.db")
    assert not any(Path().iterdir())
    moved = Clone(shutil.move(tmp_path / "here", tmp_path / "there"))
    moved.publish(experiment(), "sqlite:///runs/mine.db")
    assert moved.scores() == ["0.900", "1.000"]
    assert not (tmp_path / "here").exists()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("sqlite:///a.db?timeout=9", "sqlite:////clone/a.db?timeout=9"),
        ("sqlite:////else/a.db", None),
        ("runs", "/clone/runs"),
        ("file:runs", "file:/clone/runs"),
        ("file:///runs", None),
        ("databricks", None),
        ("postgresql://ann@127.0.0.1/runs", None),
    ],
)
def test_only_relative_paths_are_anchored(given, meant):
    assert Store(Path("/clone/mlflow_store"), given).uri == (meant or given)


def test_a_store_that_a_kill_left_half_built_recovers(tmp_path):
    load_mlflow()
    from alembic import command
    from mlflow.store.db import utils
    from sqlalchemy import create_engine

    clone = Clone(tmp_path)
    clone.store.directory.mkdir()
    utils.InitialBase.metadata.create_all(create_engine(clone.store.uri))
    command.upgrade(utils._get_alembic_config(clone.store.uri), "+2")
    clone.sql("CREATE TABLE _alembic_tmp_latest_metrics (key)")
    clone.sql("DELETE FROM alembic_version")
    clone.publish(experiment())
    assert clone.scores() == ["1.000"]


def test_a_kill_while_the_store_is_built_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    clone = Clone(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("alembic.command.upgrade", killed)
        clone.publish(experiment(4))
    assert clone.sql("SELECT name FROM sqlite_master") == []
    clone.publish(experiment())
    assert clone.scores() == ["0.900", "1.000"]


@pytest.mark.parametrize("damage", ["schema", "bytes"])
def test_a_damaged_store_that_may_hold_runs_is_an_error_and_is_kept(clone, damage):
    clone.store.update_artifact_paths()
    if damage == "schema":
        clone.sql("UPDATE alembic_version SET version_num = 'unknown'")
    else:
        clone.store.database.write_bytes(b"overwritten" + clone.store.database.read_bytes()[11:])
    before = clone.store.database.read_bytes()
    with pytest.raises(RepairError, match=r"mlflow.db failed: .*(out-of-date|not a database)"):
        clone.publish(experiment())
    assert clone.store.database.read_bytes() == before
    assert (clone.scores(), clone.waiting()) == (["0.900"], 1)


@pytest.mark.parametrize("damage", ["gone", "cut short"])
def test_a_run_without_its_record_is_passed_over_until_it_is_run_again(clone, damage, capsys):
    (record,) = clone.store.files.rglob(RECORD_NAME)
    if damage == "gone":
        shutil.rmtree(record.parent)
    else:
        record.write_text("{")
    clone.publish(experiment())
    assert "Passed over the run first (" in capsys.readouterr().err
    assert clone.scores() == ["1.000"]
    clone.publish(experiment(4))
    assert clone.scores() == ["0.900", "1.000"]


def test_an_idle_run_mends_its_own_files(clone):
    clone.publish(experiment(4))
    (figure,) = clone.store.files.rglob("scores.png")
    figure.unlink()
    clone.publish(experiment(4))
    assert figure.read_bytes() == b"picture"


def test_a_damaged_outbox_entry_holds_up_no_other(clone, capsys):
    for name in "torn", ".sent", ".unfinished-1":
        (clone.store.directory / "outbox" / name / "figures").mkdir(parents=True)
    clone.publish(experiment())
    assert clone.scores() == ["0.900", "1.000"]
    assert "outbox/torn: its experiment.json is missing" in capsys.readouterr().err
    assert [entry.name for entry in clone.store.directory.glob("outbox/*")] == ["torn"]


def test_a_later_releases_record_is_refused(clone):
    (record,) = clone.store.files.rglob(RECORD_NAME)
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RepairError, match="Upgrade"):
        clone.publish(experiment())


def test_a_bug_is_an_error_and_loses_nothing(clone, monkeypatch):
    before = clone.table.read_bytes()
    with monkeypatch.context() as patched, pytest.raises(TypeError):
        patched.setattr("stages.tracking.tracker._compute_summary_metrics", None)
        clone.publish(experiment(8))
    assert (clone.table.read_bytes(), clone.waiting()) == (before, 1)
    clone.publish(experiment())
    assert (clone.scores(), clone.waiting()) == (["0.800", "0.900", "1.000"], 0)
    assert clone.sql("SELECT count(*) FROM runs WHERE lifecycle_stage = 'active'") == [(9,)]


@pytest.mark.parametrize("status", [None, 429, 503])
def test_an_outage_keeps_the_table_and_the_experiment(clone, server, status, capsys):
    before, server.status = clone.table.read_text(encoding="utf-8"), status
    if status is None:
        server.shutdown()
        server.server_close()
    clone.publish(experiment(8, name="chosen", named=True), server.uri)
    clone.publish(experiment(8), server.uri)
    assert clone.table.read_text(encoding="utf-8") == OUTAGE_NOTICE + before
    assert f"reached at http://127.0.0.1:{server.server_port}." in capsys.readouterr().err
    assert "| chosen |" in clone.publish(experiment())
    assert clone.scores() == ["0.800", "0.900", "1.000"]
    assert OUTAGE_NOTICE not in clone.table.read_text(encoding="utf-8")


@pytest.mark.parametrize("status", [401, 403, 404, 500])
def test_a_refusal_is_one_line_without_credentials(clone, server, status):
    before, server.status = clone.table.read_bytes(), status
    with pytest.raises(RepairError, match=f"failed: .*{status} ") as refusal:
        clone.publish(experiment(), server.uri)
    assert not any(part in str(refusal.value) for part in ("s3cr", "ann:", "\n"))
    assert (clone.table.read_bytes(), clone.waiting()) == (before, 1)


@pytest.mark.parametrize(
    ("answer", "kind"),
    [("Connection refused", OutageError), ("password s3cret is wrong", RepairError)],
)
def test_a_database_server_that_is_down_is_told_from_one_that_refuses(answer, kind):
    from sqlalchemy.exc import OperationalError

    with pytest.raises(kind) as failure, translate_errors("postgresql://ann:s3cret@127.0.0.1/runs"):
        raise OperationalError(None, None, Exception(answer))
    assert failure.type is kind
    assert "s3cret" not in str(failure.value)


def test_a_remote_record_is_fetched_once_and_a_lost_one_is_passed_over(clone):
    clone.publish(experiment())
    # Without its scheme, a path is reached through MLflow's downloads, as a server's files are.
    clone.sql("UPDATE runs SET artifact_uri = replace(substr(artifact_uri, 8), '%20', ' ')")
    next(clone.store.files.rglob(RECORD_NAME)).unlink()
    forget_places()
    tracker = clone.store.open()
    found = tracker.experiments()
    assert len(found) == 1
    shutil.rmtree(clone.store.files)
    assert tracker.experiments() == found
