import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime import batching, hardware
from embedding_repair.core.runtime.dropout import FastDropout
from embedding_repair.core.runtime.frozen_linear import FrozenLinear
from embedding_repair.core.runtime.inference import (
    predict_low_precision,
    predict_with_fp32_fallback,
)
from embedding_repair.core.runtime.matmul import Int8Matmul
from embedding_repair.core.runtime.sparse_states import SparseHiddenStates
from embedding_repair.evaluation.probe import predict_test_outputs
from tests import tiny
from tests.helpers import predict_outputs, replace_data

needs_int8 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
TEXTS = [text for text, _ in tiny.sentences(24, 0)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("fp32", 1e-4),
        pytest.param("onednn", 1e-4, marks=needs_int8),
        ("fp16", 0.01),
        ("bf16", 0.05),
        pytest.param("int8", 0.08, marks=needs_int8),
    ],
)
def test_logits_and_gradients_match_the_stock_model(
    family, precision, tolerance, create_inputs, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "should_use_onednn", lambda slow=precision == "onednn": slow)
    precision = precision.replace("onednn", "fp32")
    model, tokenizer = tiny.build(family, width=128)
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), precision=precision)
    targets = torch.arange(len(TEXTS)) % 3
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    F.cross_entropy(expected, targets, reduction="sum").backward()

    texts = tiny.encode(inputs, TEXTS)
    ids = torch.tensor(sorted({i for text in texts for i in text.ids}))
    with inputs.model.load_frozen_model().patched(Patch(), texts) as frozen:
        rows = frozen.embedding.matrix[ids].requires_grad_()
        with frozen.embedding.substitute_rows(frozen.embedding.build_index_map(ids), rows):
            logits = frozen.forward(frozen.create_batch(texts, range(len(texts))))
        F.cross_entropy(logits, targets, reduction="sum").backward()
        layers = [layer for layer in frozen.model.modules() if isinstance(layer, FrozenLinear)]

    gradient = model.get_input_embeddings().weight.grad[ids]
    assert (logits - expected).norm() <= tolerance * expected.norm()
    # DistilBERT's head has a ReLU, whose gradient jumps where rounding changes a sign.
    slack = 2 if family == "distilbert" else 1
    assert (rows.grad - gradient).norm() <= slack * tolerance * gradient.norm()
    assert precision in {layer.precision for layer in layers}
    assert any(layer.first_token_only for layer in layers)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("share", [0, 0.05, 0.3])
def test_states_at_a_few_tokens_are_those_of_a_whole_pass(family, share, create_inputs, tmp_path):
    inputs = create_inputs(tiny.save(*tiny.build(family), tmp_path), TEXTS, precision="fp32")
    frozen, ids = (
        inputs.model.load_frozen_model(),
        torch.arange(len(inputs.model.vocabulary.tokens)),
    )
    if len(frozen.blocks) < 2:
        pytest.skip("it has no stack of layers")

    def compute_dense_states(batch, mask):
        return frozen.compute_hidden_states(batch, 1)[mask]

    with frozen.patched(Patch(), inputs.data.texts):
        batch = frozen.create_batch(inputs.data.texts, range(len(TEXTS)))
        generator = torch.Generator().manual_seed(0)
        mask = (torch.rand(batch.ids.shape, generator=generator) < share) & batch.attention_mask
        sparse, results = SparseHiddenStates(frozen, 1, inputs.data.texts[0]), []
        for compute_states in sparse, compute_dense_states:
            rows = frozen.embedding.matrix[ids].requires_grad_()
            with frozen.embedding.substitute_rows(frozen.embedding.build_index_map(ids), rows):
                states = compute_states(batch, mask)
            results.append((states, torch.autograd.grad(states[:, :5].sum(), rows)[0]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(sparse.sparse_layers) >= 3


def test_a_head_that_pools_every_token_is_computed_in_full(create_inputs, tmp_path):
    model, tokenizer = tiny.build("modernbert", classifier_pooling="mean")
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path))
    texts = tiny.encode(inputs, TEXTS)
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    assert np.allclose(predict_outputs(inputs, Patch(), texts), expected.detach(), atol=1e-5)


@needs_int8
def test_close_calls_get_the_stock_label(create_inputs, tmp_path):
    model, tokenizer = tiny.build(width=128)
    given = [text for text, _ in tiny.sentences(600, 3)]
    with torch.no_grad():
        model.classifier.bias -= model(
            **tokenizer(given, padding=True, return_tensors="pt")
        ).logits.mean(0)
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), precision="int8")
    texts = tiny.encode(inputs, given)
    expected = [tiny.CLASSES.index(name) for name in tiny.stock_labels(tmp_path, given)]
    with inputs.model.load_frozen_model().patched(Patch(), texts) as frozen:
        assert predict_low_precision(frozen, texts).argmax(1).tolist() != expected
        assert predict_with_fp32_fallback(frozen, texts).argmax(1).tolist() == expected


