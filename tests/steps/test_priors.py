import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.linear_model import Ridge

from embedding_repair import repair
from embedding_repair.core.checkpoint.damage import BrokenRow, TableDamage
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.vocabulary import Spelling
from embedding_repair.core.config import SpellingConfig
from embedding_repair.core.ridge import predict_sparse_ridge
from embedding_repair.core.training.loop import TrainingResult
from embedding_repair.estimators import candidate_rows
from embedding_repair.estimators.spelling.lexical_neighbors import fit_neighbor_weights
from embedding_repair.estimators.spelling.ngram_ridge import estimate_rows_from_spelling
from tests import tiny
from tests.helpers import call_step

TEXTS = [text for text, _ in tiny.sentences(400, 5)]


def create_damage(size, ids, reason="zero"):
    return TableDamage("", size, 1, True, [BrokenRow(i, "", reason, "") for i in ids], [])


def create_spellings(*words):
    return [Spelling(word, True) for word in words]


def estimate_rows(matrix, spellings, damage, config):
    """Run the estimator on `spellings` that belong to no real model."""
    model = SimpleNamespace(
        spelling=config, device=torch.device("cpu"), get_spellings=lambda _: spellings
    )
    return estimate_rows_from_spelling(model, matrix, damage, config.spread)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [30, 70])
def test_ridge_agrees_with_scikit_learn(seed, columns):
    features = sparse.random(120, 60, 0.1, "csr", rng=seed)
    targets = np.random.default_rng(seed).normal(2, 1, (100, columns))
    expected = Ridge(3).fit(features[:100].toarray(), targets).predict(features[100:].toarray())
    found = predict_sparse_ridge(features[:100], torch.tensor(targets).float(), features[100:], 3)
    assert np.abs(found.numpy() - expected).max() < 0.03


def test_spelling_recovers_rows_made_of_a_stem_and_an_ending():
    torch.manual_seed(0)
    words = tiny.WORDS[:90]
    truth = (torch.randn(18, 1, 32) + 0.5 * torch.randn(5, 32)).flatten(0, 1)
    ids = list(range(0, 90, 7))
    matrix = truth.index_fill(0, torch.tensor(ids), torch.nan)
    estimates = estimate_rows(
        matrix, create_spellings(*words), create_damage(90, ids), SpellingConfig()
    )
    assert F.cosine_similarity(estimates, truth[ids]).mean() > 0.7


def test_a_token_is_never_its_own_neighbor():
    ids, rows = torch.arange(len(tiny.WORDS)), torch.randn(len(tiny.WORDS), 8)
    neighbors, _ = fit_neighbor_weights(
        create_spellings(*tiny.WORDS), ids, rows, ids, SpellingConfig()
    )
    assert (neighbors != ids[:, None]).all()


def test_a_few_rows_of_a_large_table_are_estimated_from_a_part_of_it(monkeypatch):
    monkeypatch.setattr(candidate_rows, "EXTRA_ANCHOR_COUNT", 8)
    torch.manual_seed(0)
    stems = sorted({"".join(random.Random(n).choices(tiny.LETTERS, k=6)) for n in range(1000)})
    words = create_spellings(*(stem + ending for stem in stems for ending in tiny.ENDINGS))
    truth = (torch.randn(len(stems), 1, 32) + 0.5 * torch.randn(5, 32)).flatten(0, 1)
    damage = create_damage(len(words), [7, 1200, 2603, 4999])
    ids = candidate_rows.select_candidate_rows(words, damage)
    assert len(ids) < len(words) / 4
    matrix = torch.full_like(truth, torch.nan).index_copy(0, ids, truth[ids])
    estimates = estimate_rows(
        matrix.index_fill(0, damage.ids, torch.nan), words, damage, SpellingConfig()
    )
    assert F.cosine_similarity(estimates, truth[damage.ids]).min() > 0.85


def test_the_substring_fill():
    matrix = torch.tensor([[1.0, 0], [0, 3], [8, 6], [0, 0], [0, 0]])
    arguments = (
        matrix,
        create_spellings("sun", "set", "moon", "sunset", "x"),
        create_damage(5, [3, 4]),
    )
    assert estimate_rows(*arguments, SpellingConfig(method="substrings")).tolist() == [
        [0.5, 1.5],
        [3, 3],
    ]


