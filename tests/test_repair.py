import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, apply_patch, detect, predict, predict_file, repair
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.recipes import REPAIR_RECIPES
from tests import tiny

TRAIN, TEST = tiny.sentences(300, 1), tiny.sentences(150, 2)
TEST_TEXTS = [text for text, _ in TEST]
IDS = list(range(40, 140, 3))


def accuracy(labels):
    return sum(found == wanted for found, (_, wanted) in zip(labels, TEST, strict=True)) / len(TEST)


def damaged(folder, family="bert", dtype=torch.float32, value=0.0, saving=None, **options):
    model, tokenizer = tiny.build(family, **options)
    tiny.break_rows(model, IDS, value)
    return tiny.save(model.to(dtype), tokenizer, folder, **saving or {})


def test_a_repair_brings_the_accuracy_back(broken, intact):
    result = repair(
        broken, train=TRAIN, test=TEST_TEXTS, settings={"polish.epochs": 6, "polish.min_count": 1}
    )
    assert accuracy(tiny.stock_labels(intact, TEST_TEXTS)) > 0.95
    assert accuracy(tiny.stock_labels(broken, TEST_TEXTS)) < 0.8
    assert accuracy(result.predictions) > 0.9
    assert list(result.scores) == ["unrepaired", "label_free"]
    assert result.scores["label_free"] > result.scores["unrepaired"] + 0.1
    # This model never had an attention sink, and forcing one on it would ruin it.
    assert result.rows_by_step["structure_prior"] == 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_is_repaired_and_only_broken_rows_change(family, tmp_path):
    source, out = damaged(tmp_path / "source", family, value=torch.nan), tmp_path / "out"
    before = tiny.files_in(source)
    result = repair(source, train=TRAIN, test=TEST_TEXTS, out=out)
    assert min(result.rows_by_step[step] for step in ("spell_prior", "context_prior", "polish")) > 0
    assert list(tiny.changed_rows(source, out / "model").values()) == [IDS]
    assert detect(out / "model").broken == []
    assert result.predictions == tiny.stock_labels(out / "model", TEST_TEXTS)
    assert tiny.files_in(source) == before


@pytest.mark.parametrize("recipe", REPAIR_RECIPES)
def test_every_recipe_runs(recipe, broken):
    result = repair(broken, train=TRAIN, test=TEST_TEXTS, recipe=recipe)
    assert set(tiny.rows(result).ids.tolist()) == (
        {row.id for row in result.broken} if recipe != "zeros" else set()
    )
    assert bool(result.rows_by_step["polish"]) == (REPAIR_RECIPES[recipe].get("polish.epochs") != 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
def test_export_keeps_dtype_shards_and_every_other_file(dtype, shard_size, tmp_path):
    source = damaged(tmp_path / "source", dtype=dtype, saving={"max_shard_size": shard_size})
    (source / "README.md").write_text("A model card")
    (source / "tf_model.h5").write_text("The same damaged weights")
    result = repair(source, test=TEST_TEXTS, out=tmp_path / "out")
    old, new = tiny.files_in(source), tiny.files_in(tmp_path / "out/model")
    assert old.keys() - new.keys() == {Path("tf_model.h5")}
    assert [name.suffix for name in new if new[name] != old[name]] == [".safetensors"]
    assert list(tiny.changed_rows(source, tmp_path / "out/model").values()) == [IDS]
    assert result.predictions == tiny.stock_labels(tmp_path / "out/model", TEST_TEXTS)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["changed_rows"], manifest["files_left_out"]) == (IDS, ["tf_model.h5"])


@pytest.mark.parametrize(
    ("family", "loader", "tied"),
    [
        ("gpt2", tf.AutoModelForCausalLM, True),
        ("llama", tf.AutoModelForCausalLM, False),
        ("bert", tf.AutoModelForMaskedLM, True),
        ("bert", tf.AutoModel, False),
    ],
)
def test_models_without_a_classifier(family, loader, tied, tmp_path, capsys):
    source = damaged(tmp_path / "source", family, loader=loader)
    result = repair(source, test=[text for text, _ in TRAIN], out=tmp_path / "out")
    assert "No submission" in capsys.readouterr().err
    assert list(tiny.changed_rows(source, tmp_path / "out/model").values()) == [IDS]
    model = result.load_model()
    assert type(model) is type(loader.from_pretrained(source))
    if tied:
        assert torch.equal(model.get_output_embeddings().weight[IDS], tiny.rows(result).values)
    for needs_a_head in lambda: repair(source, train=TRAIN), lambda: predict(source, TEST_TEXTS):
        with pytest.raises(RepairError, match="no classification head"):
            needs_a_head()


