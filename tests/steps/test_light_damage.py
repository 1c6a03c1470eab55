"""Texts that hold no broken token are left unread. Scores and the polish stay the same."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embedding_repair import pipeline
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.state import RepairState
from embedding_repair.core.training import loop
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.statistics import count_document_frequencies
from embedding_repair.core.types import TextSplits
from embedding_repair.data.dataset import load_dataset
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.pipeline.scoring import PreviousOutputs, compute_outputs
from embedding_repair.steps import STEPS
from embedding_repair.steps.context import step as context_step
from tests.helpers import predict_outputs


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of texts in each pass."""
    sizes, forward = [], FrozenModel.forward

    def record_batch_size(frozen, batch):
        sizes.append(len(batch.indices))
        return forward(frozen, batch)

    monkeypatch.setattr(FrozenModel, "forward", record_batch_size)
    return sizes


def create_lightly_damaged_inputs(model, train_file, seed):
    """Two words count as broken, and every third label is held out."""
    checkpoint = open_source(model)
    data = load_dataset(checkpoint, train_file, None, RepairConfig())
    inputs = RepairInputs.from_texts(checkpoint, TextSplits(data.train_texts), RepairConfig())
    counts = count_document_frequencies(inputs.data.labeled, inputs.model.damage.input_table.size)
    words = ((counts >= 10) & (counts < 60)).nonzero()[:, 0].tolist()
    settings = {"detect.ids": random.Random(seed).sample(words, 2), "runtime.precision": "fp32"}
    inputs = RepairInputs.from_texts(
        checkpoint, TextSplits(data.train_texts), RepairConfig().with_settings(settings)
    )
    return inputs.with_labels(data.task, data.targets, data.groups, range(0, len(data.targets), 3))


@pytest.mark.parametrize("seed", range(3))
def test_each_steps_outputs_are_those_of_a_full_reading(intact, train_file, seed):
    inputs = create_lightly_damaged_inputs(intact, train_file, seed)
    state, checked = RepairState(), []
    for name, step in STEPS.items():
        state = pipeline.run_steps(inputs, state, [name])
        if (result := state.results[name]).patch:
            examples = (inputs if step.uses_labels else inputs.without_labels()).scored_examples
            assert np.allclose(
                result.outputs, predict_outputs(inputs, state.patch, examples), atol=1e-4
            )
            checked.append(name)
    assert {"spell_prior", "polish"} <= set(checked)


def test_only_the_texts_with_a_changed_word_are_scored_again(intact, train_file, batch_sizes):
    inputs = create_lightly_damaged_inputs(intact, train_file, 0).without_labels()
    before, word = (
        compute_outputs(inputs, Patch(), "unrepaired"),
        inputs.model.damage.input_table.ids[:1],
    )
    for ids, expected in (
        (word, sum(int(word) in it.ids for it in inputs.scored_examples)),
        (
            torch.tensor([inputs.model.vocabulary.tokenizer.mask_token_id]),
            len(inputs.scored_examples),
        ),
    ):
        patch = Patch(
            {
                inputs.model.tables[0].name: Rows(
                    ids, torch.ones(1, inputs.model.tables[0].hidden_size)
                )
            }
        )
        batch_sizes.clear()
        compute_outputs(inputs, patch, "polish", PreviousOutputs(before, patch))
        assert sum(batch_sizes) == expected


@pytest.mark.parametrize("seed", range(3))
def test_skipping_unaffected_texts_trains_the_same_rows(intact, train_file, seed, batch_sizes):
    inputs = create_lightly_damaged_inputs(intact, train_file, seed)
    frozen, examples = inputs.model.load_frozen_model(), inputs.data.training
    ids = inputs.model.damage.input_table.ids

    def compute_loss(batch):
        targets = torch.tensor([example.target for example in batch.examples])
        return F.cross_entropy(frozen.forward(batch), targets, reduction="sum")

    def train_deltas(config):
        batch_sizes.clear()
        rows = [TrainableRows(frozen.table_name, ids, torch.ones(2))]
        result = loop.train_rows(frozen, rows, examples, compute_loss, config)
        return result.patch.tables[frozen.table_name].values - frozen.embedding.matrix[ids], sum(
            batch_sizes
        )

    config = TrainingConfig(
        title="Test",
        steps=50,
        batch_size=4,
        lr=1e-3,
        seed=seed,
        schedule="constant",
        normalize=True,
    )
    with frozen.patched(Patch(), examples):
        expected, full_count = train_deltas(config)
        actual, reduced_count = train_deltas(replace(config, skips_unaffected=True))
    assert (expected - actual).norm() < 0.01 * expected.norm()
    assert reduced_count < full_count / 2


@pytest.mark.parametrize(("match_count", "total"), [(3, 8), (3, 100), (40, 100), (100, 100)])
def test_the_context_prior_selects_every_matching_text_and_enough_others(match_count, total):
    texts = [Example([int(index < match_count), 2 + index]) for index in range(total)]
    selected = context_step._select_texts(texts, torch.tensor([1]), min_count=20)
    assert selected[:match_count] == texts[:match_count]
    assert len(selected) == max(match_count, min(total, 20))
