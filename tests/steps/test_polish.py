from dataclasses import replace

import pytest
import torch

from embedding_repair import RepairError
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.runtime import runner
from embedding_repair.core.split import split_groups
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.regularizers import EarlyStopping
from embedding_repair.tasks.classification import ClassificationTask
from tests import tiny
from tests.helpers import call_step, replace_data

PAIRS = tiny.sentences(240, 7)
LABELS = [tiny.CLASSES.index(label) for _, label in PAIRS]


@pytest.fixture(scope="module")
def inputs(broken, create_inputs):
    return create_inputs(broken)


@pytest.fixture(scope="module")
def texts(inputs):
    return tiny.encode(inputs, [text for text, _ in PAIRS])


def polish_rows(inputs, texts, unlabeled=(), **settings):
    config = inputs.config.with_settings(
        {f"polish.{key}": value for key, value in settings.items()}
    )
    inputs = replace_data(replace(inputs, config=config), labeled=texts, unlabeled=list(unlabeled))
    inputs = inputs.with_labels(ClassificationTask(tiny.CLASSES), LABELS, range(len(texts)))
    return tiny.rows(call_step("polish", inputs))


@pytest.mark.parametrize("min_count", [1, 4, 20])
def test_min_count_decides_which_broken_rows_move(inputs, texts, min_count):
    expected = [
        i
        for i in inputs.model.damage.input_table.ids.tolist()
        if sum(i in text.ids for text in texts) >= min_count
    ]
    assert polish_rows(inputs, texts, min_count=min_count).ids.tolist() == expected


def test_special_rows_only(inputs, texts):
    assert (
        polish_rows(inputs, texts, rows="special").ids.tolist()
        == inputs.model.vocabulary.sequences.boundary_ids
    )


def test_the_seed_alone_decides_the_result(inputs, texts):
    first = polish_rows(inputs, texts, dropout=True).values
    torch.rand(3)
    assert torch.equal(first, polish_rows(inputs, texts, dropout=True).values)
    assert not torch.equal(first, polish_rows(inputs, texts, dropout=True, seed=1).values)
    assert not torch.equal(first, polish_rows(inputs, texts).values)


def test_splitting_a_batch_to_save_memory_changes_nothing(
    inputs, texts, broken, create_inputs, monkeypatch
):
    whole = polish_rows(inputs, texts).values
    monkeypatch.setattr(runner, "CPU_LIMITS", (30, 0))
    # A model reads CPU_LIMITS when it is loaded.
    inputs = create_inputs(broken)
    assert inputs.model.load_frozen_model().max_tokens == 30
    assert torch.allclose(polish_rows(inputs, texts).values, whole, atol=1e-4)


def test_only_confident_pseudo_labels_join(inputs, texts):
    more = tiny.encode(inputs, [text for text, _ in tiny.sentences(300, 8)])
    plain = polish_rows(inputs, texts, more, min_count=5)
    assert torch.equal(
        polish_rows(
            inputs, texts, more, min_count=5, pseudo_labels=True, pseudo_confidence=1
        ).values,
        plain.values,
    )
    assert len(
        polish_rows(inputs, texts, more, min_count=5, pseudo_labels=True, pseudo_confidence=0.5)
    ) > len(plain)


def test_divergence_is_an_error_not_a_patch(inputs, texts):
    with pytest.raises(RepairError, match="diverged"):
        polish_rows(inputs, texts, lr=1e37)


def test_the_learning_rate_rises_and_then_falls():
    config = TrainingConfig(
        title="", steps=10, batch_size=1, lr=1, seed=0, warmup=0.2, schedule="linear"
    )
    assert [config.compute_lr_factor(step, 10) for step in (0, 1, 2, 6, 9)] == [
        0.5,
        1,
        1,
        0.5,
        0.125,
    ]


def test_the_cosine_schedule_falls_slowly_at_both_ends():
    config = TrainingConfig(
        title="", steps=10, batch_size=1, lr=1, seed=0, warmup=0.2, schedule="cosine"
    )
    shares = [config.compute_lr_factor(step, 10) for step in (0, 2, 4, 6, 8)]
    assert shares == pytest.approx([0.5, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_weight_decay_holds_rows_near_their_start(inputs, texts):
    # Rows begin at zero here.
    free, held = (
        polish_rows(inputs, texts, weight_decay=decay).values.norm() for decay in (0.0, 500.0)
    )
    assert held < 0.5 * free


def train_single_row(inputs, texts, compute_loss, create_stopping=None, **options):
    """Return the result, the row's delta and its initial norm. `compute_loss` takes the delta."""
    frozen, ids = inputs.model.load_frozen_model(), inputs.model.damage.input_table.intact_ids[-1:]
    config = TrainingConfig(title="", batch_size=len(texts), seed=0, schedule="constant", **options)
    initial = frozen.embedding.matrix[ids[0]].clone()

    def get_delta():
        return frozen.embedding.get_rows(ids)[0] - initial

    with frozen.patched(Patch(), texts):
        result = train_rows(
            frozen,
            [TrainableRows(frozen.table_name, ids, torch.ones(1))],
            texts,
            lambda _: compute_loss(get_delta()),
            config,
            early_stopping=create_stopping and create_stopping(get_delta),
        )
    return result, tiny.rows(result).values[0] - initial, initial.norm().item()


def test_early_stopping_keeps_the_best_epoch(inputs, texts):
    def best_at_three(row):
        return EarlyStopping(lambda: abs(row()[0].item() - 3), patience=2)

    result, shift, _ = train_single_row(
        inputs, texts[:1], lambda row: -row[0], best_at_three, steps=20, lr=1
    )
    assert shift[0] == pytest.approx(3, abs=1e-3)
    assert len(result.losses) == 5


def test_validation_texts_are_not_trained_on(inputs, texts):
    kept, _ = split_groups(range(len(texts)), 0.5, 0)
    expected = [
        i
        for i in inputs.model.damage.input_table.ids.tolist()
        if sum(i in texts[row].ids for row in kept) >= 2
    ]
    assert polish_rows(inputs, texts, patience=1, validation_share=0.5).ids.tolist() == expected


def test_awp_takes_its_gradient_uphill_and_leaves_no_trace(inputs, texts):
    seen = []

    def loss(row):
        seen.append(row.detach()[0].item())
        return row[0]

    _, shift, norm = train_single_row(
        inputs, texts[:1], loss, steps=2, lr=1, awp=0.1, awp_start=0.5
    )
    assert seen == pytest.approx([0, -1, -1 + 0.1 * norm], abs=1e-4)
    assert shift[0] == pytest.approx(-2, abs=1e-4)


def test_normalizing_keeps_one_steep_batch_from_freezing_the_rest(inputs, texts):
    def measure_distance(normalize):
        slopes = iter([1000.0] + [1.0] * 29)
        options = {"steps": 30, "lr": 1, "normalize": normalize}
        return train_single_row(inputs, texts[:1], lambda row: -next(slopes) * row[0], **options)[
            1
        ][0]

    assert measure_distance(True) == pytest.approx(30, abs=0.01)
    assert measure_distance(False) < 10