def test_a_decoder_that_classifies(tmp_path):
    source = damaged(tmp_path / "source", "gpt2")
    result = repair(source, train=TRAIN[:60], test=["", *TEST_TEXTS[:9]], out=tmp_path / "out")
    assert result.predictions[1:] == [
        tiny.stock_labels(tmp_path / "out/model", [t])[0] for t in TEST_TEXTS[:9]
    ]


def test_a_missing_head_is_never_made_up(tmp_path):
    source = damaged(tmp_path)
    tiny.edit_weights(source, lambda tensors: tensors.pop("classifier.weight"))
    with pytest.raises(RepairError, match=r"classifier\.weight"):
        repair(source, train=TRAIN)


def test_a_pickled_checkpoint_with_a_stored_tied_head(tmp_path):
    source = damaged(tmp_path / "source", loader=tf.AutoModelForMaskedLM)
    old = {
        k: v.clone()
        for k, v in tf.AutoModelForMaskedLM.from_pretrained(source).state_dict().items()
    }
    torch.save(old, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    result = repair(source, out=tmp_path / "out")
    new = torch.load(tmp_path / "out/model/pytorch_model.bin", weights_only=True)
    changed = [name for name in old if not torch.equal(old[name], new[name])]
    assert changed == ["bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"]
    assert all(torch.equal(new[name][IDS], tiny.rows(result).values) for name in changed)


def test_neither_a_pickle_nor_remote_code_is_run(tmp_path):
    marker = tmp_path / "ran"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    pickled = damaged(tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, pickled / "pytorch_model.bin")
    with pytest.raises(RepairError, match="not safe to load"):
        repair(pickled)

    custom = damaged(tmp_path / "custom")
    (custom / "own.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    config = json.loads((custom / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.C", "AutoModelForSequenceClassification": "own.M"},
    }
    (custom / "config.json").write_text(json.dumps(config))
    with pytest.raises(RepairError, match="custom code"):
        repair(custom, train=TRAIN)
    assert not marker.exists()


def test_a_healthy_model_is_passed_through(intact, tmp_path, capsys):
    result = repair(intact, train=TRAIN, test=TEST_TEXTS, out=tmp_path)
    assert "Nothing is broken" in capsys.readouterr().err
    assert tiny.files_in(tmp_path / "model") == tiny.files_in(intact)
    assert result.predictions == tiny.stock_labels(intact, TEST_TEXTS)


def test_non_finite_rows_are_never_written_even_with_every_step_off(tmp_path):
    repair(damaged(tmp_path / "source", value=torch.inf), out=tmp_path / "out", recipe="zeros")
    assert all(tensor.isfinite().all() for tensor in tiny.weights(tmp_path / "out/model").values())


def test_a_loaded_model_is_repaired_and_left_as_it_was(broken):
    model = tf.AutoModelForSequenceClassification.from_pretrained(broken)
    before = model.get_input_embeddings().weight.clone()
    result = repair(model, tokenizer=tf.AutoTokenizer.from_pretrained(broken), train=TRAIN)
    assert torch.equal(model.get_input_embeddings().weight, before)
    assert torch.equal(tiny.rows(result).values, tiny.rows(repair(broken, train=TRAIN)).values)
    assert torch.equal(
        result.load_model().get_input_embeddings().weight[tiny.rows(result).ids],
        tiny.rows(result).values,
    )


