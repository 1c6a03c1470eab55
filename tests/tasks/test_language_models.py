"""Language models: every table, plain text, and the verdict."""

import json
import math
import random

import pytest
import torch
import transformers as tf

from embedding_repair import (
    RepairError,
    apply_patch,
    compare,
    detect,
    pipeline,
    repair,
    simulate_damage,
)
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.runtime.frozen_linear import FrozenLinear
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.data.dataset import load_dataset
from embedding_repair.pipeline.inputs import RepairInputs
from tests import tiny
from tests.helpers import predict_outputs
from tests.project import Project
from tests.trace import undeclared

KINDS = ["tied", "untied", "masked", "seq2seq"]
TEXTS, SCORED = tiny.stories(400, 1), tiny.stories(100, 2)


def loss(folder):
    config = tf.AutoConfig.from_pretrained(folder)
    model = getattr(tf, config.architectures[0]).from_pretrained(folder)
    with torch.no_grad():
        return tiny.language_loss(model, tf.AutoTokenizer.from_pretrained(folder), SCORED).item()


def damaged(kind, folder, tables="all"):
    intact = tiny.save(*tiny.language_model(kind), folder / "intact")
    ids = simulate_damage(intact, folder / "broken", share=0.25, tables=tables, break_special=False)
    return intact, folder / "broken", ids


def flagged(rows):
    return {(row.table.split(".")[-2], row.id, row.reason) for row in rows}


@pytest.mark.parametrize("kind", KINDS)
def test_every_table_is_repaired_and_texts_bring_the_loss_back(kind, tmp_path):
    intact, broken, ids = damaged(kind, tmp_path)
    result = repair(broken, texts=TEXTS, out=tmp_path / "out")
    repair(broken, recipe="mean", out=tmp_path / "mean")
    changed = tiny.changed_rows(broken, tmp_path / "out/model")
    assert changed.keys() == tiny.changed_rows(intact, broken).keys()
    assert len(changed) == (2 if kind in ("untied", "masked") else 1)
    assert all(set(ids) - {0} <= set(rows) for rows in changed.values())
    best, ours, mean = map(loss, (intact, tmp_path / "out/model", tmp_path / "mean/model"))
    is_polished = kind != "seq2seq"
    assert ours - best < (0.35 if is_polished else 0.7) * (mean - best)
    assert detect(tmp_path / "out/model").broken == []

    verdict = json.loads((tmp_path / "out/manifest.json").read_text())["verdict"]
    assert (verdict["measure"], verdict["texts"]) == ("perplexity", 40 if is_polished else 128)
    states = ["unrepaired", "spell_prior", "output_prior", *(["polish"] if is_polished else [])]
    assert [it for it in verdict["scores"] if it != "structure_prior"][: len(states)] == states
    assert math.log([*verdict["scores"].values()][-1]) == pytest.approx(ours, rel=0.25)
    assert result.verdict.summary in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    apply_patch(broken, tmp_path / "out/patch.safetensors", tmp_path / "again")
    assert tiny.files_in(tmp_path / "again") == tiny.files_in(tmp_path / "out/model")


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_without_texts_the_model_is_usable_and_validated_on_builtin_texts(kind, tmp_path):
    intact, broken, _ = damaged(kind, tmp_path)
    result = repair(broken, out=tmp_path / "out")
    assert loss(tmp_path / "out/model") - loss(intact) < 0.5 * (loss(broken) - loss(intact))
    assert "built-in English texts" in result.verdict.summary
    assert "Sample generations" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("tables", ["input", "output"])
def test_a_table_that_survived_predicts_the_other(tables, tmp_path):
    model, tokenizer = tiny.build("llama", loader=tf.AutoModelForCausalLM)
    # Nothing but the other table says anything about these rows.
    rotation = torch.linalg.qr(torch.randn(32, 32))[0]
    model.lm_head.weight.data = model.get_input_embeddings().weight.data @ rotation
    intact = tiny.save(model, tokenizer, tmp_path / "intact")
    simulate_damage(intact, tmp_path / "broken", share=0.2, tables=tables, break_special=False)
    result = repair(tmp_path / "broken", settings={"output_prior.enabled": False})
    ((name, rows),) = result.patch.tables.items()
    assert ("lm_head" in name) == (tables == "output")
    assert torch.cosine_similarity(rows.values, tiny.weights(intact)[name][rows.ids]).mean() > 0.95


