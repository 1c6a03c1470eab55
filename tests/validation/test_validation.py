"""The exported state is the best one that validation finds, with or without data."""

import json

import pytest
import torch
import transformers as tf

from embedding_repair import detect, repair
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.state import StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.estimators.logit_calibration import calibrate_on_random_texts
from embedding_repair.recipes import REPAIR_RECIPES
from embedding_repair.validation import chat, label_free
from tests import tiny

TRAIN = tiny.sentences(300, 1)
STORIES = tiny.stories(200, 1)
BROKEN_IDS = list(range(31, 121, 9))


def fill_broken_rows(model, create_row):
    tables = {
        table.name: Rows(damage.ids, create_row(table).repeat(len(damage.ids), 1))
        for table, damage in model.damaged_tables
    }
    return StepResult(Patch(tables), losses=[1.0])


def scramble_broken_rows(model, *_):
    damage, generator = model.damage.input_table, torch.Generator().manual_seed(0)
    noise = torch.randn(len(damage.ids), 32, generator=generator)
    return StepResult(Patch({damage.table: Rows(damage.ids, noise)}), losses=[1.0])


def save_damaged_decoder(directory, kind="untied", value=0.0):
    model, tokenizer = tiny.language_model(kind)
    tiny.break_rows(model, BROKEN_IDS, value)
    model.get_output_embeddings().weight.data[BROKEN_IDS] = value
    return tiny.save(model, tokenizer, directory / "damaged")


@torch.no_grad()
def compute_story_loss(directory):
    model = tf.AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    return tiny.language_loss(model, tokenizer, tiny.stories(50, 2)).item()


@pytest.fixture
def toy_passages(monkeypatch):
    """The tiny decoders know only the toy language."""
    monkeypatch.setattr(label_free, "PASSAGES", tiny.stories(24, 3))


def test_harmful_polish_is_rolled_back_to_the_priors(broken, monkeypatch, tmp_path):
    settings = {"structure_prior.enabled": False, "context_prior.enabled": False}
    expected = repair(broken, settings=settings)
    monkeypatch.setattr("embedding_repair.steps.polish.step.train_supervised", scramble_broken_rows)
    actual = repair(broken, train=TRAIN, out=tmp_path, settings=settings)
    assert torch.equal(tiny.rows(actual).values, tiny.rows(expected).values)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["verdict"]["rolled_back_to"] == "spell_prior"
    assert manifest["steps"]["polish"]["rows"] == 0


def test_label_free_repair_is_not_selected_by_labels(broken, monkeypatch):
    monkeypatch.setattr("embedding_repair.steps.context.step.run", scramble_broken_rows)
    result = repair(broken, train=TRAIN, recipe="label-free")
    assert result.rows_by_step["context_prior"] == len(result.broken)


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_harmful_prior_is_rolled_back_without_texts(kind, toy_passages, monkeypatch, tmp_path):
    source = save_damaged_decoder(tmp_path, kind)
    repair(source, out=tmp_path / "expected", settings={"output_prior.enabled": False})
    monkeypatch.setattr("embedding_repair.steps.logit_calibration.step.run", scramble_broken_rows)
    result = repair(source, out=tmp_path / "actual")
    assert result.verdict.rolled_back_to == "spell_prior"
    assert tiny.files_in(tmp_path / "actual/model") == tiny.files_in(tmp_path / "expected/model")


@pytest.mark.parametrize("value", [0.0, torch.nan])
@pytest.mark.parametrize("texts", [None, STORIES])
def test_input_is_exported_if_every_state_is_worse(
    value, texts, toy_passages, monkeypatch, tmp_path
):
    def select_frequent_token(model, *_):
        return fill_broken_rows(model, lambda table: 30 * table.read()[32].float())

    monkeypatch.setattr("embedding_repair.steps.spelling.step.run", select_frequent_token)
    settings = {"output_prior.enabled": False, "polish.epochs": 0}
    source = save_damaged_decoder(tmp_path, value=value)
    result = repair(source, texts=texts, out=tmp_path / "out", settings=settings)
    assert result.verdict.rolled_back_to == UNREPAIRED
    assert "NOT repaired" in result.verdict.summary
    zeroed = save_damaged_decoder(tmp_path / "zeroed")
    assert tiny.changed_rows(zeroed, tmp_path / "out/model") == {}


def test_model_of_another_language_keeps_its_repair(tmp_path):
    source = save_damaged_decoder(tmp_path)
    result = repair(source, out=tmp_path / "out")
    assert "only gross harm" in result.verdict.summary
    assert compute_story_loss(tmp_path / "out/model") < compute_story_loss(source)
    assert detect(tmp_path / "out/model").broken == []


