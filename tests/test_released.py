"""What users stored with earlier versions opens whole.

Version 0.1.0 wrote two repairs of a one-layer model by the API, and two experiments of the pipeline
on it, whose figures are left out. Version 0.2.0 wrote patches for an untied masked language model
with NaN input rows and zero output rows, by the recipes `spelling` (two tables) and `zeros`.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from embedding_repair import RepairError, apply_patch, predict
from embedding_repair.config import EnsembleConfig, RepairConfig, ReportConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.data.dataset import load_dataset
from embedding_repair.evaluation.ensemble import combine_members
from stages.tracking.store import Store
from stages.tracking.table import format_results_table
from tests import tiny


def unpack_samples(version, directory):
    archive = Path(__file__).with_name(f"samples-{version}.tar.xz")
    shutil.unpack_archive(archive, directory, filter="data")
    return directory / "released"


@pytest.fixture
def released(tmp_path):
    return unpack_samples("0.1.0", tmp_path)


@pytest.mark.parametrize(
    ("version", "name"), [("0.1.0", "rows"), ("0.2.0", "tables"), ("0.2.0", "zeros")]
)
def test_a_row_patch_rebuilds_the_same_bytes(version, name, tmp_path, capsys):
    samples = unpack_samples(version, tmp_path)
    apply_patch(samples / "model", samples / name / "patch.safetensors", tmp_path / "out")
    manifest = json.loads((samples / name / "manifest.json").read_text())
    assert open_source(tmp_path / "out").fingerprint == manifest["repaired_fingerprint"]
    assert "corrupt" not in capsys.readouterr().err


@pytest.mark.parametrize("zeroed_bytes", [32, 100, 256])
@pytest.mark.parametrize(
    ("version", "name"), [("0.1.0", "rows"), ("0.1.0", "head"), ("0.2.0", "tables")]
)
def test_a_zeroed_tail_is_refused_without_a_checksum(version, name, zeroed_bytes, tmp_path):
    samples = unpack_samples(version, tmp_path)
    patch = samples / name / "patch.safetensors"
    patch.write_bytes(patch.read_bytes()[:-zeroed_bytes] + bytes(zeroed_bytes))
    with pytest.raises(RepairError, match=r"is corrupt: \S+ ends in zeros"):
        apply_patch(samples / "model", patch, tmp_path / "out")


def test_a_patch_with_a_new_head_gives_the_same_values(released, tmp_path):
    apply_patch(released / "model", released / "head/patch.safetensors", tmp_path / "out")
    expected = [float(value) for value, _ in tiny.read_csv(released / "head/submission.csv")[1:]]
    found = np.ravel(predict(tmp_path / "out", released / "test.csv"))
    assert found == pytest.approx(expected, rel=1e-5)


def test_stored_logits_join_an_ensemble_with_todays(released):
    old = json.loads((released / "logits.json").read_text())
    files = released / "train.csv", released / "test.csv"
    data = load_dataset(open_source(released / "model"), *files, RepairConfig())
    own = data.task.identity | data.digest_ids() | {"labels": data.targets, "folds": old["folds"]}
    _, test = combine_members({"old": old, "again": old}, own, EnsembleConfig())
    assert np.allclose(
        data.task.linear_model.compute_expectation(test),
        data.task.linear_model.compute_expectation(np.array(old["test"])),
    )


def test_the_mlflow_store_gives_the_same_table(released):
    experiments = Store(released / "mlflow_store").open().experiments()
    assert [experiment.name for experiment in experiments.values()] == ["main", "ten"]

    interval = re.compile(r"\((\S+) to (\S+)\)")

    def rows(table):
        return [interval.sub("", line) for line in table.splitlines() if line.startswith("| ")]

    old = (released / "results.md").read_text(encoding="utf-8")
    new = format_results_table(list(experiments.values()), ReportConfig())
    assert rows(new) == rows(old)
    # The intervals are drawn anew.
    assert np.allclose(*(np.array(interval.findall(it), float) for it in (new, old)), atol=0.02)
