"""A repair keeps what survived, and never hands back something worse without a word."""

import json
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as tf

from embedding_repair import RepairError, detect, pipeline, predict, repair
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime import batching
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.state import StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.pipeline.scoring import compute_outputs
from embedding_repair.tasks.classification import ClassificationTask
from tests import tiny
from tests.helpers import predict_outputs

TRAIN, TEST = tiny.sentences(300, 1), tiny.sentences(150, 2)
TEST_TEXTS = [text for text, _ in TEST]
IDS = list(range(2, 150, 3))


def spoiled(intact, folder, spoil, ids=IDS):
    def change(tensors):
        tensors[tiny.BERT_TABLE][ids] = spoil(tensors[tiny.BERT_TABLE][ids])

    tiny.edit_weights(shutil.copytree(intact, folder), change)
    return folder


def accuracy(labels):
    return sum(found == wanted for found, (_, wanted) in zip(labels, TEST, strict=True)) / len(TEST)


def one_value(value):
    return lambda rows: rows.index_fill(1, torch.tensor([5]), value)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows * 10,
        lambda rows: rows * 1e30,
        lambda rows: rows * 1e-4,
        lambda rows: rows * 10 ** torch.linspace(1, 5, len(rows))[:, None],
        lambda rows: one_value(torch.inf)(rows * 1000),
        one_value(torch.inf),
        one_value(1e20),
    ],
)
def test_what_survived_is_kept_and_no_later_step_moves_it(intact, tmp_path, spoil):
    result = repair(spoiled(intact, tmp_path / "source", spoil), test=[text for text, _ in TRAIN])
    rows, true = tiny.rows(result), tiny.weights(intact)[tiny.BERT_TABLE][IDS]
    assert rows.ids.tolist() == IDS
    rows, true = (it[:, 6:] for it in (rows.values, true))
    assert F.cosine_similarity(rows, true).min() > 0.999
    assert (rows.norm(dim=1) / true.norm(dim=1)).median() == pytest.approx(1, abs=0.25)
    assert result.predictions == tiny.stock_labels(intact, [text for text, _ in TRAIN])


def test_a_partly_zeroed_row_keeps_its_other_values_exactly(intact, tmp_path):
    source = spoiled(
        intact, tmp_path / "source", lambda rows: rows * (torch.arange(32) >= 16), [50]
    )
    (row,) = tiny.rows(repair(source)).values
    assert row[:16].all()
    assert torch.equal(row[16:], tiny.weights(intact)[tiny.BERT_TABLE][50, 16:])


@pytest.mark.parametrize(
    "junk", [lambda rows: 9 * torch.randn_like(rows), lambda rows: rows * 0 + 9]
)
def test_rows_that_exploded_into_junk_are_guessed_afresh(junk, tmp_path):
    model, tokenizer = tiny.build()
    # Trained rows share a direction.
    model.get_input_embeddings().weight.data += 0.06 * torch.randn(32).sign()
    intact = tiny.save(model, tokenizer, tmp_path / "intact")
    guessed = tiny.rows(repair(spoiled(intact, tmp_path / "junk", junk))).values
    from_zeros = tiny.rows(repair(spoiled(intact, tmp_path / "zero", torch.zeros_like))).values
    assert torch.allclose(guessed, from_zeros, atol=1e-3)


@pytest.mark.parametrize("best", [UNREPAIRED, "spell_prior"])
def test_the_polish_starts_from_a_clearly_better_earlier_state(best, broken, intact, create_inputs):
    inputs = create_inputs(broken, [text for text, _ in TRAIN])
    ids, true = inputs.model.damage.input_table.ids, tiny.weights(intact)[tiny.BERT_TABLE]
    shuffled = true[ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]]
    state = pipeline.create_initial_state(inputs)
    first = true[ids] if best == "spell_prior" else -3 * true[ids]
    for step, values in ("spell_prior", first), ("context_prior", -3 * true[ids] + 0.1 * shuffled):
        patch = Patch({tiny.BERT_TABLE: Rows(ids, values)})
        state = state.update(step, StepResult(patch, outputs=compute_outputs(inputs, patch, step)))
    targets = [tiny.CLASSES.index(label) for _, label in TRAIN]
    inputs = inputs.with_labels(ClassificationTask(tiny.CLASSES), targets, range(len(TRAIN)))
    state = pipeline.run_steps(inputs, state, ["polish"])

    name = "no repair" if best == UNREPAIRED else "the rows of spell_prior"
    assert f"it started from {name}" in state.results["polish"].note
    test, earlier = tiny.encode(inputs, TEST_TEXTS), state.truncate(best).patch
    before, after = (
        accuracy(inputs.task.decoder.format_outputs(predict_outputs(inputs, patch, test), ()))
        for patch in (earlier, state.patch)
    )
    assert after >= before - 0.01
    assert (
        state.patch.tables[tiny.BERT_TABLE].values.norm(dim=1).min()
        > 0.2 * true.norm(dim=1).median()
    )


def test_a_harmful_step_is_not_exported(broken, tmp_path, monkeypatch, capsys):
    def scramble(model, *_):
        ids = model.damage.input_table.ids
        noise = torch.randn(len(ids), 32, generator=torch.Generator().manual_seed(0))
        return StepResult(Patch({tiny.BERT_TABLE: Rows(ids, 0.2 * noise)}))

    monkeypatch.setattr("embedding_repair.steps.context.step.run", scramble)
    result = repair(broken, train=TRAIN, test=TEST_TEXTS, out=tmp_path)
    assert "it started from the rows of spell_prior" in capsys.readouterr().err
    assert accuracy(result.predictions) > result.scores["label_free"] + 0.1
    assert detect(tmp_path / "model").broken == []


