"""Tokens that were added to a tokenizer."""

import json
import random

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, apply_patch, detect, repair
from tests import tiny

# The toy tokenizers spell these letter by letter.
WORDS = ["quiv", "jumbo", "vexy", "wyzg", "gust", "fjord", "ugly", "cyst", "dwq", "oxj"]


def holding(words, texts, seed):
    draw, found = random.Random(seed), []
    for text in texts:
        parts = text.split()
        parts.insert(draw.randrange(1, len(parts)), draw.choice(words))
        found.append(" ".join(parts))
    return found


def encoder(intact):
    model = tf.AutoModelForSequenceClassification.from_pretrained(intact)
    return model, tf.AutoTokenizer.from_pretrained(intact)


def with_means(model, old, new, words):
    """As people's own code sets the rows."""
    model.resize_token_embeddings(len(new), mean_resizing=False)
    for layer in filter(None, {model.get_input_embeddings(), model.get_output_embeddings()}):
        for word in words:
            pieces = old(word, add_special_tokens=False)["input_ids"]
            layer.weight.data[new.convert_tokens_to_ids(word)] = layer.weight[pieces].mean(0)
    return model


@pytest.mark.parametrize("start", ["mean", "noise", "zeros", "pieces", "unknown", "missing"])
def test_new_rows_are_found_however_they_began(start, intact, tmp_path):
    (model, tokenizer), old = encoder(intact), encoder(intact)[1]
    tokenizer.add_tokens(WORDS)
    if start == "pieces":
        with_means(model, old, tokenizer, WORDS)
    elif start != "missing":
        matrix = model.resize_token_embeddings(len(tokenizer), mean_resizing=start == "mean").weight
        if start in ("zeros", "unknown"):
            matrix.data[len(old) :] = matrix[tokenizer.unk_token_id] * (start == "unknown")
    found = detect(tiny.save(model, tokenizer, tmp_path)).broken
    assert [row.token for row in found] == WORDS


def test_added_words_that_were_trained_are_left_alone(intact, tmp_path):
    (model, tokenizer), old = encoder(intact), encoder(intact)[1]
    tokenizer.add_tokens(WORDS)
    matrix = with_means(model, old, tokenizer, WORDS).get_input_embeddings().weight.data
    matrix[len(old) :] += 0.5 * matrix[40:50]
    assert detect(tiny.save(model, tokenizer, tmp_path)).broken == []


@pytest.mark.parametrize("has_texts", [False, True])
def test_an_encoder_reads_a_new_word_as_it_read_the_pieces(has_texts, tmp_path):
    (model, tokenizer), (before, old) = (tiny.build(initializer_range=0.2) for _ in range(2))
    tokenizer.add_tokens(WORDS)
    texts, scored = (holding(WORDS, [it for it, _ in tiny.sentences(200, n)], n) for n in (1, 2))

    @torch.no_grad()
    def vectors(model, tokenizer):
        given = tokenizer(scored, padding=True, return_tensors="pt")
        return (model.bert(**given)[0] * given["attention_mask"][..., None]).sum(1)

    def error(model):
        return 1 - torch.cosine_similarity(vectors(model, tokenizer), vectors(before, old)).mean()

    source = tiny.save(model, tokenizer, tmp_path)
    result = repair(
        source, texts=texts if has_texts else None, settings={"pieces_prior.contexts": 96}
    )
    assert error(result.load_model()) < 0.7 * error(with_means(model, old, tokenizer, WORDS))


@pytest.mark.parametrize(("kind", "space"), [("tied", " "), ("untied", " "), ("untied", "")])
def test_a_decoder_writes_on_after_a_new_word_and_other_texts_do_not_suffer(kind, space, tmp_path):
    (model, tokenizer), (before, old) = tiny.language_model(kind), tiny.language_model(kind)
    words, others = [space + word for word in WORDS], tiny.stories(100, 2)
    tokenizer.add_tokens(words)
    starts = [f"{' '.join(text.split()[:4])} {WORDS[n % 10]}" for n, text in enumerate(others)]

    @torch.no_grad()
    def chances(model, tokenizer):
        lasts = [model(torch.tensor([ids])).logits[0, -1] for ids in tokenizer(starts)["input_ids"]]
        return torch.stack(lasts)[:, : len(old)].log_softmax(1)

    def divergence(model):
        known = chances(before, old)
        return (known.exp() * (known - chances(model, tokenizer))).sum(1).mean()

    repaired = repair(tiny.save(model, tokenizer, tmp_path), settings={"pieces_prior.contexts": 96})
    repaired = repaired.load_model()
    assert divergence(repaired) < 0.5 * divergence(with_means(model, old, tokenizer, words))
    assert tiny.language_loss(repaired, old, others) < 1.01 * tiny.language_loss(
        before, old, others
    )


@pytest.mark.parametrize("kind", ["tied", "untied", "masked", "seq2seq"])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}])
def test_tables_that_lack_rows_grow_with_their_config(kind, options, tmp_path):
    (model, tokenizer), (before, old) = tiny.language_model(kind), tiny.language_model(kind)
    tokenizer.add_tokens(WORDS[:2])
    tokenizer.add_tokens(["<|user|>", "<|end|>"], special_tokens=True)
    source, out = tiny.save(model, tokenizer, tmp_path / "source", **options), tmp_path / "out"
    repair(source, out=out)
    grown, report = type(model).from_pretrained(out / "model", output_loading_info=True)
    assert not any(report.values())
    assert json.loads((out / "model/config.json").read_text())["vocab_size"] == len(old) + 4
    for name, weight in before.state_dict().items():
        assert torch.equal(grown.state_dict()[name][: len(weight)], weight)
    for layer in grown.get_input_embeddings(), grown.get_output_embeddings():
        assert torch.dist(*layer.weight[-2:]) > 0.25 * torch.pdist(layer.weight).median()
    stories = tiny.stories(100, 2)
    assert tiny.language_loss(grown, old, stories) < tiny.language_loss(before, old, stories) + 0.03
    assert detect(out / "model").broken == []
    apply_patch(source, out / "patch.safetensors", tmp_path / "again")
    assert tiny.files_in(tmp_path / "again") == tiny.files_in(out / "model")


def test_a_tokenizer_from_another_model_is_an_error(tmp_path):
    model, tokenizer = tiny.build(vocab_size=100)
    tokenizer.add_tokens(WORDS)
    with pytest.raises(RepairError, match="do not belong together"):
        repair(tiny.save(model, tokenizer, tmp_path))
