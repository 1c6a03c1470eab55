"""Unfrozen layers, new heads and the probe."""

import numpy as np
import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, apply_patch, predict, repair
from tests import tiny

PAIRS = tiny.sentences(240, 11)
TEXTS, CLASSES = map(list, zip(*tiny.sentences(60, 12), strict=True))
VALUES = {"neutral": [1000, 0.0], "positive": [1200, 0.1], "negative": [800, 0.1]}
VALUED = [(text, VALUES[label]) for text, label in PAIRS]
NEW_HEAD = {"finetune.new_head": True, "finetune.head_lr": 0.02}
REGRESSION = NEW_HEAD | {"data.targets": ["mood", "strength"], "polish.epochs": 4}


def relative_error(predictions):
    truth = np.array([VALUES[label] for label in CLASSES])
    return (np.sqrt(np.square(predictions - truth).mean(0)) / truth.std(0)).max()


def movement(result, source):
    before = tiny.weights(source)
    return {name: (new - before[name]).abs().max() for name, new in result.patch.weights.items()}


def test_only_the_head_and_the_last_layers_change(intact, tmp_path):
    repair(intact, train=PAIRS, out=tmp_path / "out", settings={"finetune.layers": 2})
    changed = {
        name.rsplit(".attention")[0].split(".intermediate")[0].split(".output")[0]
        for name in tiny.changed_rows(intact, tmp_path / "out/model")
    }
    head = {
        f"{layer}.{kind}"
        for layer in ("bert.pooler.dense", "classifier")
        for kind in ("weight", "bias")
    }
    assert changed == {"bert.encoder.layer.1", "bert.encoder.layer.2", *head}


def test_each_lower_layer_learns_more_slowly(intact):
    one_step = {"polish.batch_size": len(PAIRS), "polish.warmup": 0, "finetune.lr": 1e-3}
    settings = one_step | {"finetune.layers": 3, "finetune.layer_decay": 0.5}
    moved = movement(repair(intact, train=PAIRS, settings=settings), intact)
    steps = [moved[f"bert.encoder.layer.{n}.output.dense.weight"] for n in range(3)]
    assert steps == pytest.approx([2.5e-4, 5e-4, 1e-3], rel=0.01)
    assert moved["classifier.weight"] == pytest.approx(3e-4, rel=0.01)


def test_weight_decay_shrinks_matrices_and_spares_norms(intact):
    settings = {"finetune.layers": 1, "finetune.lr": 1e-4, "polish.weight_decay": 500}
    after, before = (
        repair(intact, train=PAIRS, settings=settings).patch.weights,
        tiny.weights(intact),
    )
    matrix, norm = (f"bert.encoder.layer.2.output.{name}.weight" for name in ("dense", "LayerNorm"))
    assert after[matrix].norm() < 0.8 * before[matrix].norm()
    assert torch.allclose(after[norm], before[norm], atol=0.01)


def test_a_new_head_learns_other_classes_and_its_patch_rebuilds_the_model(broken, tmp_path):
    names = {"neutral": "calm", "positive": "moved", "negative": "moved"}
    settings = NEW_HEAD | {"finetune.layers": 1, "polish.epochs": 4, "context_prior.enabled": False}
    train = [(text, names[label]) for text, label in PAIRS]
    result = repair(broken, train=train, test=TEXTS, out=tmp_path / "out", settings=settings)
    assert np.mean([a == names[b] for a, b in zip(result.predictions, CLASSES, strict=True)]) > 0.85
    assert tiny.stock_labels(tmp_path / "out/model", TEXTS) == result.predictions
    apply_patch(broken, tmp_path / "out/patch.safetensors", tmp_path / "again")
    assert tiny.files_in(tmp_path / "again") == tiny.files_in(tmp_path / "out/model")


