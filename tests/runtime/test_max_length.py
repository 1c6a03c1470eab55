"""Predictions and comparisons read a text up to the model's own limit."""

import random

import pytest
import torch
import transformers as tf

from embedding_repair import compare, predict, repair
from embedding_repair.core.runtime.frozen_model import FrozenModel
from tests import heads, tiny

MODEL_LIMIT = 700


def create_texts(word_count, seed=0):
    """The texts differ only in their last 40 words."""
    generator = random.Random(seed)
    prefix = generator.choices(tiny.FILLERS, k=word_count - 40)
    return [" ".join(prefix + [generator.choice(tiny.WORDS[:90])] * 40) for _ in range(6)]


def save_long_model(directory, family="bert", **options):
    options |= {"max_position_embeddings": MODEL_LIMIT, "initializer_range": 0.3}
    model, tokenizer = tiny.build(family, **options)
    tokenizer.model_max_length = MODEL_LIMIT - 2
    return tiny.save(model, tokenizer, directory)


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
@pytest.mark.parametrize("word_count", [200, 600])
def test_predictions_equal_those_of_transformers(family, word_count, tmp_path):
    source = save_long_model(tmp_path, family, id2label={0: "score"})
    texts = [*create_texts(word_count), "hurt"]
    expected = tiny.stock_logits(source, texts)
    assert expected[:-1].std() > 0.01
    assert torch.allclose(torch.tensor(predict(source, texts)), expected, atol=1e-3)


def test_submission_reads_past_the_training_length(tmp_path, capsys):
    source, texts = save_long_model(tmp_path / "source"), create_texts(600)
    tiny.edit_weights(source, lambda tensors: tensors[tiny.BERT_TABLE][31:120:4].zero_())
    train, settings = [*zip(texts, tiny.CLASSES * 2, strict=True)], {"submit.probabilities": True}
    repair(source, train=train, test=texts, out=tmp_path / "out", settings=settings)
    rows = tiny.read_csv(tmp_path / "out/submission.csv")[1:]
    actual = torch.tensor([[*map(float, row[2:])] for row in rows])
    expected = tiny.stock_logits(tmp_path / "out/model", texts).softmax(1)
    assert torch.allclose(actual, expected, atol=1e-3)
    assert capsys.readouterr().err.count("6 texts were truncated to 512 tokens") == 1


@pytest.mark.parametrize("head", ["classifier", "choice", "embedder", "body"])
def test_compare_sees_a_difference_after_token_512(head, tmp_path, capsys):
    loader = {
        "classifier": tf.AutoModelForSequenceClassification,
        "choice": tf.AutoModelForMultipleChoice,
    }.get(head, tf.AutoModel)
    reference, changed = (save_long_model(tmp_path / name, loader=loader) for name in "ab")
    name = next(name for name in tiny.weights(changed) if "word_embeddings" in name)
    tiny.edit_weights(changed, lambda tensors: tensors[name][31:121].neg_())
    texts, settings = create_texts(600), {}
    if head == "embedder":
        heads.as_embedder(reference), heads.as_embedder(changed)
    if head == "choice":
        texts = [{"context": text, "a": "ban", "b": "kon"} for text in texts]
        settings = {"data.choice_columns": ["a", "b"]}

    def measure_difference(settings):
        scores = compare(changed, reference, texts, settings=settings)
        return scores["divergence"] if "divergence" in scores else 1 - scores["cosine"]

    assert measure_difference(settings) > 1e-5
    assert "truncated" not in capsys.readouterr().err
    assert measure_difference(settings | {"runtime.max_length": 512}) < 1e-6
    assert "6 texts were truncated to 512 tokens" in capsys.readouterr().err


def test_long_sequences_get_neither_gradients_nor_attention_maps(tmp_path, monkeypatch):
    source, calls, run = save_long_model(tmp_path), set(), FrozenModel.run

    def record_call(frozen, batch, **options):
        result = run(frozen, batch, **options)
        if batch.ids.shape[1] > 512:
            calls.add((result.logits.requires_grad, frozen.model.config._attn_implementation))
        return result

    monkeypatch.setattr(FrozenModel, "run", record_call)
    predict(source, create_texts(600))
    assert calls == {(False, "sdpa")}