def test_the_mean_fill(broken):
    result, matrix = repair(broken, recipe="mean"), tiny.weights(broken)[tiny.BERT_TABLE]
    assert torch.allclose(tiny.rows(result).values, matrix[matrix.any(1)].mean(0))


@pytest.mark.parametrize(
    ("family", "word"), [("bert", "hurt"), ("roberta", "Ġhurt"), ("xlm-roberta", "▁hurt")]
)
def test_spellings_are_the_same_for_every_kind_of_vocabulary(family, word, create_inputs, tmp_path):
    vocabulary = create_inputs(tiny.save(*tiny.build(family), tmp_path)).model.vocabulary
    assert vocabulary.spellings[vocabulary.ids[word]] == Spelling("hurt", True)
    assert Spelling("s", False) in vocabulary.spellings


@pytest.mark.parametrize("mirrors", [True, False])
def test_cls_is_copied_from_position_zero_only_where_that_stands_out(
    mirrors, create_inputs, tmp_path
):
    model, tokenizer = tiny.build()
    positions = model.bert.embeddings.position_embeddings.weight.data
    positions[0] *= 5 if mirrors else 1
    tiny.break_rows(model, [tokenizer.cls_token_id])
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path))
    result = call_step("structure_prior", inputs)
    assert tiny.rows(result).values.tolist() == [positions[0].tolist()] * mirrors
    assert ("does not mirror" in result.note) != mirrors


@pytest.fixture
def sinkless(create_inputs, tmp_path):
    model, tokenizer = tiny.build()
    for layer in model.bert.encoder.layer:
        # Every query looks for whatever is large in channel 0.
        layer.attention.self.query.bias.data.fill_(1)
        layer.attention.self.key.weight.data[:, 0] = 0.2
    model.bert.embeddings.word_embeddings.weight.data[:, 0] = -0.1
    tiny.break_rows(model, [tokenizer.sep_token_id])
    return create_inputs(tiny.save(model, tokenizer, tmp_path), TEXTS), tokenizer.sep_token_id


def test_sep_becomes_the_sink_again(sinkless):
    inputs, sep = sinkless
    result = call_step("structure_prior", inputs)
    assert tiny.rows(result).ids.tolist() == [sep]
    assert tiny.rows(result).values[0].argmax() == 0
    assert result.losses[-1] < 0.5 * result.losses[0]


def test_a_false_sink_is_trained_again(sinkless, monkeypatch):
    """The first run's row floods every layer, and the second's is the healthy one."""
    inputs, sep = sinkless
    rows = iter([5.0, 0.0625, 5.0])
    seeds = []

    def train(frozen, trainable_rows, texts, loss, config):
        seeds.append(config.seed)
        row = torch.zeros(1, frozen.embedding.matrix.shape[1])
        row[0, 0] = next(rows)
        return TrainingResult(Patch({frozen.table_name: Rows(trainable_rows[0].ids, row)}), [])

    monkeypatch.setattr("embedding_repair.steps.special_tokens.boundaries.train_rows", train)
    result = call_step("structure_prior", inputs)
    assert (seeds, tiny.rows(result).ids.tolist(), tiny.rows(result).values[0, 0]) == (
        [0, 1],
        [sep],
        0.0625,
    )


@pytest.mark.parametrize("method", ["masked", "inversion"])
def test_context_moves_only_frequent_broken_rows(method, broken, create_inputs):
    inputs = create_inputs(
        broken, TEXTS, {"context_prior.method": method, "context_prior.min_count": 30}
    )
    texts, result = inputs.data.texts, call_step("context_prior", inputs)
    frequent = {
        i
        for i in inputs.model.damage.input_table.ids.tolist()
        if sum(i in text.ids for text in texts) >= 30
    }
    special = set(inputs.model.vocabulary.special_ids)
    assert set(tiny.rows(result).ids.tolist()) - special == frequent - special != set()
    assert tiny.rows(result).values.any(1).all()


def test_a_step_that_does_not_fit_says_why(broken, create_inputs, tmp_path):
    result = call_step("context_prior", create_inputs(broken, TEXTS[:5]))
    assert result.summarize("context").startswith("context: skipped (it needs texts of")
    decoder = create_inputs(tiny.save(*tiny.build("gpt2"), tmp_path))
    assert "mask token" in call_step("context_prior", decoder).note
    assert "not an encoder" in call_step("structure_prior", decoder).note
