"""The folds share steps, and each still reads its own texts once."""

import random
from dataclasses import replace

import pytest
import torch

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.training import loop
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.steps.polish import shared, supervised
from embedding_repair.steps.polish import step as polish_step
from embedding_repair.tasks.classification import ClassificationTask
from tests import tiny
from tests.helpers import call_step, replace_data

PAIRS = tiny.sentences(240, 7)
LABELS = [tiny.CLASSES.index(label) for _, label in PAIRS]
ROWS = range(len(PAIRS))


@pytest.fixture(scope="module")
def inputs(broken, create_inputs):
    inputs = create_inputs(broken)
    return replace_data(inputs, labeled=tiny.encode(inputs, [text for text, _ in PAIRS]))


def attach_labels(inputs, labels=LABELS, held_out=()):
    """Each text is its own group, so its group tells its row."""
    return inputs.with_labels(ClassificationTask(tiny.CLASSES), labels, ROWS, held_out)


def draw_folds(count, seed):
    return random.Random(seed).sample([row % count for row in ROWS], len(ROWS))


def train_snapshots(inputs, folds):
    config = inputs.config.get_step_config("polish")
    return shared.train_snapshots(inputs.model, inputs.data, RepairState(), folds, config)


def polish_fold(inputs, folds, fold, labels=LABELS):
    inputs = replace_data(inputs, snapshots=train_snapshots(attach_labels(inputs, labels), folds))
    return call_step(
        "polish", attach_labels(inputs, labels, [row for row in ROWS if folds[row] == fold])
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_paused_fit_ends_where_an_unbroken_one_does(inputs, seed):
    texts, pause = inputs.data.labeled[:1], random.Random(seed).randint(1, 11)
    frozen, ids = inputs.model.load_frozen_model(), torch.tensor(texts[0].ids).unique()
    rows = [TrainableRows(frozen.table_name, ids, torch.linspace(0.5, 1, len(ids)))]
    config = TrainingConfig(
        title="", steps=12, batch_size=1, lr=0.01, seed=0, warmup=0.3, schedule="linear"
    )
    config = replace(config, weight_decay=2.0, awp=0.01, awp_start=0.5)

    def train(optimizer_state=None, **changes):
        return loop.train_rows(
            frozen,
            rows,
            texts,
            lambda batch: frozen.forward(batch)[0, 0],
            replace(config, **changes),
            optimizer_state=optimizer_state,
        )

    with frozen.patched(Patch(), texts):
        expected, first = train(), train(steps=pause, later_steps=12 - pause)
        for _ in range(2):
            rest = train(first.optimizer_state, steps=12 - pause, earlier_steps=pause)
            assert torch.equal(tiny.rows(rest).values, tiny.rows(expected).values)
            assert first.losses + rest.losses == expected.losses


@pytest.mark.parametrize("count", [4, 5, 7])
def test_every_fit_reads_each_of_its_texts_once(inputs, count, monkeypatch):
    folds, read, train_rows = draw_folds(count, count), [], loop.train_rows

    def spy(frozen, rows, examples, *args, **kwargs):
        read.append([example.group for example in examples])
        return train_rows(frozen, rows, examples, *args, **kwargs)

    for module in shared, supervised:
        monkeypatch.setattr(module, "train_rows", spy)
    inputs = replace_data(inputs, snapshots=train_snapshots(attach_labels(inputs), folds))
    assert read == [snapshot.indices for snapshot in inputs.data.snapshots]
    for fold in range(count):
        part = attach_labels(inputs, held_out=[row for row in ROWS if folds[row] == fold])
        assert call_step("polish", part).patch
        assert sorted(shared.find_snapshot(part.data).indices + read[-1]) == [
            it for it in ROWS if folds[it] != fold
        ]
    assert sum(map(len, read)) < 0.7 * (count - 1) * len(ROWS)


@pytest.mark.parametrize("fold", range(5))
def test_only_its_own_labels_reach_a_fold(inputs, fold):
    folds = draw_folds(5, fold)
    expected = tiny.rows(polish_fold(inputs, folds, fold)).values
    for altered in fold, (fold + 1) % 5, (fold + 3) % 5:
        labels = [0 if folds[row] == altered else LABELS[row] for row in ROWS]
        found = tiny.rows(polish_fold(inputs, folds, fold, labels)).values
        assert torch.equal(found, expected) == (altered == fold)


@pytest.mark.parametrize(
    "settings",
    [
        {"polish.share_steps": False},
        {"polish.epochs": 2.0},
        {"polish.patience": 1},
        {"polish.pseudo_labels": True},
        {"finetune.layers": 1},
    ],
)
def test_nothing_is_shared_beyond_a_plain_single_pass(inputs, settings):
    inputs = replace(inputs, config=inputs.config.with_settings(settings))
    assert train_snapshots(attach_labels(inputs), draw_folds(5, 0)) == []


def test_a_fit_that_goes_back_to_an_earlier_state_starts_afresh(inputs, monkeypatch):
    rows = tiny.rows(call_step("polish", attach_labels(inputs)))
    rollback = StepResult(Patch({tiny.BERT_TABLE: rows}))
    monkeypatch.setattr(polish_step, "select_initial_state", lambda *_: rollback)
    folds = draw_folds(5, 0)
    alone = call_step(
        "polish", attach_labels(inputs, held_out=[row for row in ROWS if folds[row] == 0])
    )
    assert torch.equal(tiny.rows(polish_fold(inputs, folds, 0)).values, tiny.rows(alone).values)
