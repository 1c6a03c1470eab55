"""`detect.ignore`, and stock models that need no such setting."""

import random

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, detect, repair
from tests import tiny


def ignore_ids(tokenizer, token_ids):
    return {"detect.ignore": tokenizer.convert_ids_to_tokens(token_ids)}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_ignored_rows_are_neither_repaired_nor_learned_from(family, seed, tmp_path):
    loader = tf.AutoModelForCausalLM if family == "llama" else tf.AutoModelForMaskedLM
    model, tokenizer = tiny.build(family, loader=loader)
    faulty_ids = random.Random(seed).sample(range(5, len(tokenizer)), 12)
    ignored_ids, broken_ids = faulty_ids[:6], sorted(faulty_ids[6:])
    head = model.get_output_embeddings()
    for layer in (model.get_input_embeddings(), head):
        layer.weight.data[faulty_ids[::2]] = 0
        layer.weight.data[faulty_ids[1::2]] *= 100
    if head.bias is not None:
        head.bias.data.normal_()[faulty_ids] = 0
    source, out = tiny.save(model, tokenizer, tmp_path / "source"), tmp_path / "out"
    result = repair(source, out=out, recipe="mean", settings=ignore_ids(tokenizer, ignored_ids))
    assert list(tiny.changed_rows(source, out / "model").values()) == [broken_ids] * 2
    for table, damage in result._inputs.model.checked_tables:
        assert set(range(5, len(tokenizer))) - set(damage.intact_ids.tolist()) == set(faulty_ids)
        mean = table.read()[damage.intact_ids].mean(0)
        if rows := result.patch.tables.get(table.name):
            assert torch.allclose(rows.values, mean, atol=1e-6)


def test_ignored_suspect_is_not_listed(tmp_path):
    model, tokenizer = tiny.build()
    model.get_input_embeddings().weight.data[[7, 8]] *= 0.05
    source, settings = tiny.save(model, tokenizer, tmp_path), ignore_ids(tokenizer, [7, 9])
    assert [row.id for row in detect(source, settings=settings).suspect] == [8]
    damage = detect(source, settings=settings | {"detect.suspects": True})
    assert [row.id for row in damage.broken] == [8]
    assert (7 in damage.input_table.intact_ids, 9 in damage.input_table.intact_ids) == (False, True)


def test_ignored_row_may_be_unlike_the_donor(tmp_path):
    model, tokenizer = tiny.build()
    matrix = model.get_input_embeddings().weight.data
    token_ids = [tokenizer.convert_tokens_to_ids(it) for it in ("walking", "cheering")]
    for stem in (it for stems in tiny.STEMS.values() for it in stems):
        forms = tokenizer.convert_tokens_to_ids([stem + ending for ending in tiny.ENDINGS])
        matrix[forms] = matrix[forms[0]] + 0.3 * matrix[forms]
    donor = tiny.save(model, tokenizer, tmp_path / "donor")
    matrix[token_ids] *= -1
    source = tiny.save(model, tokenizer, tmp_path / "source")
    assert [row.id for row in detect(source, donor=donor).broken] == token_ids
    damage = detect(source, donor=donor, settings={"detect.ignore": ["walking"]})
    assert [row.id for row in damage.broken] == token_ids[1:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"detect.ignore": ["hurtful"]}, "detect.ignore: 'hurtful' is not a token"),
        ({"detect.ignore": ["a"], "detect.tokens": ["a"]}, "'a' is in .* detect.tokens"),
        ({"detect.ignore": ["a"], "detect.ids": [5]}, "'a' is in .* detect.ids, as 5"),
        ({"detect.ignore": ["b"]}, "the row of 'b' .* is not finite"),
    ],
)
def test_invalid_ignore_is_refused(settings, message, tmp_path):
    model, tokenizer = tiny.build()
    tiny.break_rows(model, [6], torch.nan)
    with pytest.raises(RepairError, match=message):
        detect(tiny.save(model, tokenizer, tmp_path), settings=settings)


def test_missing_row_can_be_ignored_unless_the_table_grows(tmp_path):
    model, tokenizer = tiny.build()
    tiny.break_rows(model, [40])
    tokenizer.add_tokens(["quiv", "vexy"])
    source, out = tiny.save(model, tokenizer, tmp_path / "source"), tmp_path / "out"
    repair(source, out=out, settings={"detect.ignore": ["quiv", "vexy"]})
    assert tiny.changed_rows(source, out / "model") == {tiny.BERT_TABLE: [40]}
    with pytest.raises(RepairError, match=r"the row of 'quiv' .* is missing"):
        detect(source, settings={"detect.ignore": ["quiv"]})


def test_unseen_added_token_is_a_suspect_if_a_trained_one_follows(tmp_path):
    tokenizer = tf.BertTokenizer(vocab={f"w{i}" if i else "[UNK]": i for i in range(990)})
    tokenizer.add_tokens(["<|unseen|>", "<|trained|>", "<|new|>"], special_tokens=True)
    model, _ = tiny.build("llama", loader=tf.AutoModelForCausalLM, vocab_size=len(tokenizer))
    unseen_id, new_id = tokenizer.convert_tokens_to_ids(["<|unseen|>", "<|new|>"])
    head, identical_ids = model.lm_head.weight.data, [300, 450, 700, unseen_id, new_id]
    head[identical_ids] = head[300] + 1e-5 * head[identical_ids]
    # Tokens that hardly ever occurred lie around those that never did.
    head[[20, 21, 22]] = head[300] + 0.1 * head[[20, 21, 22]]
    damage = detect(tiny.save(model, tokenizer, tmp_path))
    assert [row.id for row in damage.broken] == [new_id]
    assert unseen_id in [row.id for row in damage.suspect]