@pytest.mark.parametrize("order", [[1, 2, 0], [0, 2, 1]])
def test_numbers_in_another_order_are_refused_with_the_order_that_works(broken, order):
    train = [(text, order[tiny.CLASSES.index(label)]) for text, label in TRAIN]
    with pytest.raises(RepairError, match=rf"data\.labels=\[{','.join(map(str, order))}\]"):
        repair(broken, train=train)
    result = repair(broken, train=train, test=TEST_TEXTS, settings={"data.labels": order})
    assert accuracy([tiny.CLASSES[order.index(int(it))] for it in result.predictions]) > 0.7
    assert repair(broken, train=train, settings={"polish.check_labels": False}).rows_by_step[
        "polish"
    ]


def test_numbers_that_the_model_cannot_tell_apart_are_accepted(broken):
    draw = random.Random(0)
    train = [(text, draw.choices(range(3), [8, 1, 1])[0]) for text, _ in TRAIN]
    assert repair(broken, train=train).rows_by_step["polish"]


@pytest.mark.parametrize("seed", range(4))
def test_no_export_holds_a_row_that_detect_would_flag(seed, tmp_path):
    model, tokenizer = tiny.build()
    # Spelling cannot tell these apart, and says little about random rows.
    tokenizer.add_tokens([chr(0x4E00 + number) for number in range(30)])
    model.resize_token_embeddings(len(tokenizer))
    draw = random.Random(seed)
    tiny.break_rows(model, draw.sample(range(1, 170), draw.choice([5, 70, 140])))
    model.bert.embeddings.position_embeddings.weight.data[0] *= 20
    repair(tiny.save(model, tokenizer, tmp_path / "source"), test=TEST_TEXTS, out=tmp_path / "out")
    assert detect(tmp_path / "out/model").broken == []


@pytest.mark.parametrize("failure", [RuntimeError, TypeError, AttributeError, IndexError])
def test_a_bug_or_a_device_error_is_never_a_skipped_step(broken, failure, monkeypatch):
    def fail(*_, **__):
        raise failure("it broke")

    monkeypatch.setattr(FrozenModel, "run", fail)
    with pytest.raises(failure, match="it broke"):
        repair(broken)


def test_a_failed_import_is_never_a_skipped_step(broken, monkeypatch):
    def fail(*_, **__):
        raise ImportError("it needs a package")

    monkeypatch.setattr(tf.BertForSequenceClassification, "from_pretrained", fail)
    with pytest.raises(RepairError, match="it needs a package"):
        repair(broken)


def test_tied_copies_that_hold_nan_are_repaired_as_one(tmp_path):
    tokenizer = tiny.tokenizer_for("roberta")
    sizes = {
        f"{part}_{key}": 2
        for part in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    config = tf.BartConfig(
        vocab_size=len(tokenizer), d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.2,
        id2label=dict(enumerate(tiny.CLASSES)), max_position_embeddings=40, **sizes,
    )  # fmt: skip
    torch.manual_seed(0)
    model = tf.BartForSequenceClassification(config)
    tiny.break_rows(model, IDS[1:], torch.nan)
    source = tiny.save(model, tokenizer, tmp_path / "source")
    tiny.edit_weights(
        source, lambda it: it.update({k: v.clone() for k, v in model.state_dict().items()})
    )

    settings = {"submit.probabilities": True}
    repair(source, train=TRAIN[:60], test=TEST_TEXTS, out=tmp_path / "out", settings=settings)
    assert list(tiny.changed_rows(source, tmp_path / "out/model").values()) == [IDS[1:]] * 3
    rows = tiny.read_csv(tmp_path / "out/submission.csv")[1:]
    chances = torch.tensor([[float(value) for value in row[2:]] for row in rows])
    assert torch.allclose(
        chances, tiny.stock_logits(tmp_path / "out/model", TEST_TEXTS).softmax(1), atol=1e-4
    )


@pytest.mark.parametrize(("device", "may_return_early"), [("mps", False), ("cuda", True)])
def test_only_cuda_copies_a_batch_without_waiting(device, may_return_early, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "to", lambda *_, non_blocking: calls.append(non_blocking))
    batching.collate_examples([Example([1, 2])], [0], 0, torch.device(device))
    assert set(calls) == {may_return_early}


@pytest.mark.parametrize("change", [{"return_dict": False}, {"id2label": None, "label2id": None}])
def test_an_unusual_config_gives_the_usual_repair(change, tmp_path):
    model, tokenizer = tiny.build(id2label={0: "LABEL_0", 1: "LABEL_1"})
    tiny.break_rows(model, IDS)
    usual = tiny.save(model, tokenizer, tmp_path / "usual")
    file = shutil.copytree(usual, tmp_path / "unusual") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    train = [(text, row % 2) for row, (text, _) in enumerate(TRAIN)]
    first, second = (tiny.rows(repair(it, train=train)).values for it in (usual, file.parent))
    assert torch.equal(first, second)
    assert predict(usual, TEST_TEXTS) == predict(file.parent, TEST_TEXTS)


def test_a_model_that_reads_segment_ids_gets_them(tmp_path):
    model, tokenizer = tiny.build("roberta", type_vocab_size=2, initializer_range=0.5)
    tokenizer.backend_tokenizer.post_processor = tiny.processors.TemplateProcessing(
        "<s>:1 $A:0 </s>:0", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    file = tiny.save(model, tokenizer, source := tmp_path) / "tokenizer_config.json"
    inputs = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | inputs))
    assert any(tf.AutoTokenizer.from_pretrained(source)("a")["token_type_ids"])
    assert predict(source, TEST_TEXTS) == tiny.stock_labels(source, TEST_TEXTS)