def resized(kind, added=0, padding=None, **options):
    model, tokenizer = tiny.language_model(kind)
    size = len(tokenizer)
    # As in real models, the logits share an offset that a fresh row lacks.
    model.get_output_embeddings().weight.data += 0.3 * torch.randn(32).sign()
    tokenizer.add_tokens([f"new{number}" for number in range(added)])
    model.resize_token_embeddings(len(tokenizer), padding, **options)
    return model, tokenizer, list(range(size, len(model.get_input_embeddings().weight)))


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("added", [1, 2])
@pytest.mark.parametrize("mean_resizing", [True, False])
def test_one_or_two_tokens_left_by_a_resize(kind, added, mean_resizing, tmp_path):
    model, tokenizer, ids = resized(kind, added, mean_resizing=mean_resizing)
    found = detect(tiny.save(model, tokenizer, tmp_path)).broken
    assert [(row.id, row.reason) for row in found] == [(i, "new") for i in ids] * (
        1 + (kind == "untied")
    )


@pytest.mark.parametrize("value", [None, 0.0, torch.nan])
def test_rows_past_the_tokenizer_never_win(value, tmp_path):
    model, tokenizer, ids = resized("untied", padding=64, mean_resizing=False)
    if value is not None:
        model.lm_head.weight.data[ids] = value
    result = repair(tiny.save(model, tokenizer, tmp_path))
    assert [(row.table, row.id) for row in result.broken] == [("lm_head.weight", i) for i in ids]
    logits = result.load_model()(torch.tensor(tokenizer(SCORED)["input_ids"])).logits
    # They are a fifth of all rows.
    assert logits.softmax(2)[..., ids].sum(2).max() < 0.01


def test_harmless_rows_past_the_tokenizer_are_left_alone(tmp_path):
    model, tokenizer = tiny.build("llama", loader=tf.AutoModelForCausalLM, vocab_size=192)
    model.lm_head.weight.data[len(tokenizer) :] = 0
    tiny.break_rows(model, range(len(tokenizer), 192), torch.nan)
    assert detect(tiny.save(model, tokenizer, tmp_path)).broken == []


