"""The same checks over every task. A new task needs one entry in CASES."""

import json
import shutil
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, compare, pipeline, predict, repair
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.collapse import causes_collapse
from embedding_repair.core.examples import Example
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.task.base import Task
from embedding_repair.data.dataset import load_dataset
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import PRIORS
from embedding_repair.tasks import TASKS, detect_task, restore_task
from embedding_repair.tasks.classification import ClassificationTask
from embedding_repair.tasks.language_modeling import CausalLMTask, MaskedLMTask, Seq2SeqTask
from embedding_repair.tasks.multi_label import MultiLabelTask
from embedding_repair.tasks.multiple_choice import MultipleChoiceTask
from embedding_repair.tasks.pronoun import PronounAnswerTask, PronounChoiceTask, PronounSpanTask
from embedding_repair.tasks.question_answering import QuestionAnsweringTask
from embedding_repair.tasks.regression import RegressionTask
from embedding_repair.tasks.sentence_embedding import SentenceEmbeddingTask
from embedding_repair.tasks.span_classification import SpanClassificationTask
from embedding_repair.tasks.token_classification import TokenClassificationTask
from tests import heads, tiny
from tests.helpers import predict_outputs
from tests.simulated_mps import DEVICE, SimulatedMps

COUNT = 180
PAIRS = tiny.sentences(COUNT, 21)
TEXTS = [text for text, _ in PAIRS]
VALUES = {"neutral": [0.0, 1.0], "positive": [1.0, 0.0], "negative": [-1.0, 0.0]}
INDICATORS = {"neutral": [0.0, 1.0], "positive": [1.0, 1.0], "negative": [1.0, 0.0]}
NEW_HEAD = {"finetune.new_head": True, "finetune.layers": 3, "finetune.lr": 2e-3}
NEW_HEAD |= {"finetune.head_lr": 3e-3, "polish.epochs": 16}


@dataclass
class Case:
    """Without `build`, the model is one that we fine-tune from a classifier."""

    build: object
    train: list | None = None
    settings: dict = field(default_factory=dict)

    @property
    def test(self):
        return TEXTS if not self.train or isinstance(self.train[0], tuple) else self.train


def regressor():
    options = {"id2label": {0: "mood", 1: "calm"}, "problem_type": "regression"}
    return tiny.teach(*tiny.build(**options), targets=VALUES)


def build_multi_label_model():
    options = {"id2label": {0: "mood", 1: "calm"}, "problem_type": "multi_label_classification"}
    return tiny.teach(*tiny.build(**options), targets=INDICATORS)


def encoder():
    model, tokenizer = tiny.teach(*tiny.build())
    return model.base_model, tokenizer


CASES = {
    ClassificationTask: Case(lambda: tiny.teach(*tiny.build()), PAIRS),
    RegressionTask: Case(
        regressor,
        [(text, VALUES[label]) for text, label in PAIRS],
        {"data.targets": ["mood", "calm"]},
    ),
    MultiLabelTask: Case(
        build_multi_label_model,
        [(text, INDICATORS[label]) for text, label in PAIRS],
        {"data.targets": ["mood", "calm"]},
    ),
    TokenClassificationTask: Case(lambda: heads.trained("tag"), heads.tagged(COUNT, 0)),
    QuestionAnsweringTask: Case(lambda: heads.trained("answer"), heads.questions(COUNT, 0)),
    MultipleChoiceTask: Case(
        lambda: heads.trained("choose"),
        heads.choices(COUNT, 0),
        {"data.choice_columns": heads.CHOICES},
    ),
    SpanClassificationTask: Case(None, heads.spanned(COUNT, 0)),
    **dict.fromkeys(
        (PronounSpanTask, PronounChoiceTask, PronounAnswerTask),
        Case(None, heads.pronouns(COUNT, 0)),
    ),
    SentenceEmbeddingTask: Case(encoder),
    CausalLMTask: Case(lambda: tiny.language_model("untied")),
    MaskedLMTask: Case(lambda: tiny.language_model("masked")),
    Seq2SeqTask: Case(lambda: tiny.language_model("seq2seq")),
    Task: Case(lambda: tiny.build(loader=tf.AutoModel)),
}
every_task = pytest.mark.parametrize("kind", TASKS)
with_targets = pytest.mark.parametrize("kind", [kind for kind in TASKS if CASES[kind].train])


@pytest.fixture(scope="module")
def models(tmp_path_factory, intact):
    """For each task, a model that has learned it and then lost a third of its words."""

    class Models(dict):
        def __missing__(self, kind):
            case, folder = CASES[kind], tmp_path_factory.mktemp(kind.__name__)
            if case.build:
                model, tokenizer = case.build()
            else:
                settings = NEW_HEAD | {"finetune.task": kind.key}
                model = repair(intact, train=case.train, settings=settings).load_model()
                tokenizer = tiny.tokenizer_for("bert")
            tiny.break_rows(model, range(31, 150, 3))
            self[kind] = tiny.save(model, tokenizer, folder)
            return heads.as_embedder(folder) if kind is SentenceEmbeddingTask else folder

    return Models()