def test_a_patch_rebuilds_its_own_model_and_refuses_others(broken, tmp_path):
    repair(broken, out=tmp_path / "out")
    patch = tmp_path / "out/patch.safetensors"
    apply_patch(broken, patch, tmp_path / "again")
    assert tiny.files_in(tmp_path / "again") == tiny.files_in(tmp_path / "out/model")
    other = shutil.copytree(broken, tmp_path / "other")
    tiny.edit_weights(other, lambda tensors: tensors["classifier.bias"].add_(1))
    with pytest.raises(RepairError, match="made for other weights"):
        apply_patch(other, patch, tmp_path / "wrong")
    with pytest.raises(RepairError, match="not a row patch"):
        apply_patch(broken, broken / "model.safetensors", tmp_path / "wrong")
    checkpoint = open_source(broken)
    Patch({tiny.BERT_TABLE: Rows(torch.tensor([3]), torch.full((1, 32), torch.nan))}).save(
        patch, checkpoint
    )
    with pytest.raises(RepairError, match="not finite"):
        apply_patch(broken, patch, tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()


def test_nothing_of_the_users_is_overwritten(broken, tmp_path):
    source, result = shutil.copytree(broken, tmp_path / "source"), repair(broken)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.json").write_text('{"name": "my web app"}')
    result.save(tmp_path / "earlier")
    before = tiny.files_in(tmp_path)
    for out, overwrite, message in [
        (source, True, "overlaps the input"),
        (source / "inside", True, "overlaps the input"),
        (tmp_path, True, "overlaps the input"),
        (tmp_path / "mine", True, "not only an earlier result"),
        (tmp_path / "earlier", False, "already exists"),
    ]:
        with pytest.raises(RepairError, match=message):
            repair(source, out=out, overwrite=overwrite)
    result.save(tmp_path / "earlier", overwrite=True)
    assert tiny.files_in(tmp_path) == before
    (tmp_path / "earlier/notes.md").write_text("Mine")
    with pytest.raises(RepairError, match=r"notes\.md"):
        result.save(tmp_path / "earlier", overwrite=True)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_long_texts_are_truncated_and_counted(family, tmp_path, capsys):
    source = tiny.save(*tiny.build(family), tmp_path)
    assert len(predict(source, ["hurt " * 500, "hurt", "ban " * 60])) == 3
    assert "2 texts were truncated to 38 tokens" in capsys.readouterr().err


def test_predict_streams_in_order_with_probabilities(intact, test_file, tmp_path, monkeypatch):
    monkeypatch.setattr("embedding_repair.prediction.CHUNK_TEXTS", 40)
    assert predict_file(intact, test_file, tmp_path / "p.csv", probabilities=True) == 150
    header, *rows = tiny.read_csv(tmp_path / "p.csv")
    assert header == ["labels", "id", "p_neutral", "p_positive", "p_negative"]
    assert [row[0] for row in rows] == tiny.stock_labels(intact, TEST_TEXTS)
    assert [row[1] for row in rows] == [f"{number:03}" for number in range(150)]
    assert all(sum(map(float, row[2:])) == pytest.approx(1, abs=1e-4) for row in rows)


def test_predict_refuses_to_guess_from_nan(test_file, tmp_path):
    with pytest.raises(RepairError, match="Repair it first"):
        predict_file(damaged(tmp_path / "source", value=torch.nan), test_file, tmp_path / "p.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_texts_stay_text_in_the_report(broken, tmp_path):
    repair(broken, test=["<script>alert(1)</script> =1+1 {{ 7*7 }}"], out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; =1+1 {{ 7*7 }}" in page.replace(
        "<mark>", ""
    ).replace("</mark>", "")
    assert "http:" not in page
    assert "https:" not in page


def test_a_prior_gives_way_where_the_model_lacks_what_it_needs(tmp_path, capsys):
    model, tokenizer = tiny.build("fnet")
    tiny.break_rows(model, [tokenizer.sep_token_id, *IDS])
    result = repair(tiny.save(model, tokenizer, tmp_path))
    assert "structure_prior: skipped (unsupported model" in capsys.readouterr().err
    assert len(result.patch) == 1 + len(IDS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_api_works_inside_the_callers_inference_code(mode, broken, intact):
    with mode():
        rows = tiny.rows(repair(broken, train=TRAIN)).values
        assert predict(intact, TEST_TEXTS) == tiny.stock_labels(intact, TEST_TEXTS)
    assert torch.equal(rows, tiny.rows(repair(broken, train=TRAIN)).values)