def test_texts_without_broken_tokens_do_not_undo_the_repair(tmp_path):
    model, tokenizer = tiny.language_model("untied")
    token_ids = tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in tiny.FILLERS[:5]])
    tiny.break_rows(model, token_ids)
    result = repair(tiny.save(model, tokenizer, tmp_path), texts=STORIES)
    assert tiny.rows(result).ids.tolist() == sorted(token_ids)


@pytest.mark.parametrize("logit_offset", [-400.0, 400.0])
def test_calibration_discards_an_estimate_beyond_its_range(logit_offset, create_inputs, tmp_path):
    model, tokenizer = tiny.language_model("tied")
    norm, rows = model.transformer.ln_f, model.lm_head.weight.data
    norm.weight.data[0], norm.bias.data[0], rows[:, 0] = 0, 40, 0
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), settings={"detect.ids": [60]})
    damage, estimate = inputs.model.damage.input_table, rows[[60]].clone()
    estimate[0, 0] = logit_offset / 40
    start = Patch({damage.table: Rows(damage.ids, estimate)})
    patch = calibrate_on_random_texts(inputs.model, start, damage, damage.ids)
    patch.tables[damage.table].write_into(rows)
    token_ids = torch.tensor(tokenizer(STORIES)["input_ids"])
    probability = model(token_ids).logits.softmax(2)[..., 60].mean()
    assert 1e-4 < probability < 0.1


@pytest.mark.parametrize("is_harmful", [False, True])
def test_template_tokens_are_validated_on_conversations(is_harmful, monkeypatch, tmp_path):
    model, tokenizer = tiny.language_model("untied")
    marker = "Ġ" + tiny.FILLERS[0]
    tokenizer.add_tokens([marker], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}" + marker + "{{ m.content }}{% endfor %}"
    marker_id = tokenizer.convert_tokens_to_ids(marker)
    tiny.break_rows(model, [*BROKEN_IDS, marker_id])
    model.lm_head.weight.data[marker_id] = 0
    monkeypatch.setattr(chat, "CONVERSATIONS", [(text[:4], text) for text in tiny.stories(8, 3)])
    # Harm that only a text with the marker shows.
    predict_states = chat.predict_states

    def predict_with_marker_effect(inputs, patches, examples):
        assert all(example.ids.count(marker_id) == 2 for example in examples)
        predictions = predict_states(inputs, patches, examples)
        factor = 2 if is_harmful else 0.5
        losses = [[factor * loss, count] for loss, count in predictions["reverted"]]
        return predictions | {"repaired": losses}

    monkeypatch.setattr(chat, "predict_states", predict_with_marker_effect)
    source = tiny.save(model, tokenizer, tmp_path / "source")
    result = repair(source, texts=STORIES, out=tmp_path / "out")
    assert result.verdict.reverted_ids == ([marker_id] if is_harmful else [])
    changed = tiny.changed_rows(source, tmp_path / "out/model")
    assert changed["model.embed_tokens.weight"] == BROKEN_IDS + ([] if is_harmful else [marker_id])


def test_template_that_rejects_the_conversations_is_not_an_error(tmp_path):
    model, tokenizer = tiny.language_model("untied")
    tokenizer.chat_template = "{{ raise_exception('A system message must come first.') }}"
    tiny.break_rows(model, [tokenizer.eos_token_id])
    assert tiny.rows(repair(tiny.save(model, tokenizer, tmp_path))).ids.tolist() == [2]


@pytest.mark.parametrize(
    "settings", [{"spell_prior.enabled": False}, {"spell_prior.method": "mean"}]
)
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_spelling_baselines_keep_donor_rows(settings, value, intact, tmp_path):
    source, donor = tmp_path / "source", tmp_path / "donor"
    for directory, token_ids in (source, BROKEN_IDS), (donor, BROKEN_IDS[:2]):
        model = tf.AutoModelForSequenceClassification.from_pretrained(intact)
        tiny.break_rows(model, token_ids, value)
        tiny.save(model, tiny.tokenizer_for("bert"), directory)
    actual = repair(source, donor=donor, settings=settings).load_model().get_input_embeddings()
    expected = tiny.weights(intact)[tiny.BERT_TABLE]
    assert torch.allclose(actual.weight[BROKEN_IDS[2:]], expected[BROKEN_IDS[2:]], atol=1e-4)
    assert actual.weight.isfinite().all()


@pytest.mark.parametrize(
    "recipe", [name for name, it in REPAIR_RECIPES.items() if it.get("polish.epochs") == 0]
)
def test_recipe_without_polish_does_not_train_a_language_model(recipe, tmp_path):
    result = repair(save_damaged_decoder(tmp_path), texts=STORIES, recipe=recipe)
    assert result.rows_by_step["polish"] == 0
    if recipe == "mean":
        for rows in result.patch.tables.values():
            assert len(rows.values.unique(dim=0)) == 1
    assert bool(result.patch) == (recipe != "zeros")