@needs_int8
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rows", [1, 37])
def test_int8_products_survive_outliers_and_any_scale(seed, rows):
    torch.manual_seed(seed)
    weight, inputs = torch.randn(130, 200), torch.randn(rows, 200)
    inputs[:, 7] *= 10
    inputs *= 10.0 ** torch.randint(-5, 4, (rows, 1))
    expected = inputs @ weight.T
    errors = (Int8Matmul(weight, None)(inputs) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.05


@pytest.mark.parametrize("seed", range(10))
def test_batches_hold_every_text_once_within_their_bounds(seed):
    draw = random.Random(seed)
    texts = [Example([1] * draw.randint(1, 90)) for _ in range(draw.randint(1, 200))]
    everything = list(range(len(texts)))
    batches = batching.sample_epoch_batches(texts, 16, torch.Generator().manual_seed(seed))
    assert sorted(member for batch in batches for member in batch) == everything
    groups = list(batching.split_micro_batches(texts, everything, 256, 20))
    assert sorted(member for group in groups for member in group) == everything
    for lengths in ([len(texts[member].ids) for member in group] for group in groups):
        assert max(lengths) * len(lengths) <= min(256, sum(lengths) + 20)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropout, ones = FastDropout(rate), torch.ones(301, 333)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert not torch.equal(dropped, dropout(ones))
    assert torch.equal(dropout.eval()(ones), ones)


def test_a_model_that_feels_padding_is_never_padded(create_inputs, tmp_path):
    model, tokenizer = tiny.build("fnet")
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path))
    texts = tiny.encode(inputs, TEXTS)
    expected = torch.cat([model(torch.tensor([text.ids])).logits for text in texts])
    logits = predict_outputs(inputs, Patch(), texts)
    assert np.allclose(logits, expected.detach(), atol=1e-5)


@needs_int8
def test_a_blend_of_models_gets_the_winners_of_fp32(create_inputs, tmp_path):
    model, tokenizer = tiny.build(width=128)
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path))
    inputs = replace_data(inputs, unlabeled=tiny.encode(inputs, TEXTS), test_count=len(TEXTS))
    expected = tiny.stock_logits(tmp_path, TEXTS)
    assert np.allclose(predict_test_outputs([(inputs, Patch())] * 2), expected, atol=1e-5)


def test_the_frozen_model_reverts_a_patch_and_trained_weights(broken, create_inputs):
    inputs = create_inputs(broken, TEXTS)
    first = predict_outputs(inputs, Patch(), inputs.data.texts)
    rows = Rows(torch.arange(31, 150), torch.ones(119, 32))
    patch = Patch({tiny.BERT_TABLE: rows}, {"classifier.bias": torch.ones(3)})
    assert not np.allclose(predict_outputs(inputs, patch, inputs.data.texts), first)
    frozen = inputs.model.load_frozen_model()
    with frozen.patched(patch, inputs.data.texts, trainable=["bert.pooler.dense.weight"]):
        frozen.model.bert.pooler.dense.weight.data += 1
    assert np.array_equal(predict_outputs(inputs, Patch(), inputs.data.texts), first)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_16_bit_weights_are_used_as_they_are_stored(family, create_inputs, tmp_path):
    model, tokenizer = tiny.build(family)
    inputs = create_inputs(
        tiny.save(model.bfloat16(), tokenizer, tmp_path), TEXTS, precision="bf16"
    )
    texts, expected = inputs.data.texts, tiny.stock_logits(tmp_path, TEXTS)
    with inputs.model.load_frozen_model().patched(Patch(), texts) as frozen:
        actual = predict_low_precision(frozen, texts)
        layers = [layer for layer in frozen.model.modules() if isinstance(layer, FrozenLinear)]
        assert all(layer._matmul.weight.data_ptr() == layer.weight.data_ptr() for layer in layers)
        assert (len(layers) > 9, frozen.embedding.matrix.dtype) == (True, torch.float32)
        assert np.allclose(actual, expected, atol=0.02)
        with frozen.force_fp32():
            assert np.allclose(predict_low_precision(frozen, texts), expected, atol=1e-5)


def test_a_precision_that_ruins_the_gradients_gives_way_to_fp32(
    create_inputs, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "choose_precision", lambda *_, **__: "bf16")
    for offset, precision in (0, "bf16"), (5000, "fp32"):
        model, tokenizer = tiny.build(initializer_range=0.3)
        for layer in model.bert.encoder.layer:
            # The same for every key, so that exact attention does not see it.
            layer.attention.self.key.bias.data += offset
        inputs = create_inputs(tiny.save(model, tokenizer, tmp_path / precision), TEXTS)
        frozen = inputs.model.load_frozen_model()
        with frozen.patched(Patch(), inputs.data.texts, trainable=()):
            assert frozen.precision == precision


@needs_int8
def test_huge_keys_do_not_spoil_the_low_precision_outputs(create_inputs, tmp_path):
    model, tokenizer = tiny.build(width=128, initializer_range=0.1)
    for layer in model.bert.encoder.layer:
        layer.attention.self.key.bias.data += 5000
    texts = [" ".join(TEXTS[start : start + 3]) for start in range(20)]
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), texts, precision="int8")
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach().numpy()
    error = predict_outputs(inputs, Patch(), inputs.data.texts) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)


@needs_int8
def test_a_width_that_int8_does_not_suit_is_computed_in_fp32(create_inputs, tmp_path):
    model, tokenizer = tiny.build(width=130)
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), TEXTS, precision="int8")
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    assert np.allclose(predict_outputs(inputs, Patch(), inputs.data.texts), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("seed", range(5))
def test_a_long_texts_start_gives_the_tokens_that_all_of_it_would(
    family, seed, create_inputs, tmp_path
):
    vocabulary, draw = (
        create_inputs(tiny.save(*tiny.build(family), tmp_path)).model.vocabulary,
        random.Random(seed),
    )
    words = [*tiny.WORDS[:9], "xyz", "q" * 120, " " * 90, "\n", "\u4e00"]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 60))) for _ in range(40)]
    known = vocabulary.tokenizer(texts, truncation=True, max_length=12)["input_ids"]
    assert [ids for ids, _ in vocabulary.sequences.encode(texts, 12)] == known
    whole = vocabulary.tokenizer(texts)["input_ids"]
    assert vocabulary.sequences.count_truncated(texts, 12) == sum(len(ids) > 12 for ids in whole)
