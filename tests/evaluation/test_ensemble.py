from functools import partial

import numpy as np
import pytest

from embedding_repair import RepairError
from embedding_repair.config import EnsembleConfig
from embedding_repair.evaluation.ensemble import combine_members
from embedding_repair.evaluation.linear import predict_with_tfidf
from embedding_repair.tasks.classification import ClassificationTask
from embedding_repair.tasks.regression import RegressionTask
from tests import tiny

ROWS = 600
METHODS = ["weighted", "stacked"]


def members(seed, regression=False, noises=(1, 1.3)):
    """Noisy views of one truth. The test rows repeat the labelled ones."""
    draw, task = (
        np.random.default_rng(seed),
        (RegressionTask if regression else ClassificationTask)(list("abc")),
    )
    labels = (draw.normal(size=(ROWS, 3)) if regression else draw.integers(0, 3, ROWS)).tolist()
    folds, found = draw.permutation(np.arange(ROWS) % 3).tolist(), {}
    for number, noise in enumerate(noises):
        outputs = (
            task.linear_model.encode_targets(labels) + noise * draw.normal(size=(ROWS, 3))
        ).tolist()
        rows = {"train_ids": "x", "test_ids": "y", "labels": labels, "folds": folds}
        found[f"run-{number}"] = task.identity | rows | {"out_of_fold": outputs, "test": outputs}
    return task, labels, found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_an_ensemble_beats_its_members(seed, regression, method):
    task, labels, found = members(seed, regression)
    loss = partial(task.blender.compute_loss, is_balanced=False)
    best = min(loss(np.array(member["test"]), labels) for member in found.values())
    for outputs in combine_members(found, found["run-0"], EnsembleConfig(method=method)):
        assert loss(outputs, labels) < best


def test_weights_follow_the_members_errors():
    _, _, found = members(0, regression=True, noises=(1, 2))
    _, test = combine_members(found, found["run-0"], EnsembleConfig())
    views = np.stack([np.ravel(member["test"]) for member in found.values()], 1)
    assert np.linalg.lstsq(views, test.ravel())[0] == pytest.approx([0.8, 0.2], abs=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_a_row_is_scored_by_a_fit_that_never_saw_its_folds_labels(method):
    _, labels, found = members(0)
    held_out = np.array(found["run-0"]["folds"]) == 1
    altered = {n: m | {"labels": np.where(held_out, 0, labels).tolist()} for n, m in found.items()}
    before, after = (
        combine_members(it, it["run-0"], EnsembleConfig(method=method))[0]
        for it in (found, altered)
    )
    assert np.array_equal(before[held_out], after[held_out])
    assert not np.allclose(before[~held_out], after[~held_out])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": list("bac")}, "their order"),
        ({"train_ids": "other"}, "labelled rows' ids"),
        ({"test_ids": "other"}, "test rows' ids"),
        ({"folds": [0, 1, 2] * 200}, "its folds"),
        ({"labels": [0] * ROWS}, "its labels"),
    ],
)
def test_members_must_match(change, message):
    _, _, found = members(0)
    found["run-1"] |= change
    with pytest.raises(RepairError, match=f"run-1 differs .*{message}"):
        combine_members(found, found["run-0"], EnsembleConfig())


def test_the_tfidf_baseline_learns_from_other_folds_only():
    texts, names = zip(*tiny.sentences(300, 0), strict=True)
    task, labels, folds = (
        ClassificationTask(tiny.CLASSES),
        [*map(tiny.CLASSES.index, names)],
        [0, 1] * 150,
    )
    outputs = predict_with_tfidf(task.linear_model, texts, labels, folds, is_balanced=True)
    assert np.mean(outputs.argmax(1) == labels) > 0.9
    labels[::2] = labels[2::2] + labels[:1]
    assert np.array_equal(
        predict_with_tfidf(task.linear_model, texts, labels, folds, is_balanced=True)[::2],
        outputs[::2],
    )