def load_labeled_inputs(folder, kind, settings=None):
    params = RepairConfig().with_settings(CASES[kind].settings | (settings or {}))
    data = load_dataset(open_source(folder), CASES[kind].train, None, params)
    return RepairInputs.from_texts(open_source(folder), data.texts, params), data


@every_task
def test_the_config_chooses_it_and_it_survives_being_stored(models, kind):
    task = detect_task(open_source(models[kind]))
    assert type(task) is kind
    assert restore_task(json.loads(json.dumps(task.to_json()))) == task
    assert type(restore_task(task.identity)) is kind
    assert restore_task(task.identity).names == task.names


@pytest.mark.parametrize(
    "kind", [ClassificationTask, RegressionTask, CausalLMTask, MaskedLMTask, Seq2SeqTask, Task]
)
def test_its_outputs_for_a_plain_text_are_those_of_plain_transformers(models, kind, create_inputs):
    inputs = create_inputs(models[kind], TEXTS[:1], precision="fp32")
    example = inputs.task.apply_objective(inputs.data.texts[0])
    model = getattr(tf, inputs.model.source.head_class).from_pretrained(models[kind])
    (found,), ids = predict_outputs(inputs, Patch(), [example]), torch.tensor([example.ids])
    if kind().language_objective:
        labels = ids if kind is CausalLMTask else torch.tensor([example.labels])
        assert found[0] / found[1] == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-4)
    else:
        assert np.allclose(found, model(ids)[0][0].detach(), atol=1e-5)


@every_task
def test_compare_tells_a_copy_from_a_changed_model(models, kind, tmp_path):
    case = CASES[kind]
    repair(models[kind], recipe="spelling", out=tmp_path)
    same, changed = (
        compare(it, models[kind], case.test, settings=case.settings)
        for it in (models[kind], tmp_path / "model")
    )
    ideal = {"agreement": 1, "cosine": 1, "perplexity_ratio": 1, "divergence": 0, "difference": 0}
    ideal |= {"entity_f1": 1, "answer_f1": 1}
    measures = same.keys() & ideal.keys()
    assert {key: same[key] for key in measures} == pytest.approx(
        {key: ideal[key] for key in measures}, abs=1e-6
    )
    assert max(abs(changed[key] - ideal[key]) for key in measures) > 1e-4


@every_task
def test_a_repair_changes_the_broken_rows_alone(models, kind, tmp_path):
    case = CASES[kind]
    result = repair(
        models[kind], train=case.train, test=case.test, out=tmp_path, settings=case.settings
    )
    assert list(tiny.changed_rows(models[kind], tmp_path / "model").values()) == [
        [row.id for row in result.broken]
    ]
    if case.train or kind is SentenceEmbeddingTask:
        again = predict(tmp_path / "model", case.test, settings=case.settings)
        assert again == [pytest.approx(it, abs=1e-5) for it in result.predictions]
        assert len(tiny.read_csv(tmp_path / "submission.csv")) == COUNT + 1
        assert result.verdict.measure == result._inputs.task.metric.key
    else:
        with pytest.raises(RepairError, match="no classification head"):
            predict(tmp_path / "model", TEXTS)


@every_task
def test_no_float64_tensor_is_on_the_compute_device(models, kind, monkeypatch, tmp_path):
    source, case = models[kind], CASES[kind]
    if not case.train:
        # An added token brings in the subword distillation.
        source = shutil.copytree(source, tmp_path / "source")
        tokenizer = tf.AutoTokenizer.from_pretrained(source)
        tokenizer.add_tokens(["walkhurt"])
        tokenizer.save_pretrained(source)
    for module in ("core.runtime.hardware", "core.model_context"):
        monkeypatch.setattr(f"embedding_repair.{module}.choose_device", lambda _: DEVICE)
    short_training = {
        "runtime.precision": "fp32",
        "spell_prior.relatives": 0,
        "pieces_prior.contexts": 2,
        "language.max_steps": 1,
        "context_prior.max_steps": 1,
        "structure_prior.steps": 1,
        "detect.ids": [2, 3],
    }
    settings, train = case.settings | short_training, case.train and case.train[:16]
    with SimulatedMps() as device:
        repair(source, train=train, test=case.test[:8], texts=TEXTS * 2, settings=settings)
        compare(models[kind], models[kind], case.test[:4], settings=case.settings)
    assert device.operation_count > 1000


def test_simulated_device_rejects_float64():
    with SimulatedMps():
        doubled = 2 * torch.ones(3).to(DEVICE)
        assert doubled.cpu().double().tolist() == [2, 2, 2]
        with pytest.raises(AssertionError, match="float64"):
            doubled.double()