def test_reserved_tokens_come_out_distinct_in_both_tables(tmp_path):
    model, tokenizer = tiny.language_model("untied")
    tokenizer.add_tokens([f"<|reserved_{number}|>" for number in range(40)], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    repaired = repair(tiny.save(model, tokenizer, tmp_path)).load_model()
    for table in (repaired.get_input_embeddings(), repaired.lm_head):
        usual = torch.pdist(table.weight[:-40]).median()
        assert torch.pdist(table.weight[-40:]).min() > 0.25 * usual


def test_under_trained_tokens_are_suspects_and_repaired_on_request(tmp_path):
    model, tokenizer = tiny.build("llama", loader=tf.AutoModelForCausalLM)
    head = model.lm_head.weight.data
    head[100:112] = head[100] + 0.1 * head[100:112]
    model.get_input_embeddings().weight.data[[7, 8]] *= 0.05
    source = tiny.save(model, tokenizer, tmp_path)
    expected = {("embed_tokens", i, "under-trained") for i in (7, 8)}
    expected |= {("lm_head", i, "under-trained") for i in range(100, 112)}
    assert (detect(source).broken, flagged(detect(source).suspect)) == ([], expected)
    assert not repair(source).patch
    result = repair(source, settings={"detect.suspects": True})
    assert (flagged(result.broken), len(result.patch)) == (expected, 14)


def test_a_decoders_start_token_counts_although_it_pads(tmp_path):
    model, tokenizer = tiny.language_model("seq2seq")
    tiny.break_rows(model, [tokenizer.pad_token_id])
    assert [row.id for row in detect(tiny.save(model, tokenizer, tmp_path)).broken] == [1]


@pytest.mark.parametrize(("kind", "token"), [("seq2seq", "<pad>"), ("masked", "[MASK]")])
def test_the_token_that_asks_for_predictions_is_trained(kind, token, tmp_path):
    model, tokenizer = tiny.language_model(kind)
    tiny.break_rows(model, [tokenizer.convert_tokens_to_ids(token)])
    source = tiny.save(model, tokenizer, tmp_path / "source")
    scores = repair(source, texts=TEXTS, settings={"language.epochs": 0}).verdict.scores
    best = loss(tiny.save(*tiny.language_model(kind), tmp_path / "intact"))
    before, after = (math.log(scores[it]) - best for it in ("spell_prior", "structure_prior"))
    assert after < 0.5 * before


def test_an_encoder_decoder_learns_only_the_rows_that_ruin_its_repeating(tmp_path):
    model, tokenizer = tiny.language_model("seq2seq")
    common, rare = tokenizer.convert_tokens_to_ids(["▁walks", "▁harming"])
    tiny.break_rows(model, [common, rare])
    texts = [text.replace("walked", "walks").replace("walking", "walks") for text in TEXTS]
    texts = [text for text in texts if "walks" in text and "harming" not in text] + ["harming"]
    # Going back to an earlier step would move every row.
    settings = {"polish.best_start": False}
    result = repair(tiny.save(model, tokenizer, tmp_path), texts=texts, settings=settings)
    assert result.rows_by_step["polish"] == 1
    assert result.verdict.scores["polish"] < result.verdict.scores["output_prior"]


def test_rows_that_training_itself_left_alike_are_only_suspects(tmp_path):
    model, _ = tiny.build("llama", loader=tf.AutoModelForCausalLM, vocab_size=1000)
    tokenizer = tf.BertTokenizer(vocab={f"w{i}" if i else "[UNK]": i for i in range(996)})
    head, unseen = model.lm_head.weight.data, [300, 450, 451, 700]
    head[unseen] = head[300] + 1e-5 * head[unseen]
    model.get_input_embeddings().weight.data[unseen] *= 1e-4
    assert len(detect(tiny.save(model, tokenizer, tmp_path / "copied")).broken) == 8
    # Tokens that hardly ever occurred lie around those that never did.
    head[[20, 21, 22]] = head[300] + 0.1 * head[[20, 21, 22]]
    found = detect(tiny.save(model, tokenizer, tmp_path / "trained"))
    assert (found.broken, len([row for row in found.suspect if row.id in unseen])) == ([], 8)


def test_an_encoder_that_dropped_its_masked_head_is_no_language_model(tmp_path):
    source = tiny.save(*tiny.language_model("masked"), tmp_path)
    assert open_source(source).is_language_model
    tiny.edit_weights(
        source, lambda it: [it.pop(name) for name in list(it) if name.startswith("cls")]
    )
    assert not open_source(source).is_language_model


@pytest.mark.parametrize("kind", ["tied", "masked"])
@pytest.mark.parametrize("seed", range(3))
def test_windows_hold_every_token_once(kind, seed, create_inputs, tmp_path):
    vocabulary = create_inputs(tiny.save(*tiny.language_model(kind), tmp_path)).model.vocabulary
    text = " ".join(tiny.stories(random.Random(seed).randint(1, 30), seed))
    (windows,), wrap = vocabulary.sequences.encode_windows([text], 16), kind == "masked"
    assert max(map(len, windows)) <= 16
    bodies = [window[1:-1] if wrap else window for window in windows]
    whole = vocabulary.tokenizer(text, add_special_tokens=False)["input_ids"]
    assert [token for body in bodies for token in body] == whole


def test_no_part_or_copy_of_a_held_out_text_is_learned_from(tmp_path):
    _, broken, _ = damaged("tied", tmp_path)
    long = [" ".join(tiny.stories(9, seed)) for seed in range(6)]
    checkpoint, params = open_source(broken), RepairConfig()
    data = load_dataset(checkpoint, None, None, params, long + long)
    assert sorted(data.train_texts) == sorted(long)

    def repaired(texts):
        inputs = RepairInputs.from_texts(checkpoint, data.texts._replace(train=texts), params)
        fold = inputs.with_labels(data.task, data.targets, data.groups, [0])
        return tiny.rows(pipeline.run_steps(fold, RepairState()).results["polish"]).values

    same = repaired(data.train_texts)
    assert torch.equal(repaired([long[0][::-1], *data.train_texts[1:]]), same)
    assert not torch.equal(repaired([*data.train_texts[:-1], long[0][::-1]]), same)


def test_training_that_makes_it_worse_is_undone(tmp_path, monkeypatch):
    _, broken, _ = damaged("tied", tmp_path)

    def ruin(model, *_):
        damage = model.damage.input_table
        rows = Rows(damage.ids, torch.randn(len(damage.ids), 32))
        return StepResult(Patch({damage.table: rows}), losses=[1.0])

    monkeypatch.setattr("embedding_repair.steps.polish.step.train_language_model", ruin)
    result = repair(broken, texts=TEXTS, out=tmp_path / "out")
    assert "was undone" in (tmp_path / "out/manifest.json").read_text()
    assert result.verdict.scores["polish"] <= result.verdict.scores["output_prior"]
    assert loss(tmp_path / "out/model") < loss(broken)


def test_a_poor_result_is_called_poor(tmp_path):
    model, tokenizer = tiny.build("llama", loader=tf.AutoModelForCausalLM, initializer_range=1.0)
    tiny.break_rows(model, range(40, 60))
    result = repair(tiny.save(model, tokenizer, tmp_path), texts=TEXTS[:40])
    assert "still poor" in result.verdict.summary


def test_a_classifier_gets_a_verdict_on_labels_that_the_checked_polish_never_saw(broken):
    result = repair(
        broken, train=tiny.sentences(300, 1), texts=[text for text, _ in tiny.sentences(50, 3)]
    )
    verdict = result.verdict
    assert (verdict.measure, result.predictions) == ("macro_f1", [])
    assert verdict.texts == pytest.approx(30, abs=2)
    assert verdict.scores["polish"] > verdict.scores["unrepaired"] + 0.1
    assert "takes 100 labelled texts" in repair(broken).verdict.summary


def test_compare_gives_the_perplexities_of_plain_transformers(tmp_path):
    intact, broken, _ = damaged("untied", tmp_path)
    found = compare(broken, intact, SCORED)
    assert found["perplexity"] == pytest.approx(math.exp(loss(broken)), rel=1e-3)
    assert found["reference_perplexity"] == pytest.approx(math.exp(loss(intact)), rel=1e-3)
    with pytest.raises(RepairError, match="different heads"):
        compare(broken, tiny.save(*tiny.language_model("masked"), tmp_path / "other"), SCORED)


@pytest.mark.parametrize("loader", [tf.AutoModelForCausalLM, tf.AutoModelForSequenceClassification])
def test_a_decoder_without_a_padding_id_takes_the_fast_path(loader, create_inputs, tmp_path):
    model, tokenizer = tiny.build("gpt2", loader=loader)
    texts = [text for text, _ in tiny.sentences(24, 0)]
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), precision="fp32")
    examples = [*map(inputs.task.apply_objective, tiny.encode(inputs, [*texts, "ban <s>"]))]
    together = predict_outputs(inputs, Patch(), examples)
    assert len(inputs.model.load_frozen_model().split_micro_batches(examples)) < 4
    assert (
        sum(isinstance(it, FrozenLinear) for it in inputs.model.load_frozen_model().model.modules())
        >= 12
    )
    for example, found in zip(examples, together, strict=True):
        ids = torch.tensor([example.ids])
        if inputs.task.objective:
            assert found[0] / found[1] == pytest.approx(
                model(ids, labels=ids).loss.item(), rel=1e-4
            )
        else:
            assert found == pytest.approx(model(ids).logits[0].tolist(), abs=1e-5)