@pytest.mark.parametrize("tokens", [False, True])
def test_regression_learns_targets_of_any_size(intact, tokens):
    settings = REGRESSION | {
        "finetune.target_tokens": tokens,
        "finetune.layers": 3,
        "finetune.lr": 1e-3,
    }
    assert (
        relative_error(repair(intact, train=VALUED, test=TEXTS, settings=settings).predictions)
        < 0.4
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_target_is_read_at_a_learned_token_of_its_own(family, tmp_path):
    model, tokenizer = tiny.build(family, loader=tf.AutoModel)
    source, out = tiny.save(model, tokenizer, tmp_path / "source"), tmp_path / "out"
    settings = REGRESSION | {
        "finetune.target_tokens": True,
        "finetune.layers": 1,
        "polish.epochs": 0.3,
    }
    texts = [*TEXTS[:4], "the " * 200]
    result = repair(source, train=VALUED, test=texts, out=out, settings=settings)
    assert tiny.rows(result).ids.tolist() == [len(tokenizer), len(tokenizer) + 1]

    saved = tf.AutoTokenizer.from_pretrained(out / "model")
    ids = saved(TEXTS[0])["input_ids"]
    ids[1:1] = saved.convert_tokens_to_ids(["[TARGET_0]", "[TARGET_1]"])
    logits = result.load_model()(torch.tensor([ids])).logits[0]
    assert [logits[1, 0].item(), logits[2, 1].item()] == pytest.approx(
        result.predictions[0], rel=1e-3
    )
    assert np.allclose(predict(out / "model", texts), result.predictions, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_familys_new_head_gives_values_on_their_own_scale(family, tmp_path):
    source = tiny.save(*tiny.build(family), tmp_path)
    settings = REGRESSION | {"polish.epochs": 0.1, "finetune.head_lr": 1e-6}
    found = repair(source, train=VALUED, test=TEXTS, settings=settings).predictions
    assert np.mean(found, 0) == pytest.approx([1000, 0.067], rel=0.2)


def test_a_fine_tuned_model_can_be_given_another_head(intact, tmp_path):
    repair(intact, train=PAIRS, out=tmp_path, settings=NEW_HEAD)
    train = [(text, values[0]) for text, values in VALUED]
    settings = REGRESSION | {"data.targets": ["mood"], "probe.method": "svr"}
    found = repair(tmp_path / "model", train=train, test=TEXTS, settings=settings).predictions
    assert np.abs(np.ravel(found) - [VALUES[label][0] for label in CLASSES]).mean() < 40


def test_a_damaged_regression_model_is_repaired_in_its_rows_alone(intact, tmp_path):
    targets = {"data.targets": ["mood"]}
    train = [(text, values[0]) for text, values in VALUED]
    model = repair(intact, train=train, settings=REGRESSION | targets).load_model()
    tiny.break_rows(model, range(40, 120, 2))
    source = tiny.save(model, tf.AutoTokenizer.from_pretrained(intact), tmp_path / "source")
    result = repair(source, train=train, test=TEXTS, out=tmp_path / "out", settings=targets)
    assert result.scores["label_free"] < result.scores["unrepaired"]
    assert list(tiny.changed_rows(source, tmp_path / "out/model").values()) == [
        list(range(40, 120, 2))
    ]


@pytest.mark.parametrize("method", ["ridge", "svr"])
def test_a_probe_makes_up_for_an_untrained_head_by_its_weight(intact, method):
    def predictions(weight):
        probe = {"probe.method": method, "probe.weight": weight, "probe.penalty": 0.2}
        settings = REGRESSION | probe | {"polish.epochs": 0.01, "finetune.head_lr": 1e-9}
        return np.array(repair(intact, train=VALUED, test=TEXTS, settings=settings).predictions)

    head, blend, probe = map(predictions, (0, 0.25, 1))
    assert relative_error(probe) < 0.5 < relative_error(head)
    assert np.allclose(blend, 0.75 * head + 0.25 * probe)


def test_a_probe_also_gives_classes(intact):
    settings = NEW_HEAD | {"polish.epochs": 0.01, "probe.method": "ridge", "probe.weight": 1}
    found = repair(intact, train=PAIRS, test=TEXTS, settings=settings).predictions
    assert np.mean(np.array(found) == CLASSES) > 0.9


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, 1),
        ({"polish.max_weight": 2.5}, 2.5 / (5 / 9) / 9),
        ({"polish.min_weight": 1}, 5 / 9),
        ({"polish.class_weights": "none"}, 1 / 9),
        ({"finetune.recalibrate": True}, 1 / 9),
    ],
)
def test_class_weights_set_the_odds_of_a_rare_class(intact, settings, odds):
    train = [("the", "rare")] + [("the", "usual")] * 9
    settings = NEW_HEAD | {"polish.epochs": 150, "finetune.head_lr": 0.005} | settings
    model = repair(intact, train=train, settings=settings).load_model()
    rare, usual = model(
        **tf.AutoTokenizer.from_pretrained(intact)("the", return_tensors="pt")
    ).logits[0]
    assert (rare - usual).exp().item() == pytest.approx(odds, rel=0.1)


def test_real_valued_pseudo_labels_all_join(intact):
    def steps(pseudo):
        settings = REGRESSION | {"polish.pseudo_labels": pseudo, "polish.batch_size": 60}
        result = repair(intact, train=VALUED, test=TEXTS, settings=settings)
        return len(result._report_data.state.results["polish"].losses)

    assert (steps(False), steps(True)) == (16, 20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune.target_tokens": True}, "needs finetune.new_head"),
        ({"finetune.layers": 1, "polish.epochs": 0}, "needs polish.epochs"),
        ({"finetune.layers": 1}, "need labelled texts"),
        ({"submit.source": "folds"}, "setting of the DVC pipeline"),
    ],
)
def test_settings_that_cannot_work_are_refused(intact, settings, message):
    with pytest.raises(RepairError, match=message):
        repair(intact, test=TEXTS, settings=settings)