@pytest.mark.parametrize("kind", [kind for kind in TASKS if kind is not Seq2SeqTask])
def test_collapse_check_rejects_rows_that_hide_the_text(models, kind, create_inputs):
    inputs = create_inputs(models[kind], precision="fp32")
    texts = [
        Example(windows[0])
        for windows in inputs.model.vocabulary.sequences.encode_windows(
            TEXTS, inputs.model.window_length
        )
    ]
    with inputs.model.load_frozen_model().patched(Patch(), texts) as frozen:
        token_ids = torch.arange(5, len(frozen.embedding.matrix))
        healthy = frozen.embedding.matrix[token_ids]
        for rows, expected in (healthy, False), (healthy[:1].expand_as(healthy), True):
            patch = Patch({frozen.table_name: Rows(token_ids, rows)})
            assert causes_collapse(frozen, inputs.model.vocabulary, texts, patch) == expected


@pytest.mark.parametrize("kind", [kind for kind in TASKS if not kind().language_objective])
def test_collapsed_state_is_rolled_back_without_texts(models, kind, monkeypatch):
    def copy_one_row(model, *_):
        (table,), token_ids = model.tables, model.damage.input_table.ids
        rows = Rows(token_ids, table.read()[32].repeat(len(token_ids), 1))
        return StepResult(Patch({table.name: rows}))

    monkeypatch.setattr("embedding_repair.steps.special_tokens.step.run", copy_one_row)
    result = repair(models[kind], settings={"detect.ids": [*range(5, 31), *range(33, 175)]})
    assert result.verdict.measure == "input_dependence"
    assert result.verdict.rolled_back_to in (UNREPAIRED, "spell_prior")
    assert result.rows_by_step["structure_prior"] == 0


@with_targets
@pytest.mark.parametrize("is_new", [False, True])
def test_the_polish_improves_held_out_texts_whose_labels_never_reach_it(models, kind, is_new):
    settings = NEW_HEAD | {"finetune.task": kind.key, "polish.epochs": 2} if is_new else {}
    inputs, data = load_labeled_inputs(
        models[ClassificationTask if is_new else kind], kind, settings
    )
    state = pipeline.run_steps(inputs, pipeline.create_initial_state(inputs), PRIORS)
    held_out = range(0, COUNT, 4)

    def polished(targets):
        fold = inputs.with_labels(data.task, targets, data.groups, held_out)
        return pipeline.run_step("polish", fold, state)

    outcome = polished(data.targets)
    other = polished([data.targets[1 if row in held_out else row] for row in range(COUNT)])
    assert torch.equal(tiny.rows(other).values, tiny.rows(outcome).values)
    assert (other.patch.head, other.outputs.tolist()) == (
        outcome.patch.head,
        outcome.outputs.tolist(),
    )
    if not is_new:
        after, before = (
            data.task.blender.compute_loss(it, data.targets[::4], is_balanced=False)
            for it in (outcome.outputs, state.outputs[UNREPAIRED][::4])
        )
        assert after < before


@with_targets
def test_a_new_head_learns_it_and_its_export_answers_alike(intact, kind, tmp_path):
    case, settings = CASES[kind], NEW_HEAD | {"finetune.task": kind.key} | CASES[kind].settings
    result = repair(intact, train=case.train[:150], test=case.test, out=tmp_path, settings=settings)
    again = predict(tmp_path / "model", case.test, settings=case.settings)
    assert again == [pytest.approx(it, abs=1e-4) for it in result.predictions]
    inputs, data = load_labeled_inputs(tmp_path / "model", kind)
    guesses = data.task.decoder.decode_predictions(
        pipeline.create_initial_state(inputs).outputs[UNREPAIRED][150:]
    )
    score = Scorer(data.task, data.targets[150:]).score(guesses)
    assert score < 0.3 if data.task.metric.sign < 0 else score > 0.8


@with_targets
@pytest.mark.parametrize("seed", range(3))
def test_right_answers_lead_any_others(models, kind, seed):
    _, data = load_labeled_inputs(models[kind], kind)
    truth = Scorer(data.task, data.targets, [row % 2 for row in range(COUNT)])
    wrong = [data.targets[row] for row in np.random.default_rng(seed).permutation(COUNT)]
    low, high = truth.compute_interval(data.targets, wrong, 200, seed)
    assert 0 < low < truth.compute_gain(data.targets, wrong) < high
    assert truth.score(data.targets) == (0 if data.task.metric.sign < 0 else 1)


@with_targets
def test_a_blend_follows_the_member_with_all_the_weight(models, kind):
    inputs, data = load_labeled_inputs(models[kind], kind)
    first = pipeline.create_initial_state(inputs).outputs[UNREPAIRED]
    second = pipeline.run_step("spell_prior", inputs, RepairState()).outputs
    for weights, member in ([1, 0], first), ([0, 1], second):
        assert data.task.decoder.decode_predictions(
            data.task.blender.blend_outputs([first, second], weights)
        ) == data.task.decoder.decode_predictions(member)