def test_the_pipeline_runs_on_plain_text_alone(tmp_path):
    _, broken, _ = damaged("untied", tmp_path)
    texts = tiny.write_csv(tmp_path / "texts.csv", ["text"], [[text] for text in TEXTS])
    project = Project.create(tmp_path / "project", broken, texts=texts)
    project.run("dvc", "repro")
    project.commit()
    cv = project.json("metrics/cv.json")
    assert cv["perplexity"] < cv["steps"]["spell_prior"] < cv["steps"]["unrepaired"]
    assert f"| Polished | {cv['perplexity']:.1f} ±" in project.text("metrics/results.md")
    assert loss(project.folder / "artifacts/export/model") == pytest.approx(
        math.log(cv["perplexity"]), rel=0.1
    )
    assert undeclared(project.trace(), project.stages()) == []
    project.run("dvc", "exp", "run", "-S", "language.epochs=0")
    assert (
        json.loads(project.run("dvc", "metrics", "diff", "--json"))["metrics/cv.json"][
            "perplexity"
        ]["diff"]
        > 0
    )


def test_a_model_that_cannot_be_run_is_still_repaired_and_called_unchecked(tmp_path):
    _, broken, ids = damaged("tied", tmp_path)
    config = json.loads((broken / "config.json").read_text()) | {"model_type": "custom"}
    (broken / "config.json").write_text(json.dumps(config))
    result = repair(broken, texts=TEXTS, out=tmp_path / "out")
    assert tiny.rows(result).ids.tolist() == ids
    assert "could not be checked" in result.verdict.summary


def test_a_model_too_large_to_run_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    _, broken, ids = damaged("tied", tmp_path)
    monkeypatch.setattr("os.sysconf", lambda _: 300)
    with pytest.raises(RepairError, match="GB of memory"):
        repair(broken)
    result = repair(broken, out=tmp_path / "out", settings={"output_prior.enabled": False})
    assert tiny.rows(result).ids.tolist() == ids
