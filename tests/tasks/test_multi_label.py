import json

import numpy as np
import pytest
from sklearn.metrics import f1_score

from embedding_repair import RepairError, predict_file, repair
from embedding_repair.core.metrics import Scorer
from embedding_repair.tasks.multi_label import MultiLabelTask
from tests import tiny

NAMES = ["emotional", "calm or glad"]
TEXTS = [text for text, _ in tiny.sentences(30, 0)]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    options = {"id2label": dict(enumerate(NAMES)), "problem_type": "multi_label_classification"}
    model, tokenizer = tiny.build(initializer_range=0.5, **options)
    return tiny.save(model, tokenizer, tmp_path_factory.mktemp("multi_label"))


@pytest.mark.parametrize("seed", range(5))
def test_score_matches_scikit_learn(seed):
    targets, predictions = np.random.default_rng(seed).integers(0, 2, (2, 40, 4)).tolist()
    actual = Scorer(MultiLabelTask(list("abcd")), targets).score(predictions)
    assert actual == pytest.approx(f1_score(targets, predictions, average="macro"))


def test_predictions_match_transformers(model_directory, tmp_path):
    file = tiny.write_csv(tmp_path / "test.csv", ["id", "text"], enumerate(TEXTS))
    predict_file(model_directory, file, tmp_path / "out.csv", probabilities=True)
    header, *rows = tiny.read_csv(tmp_path / "out.csv")
    expected = tiny.stock_logits(model_directory, TEXTS).sigmoid().numpy()
    assert header == ["labels", "id", *(f"p_{name}" for name in NAMES)]
    assert np.allclose(np.array([row[2:] for row in rows], float), expected, atol=1e-4)
    expected_names = [np.array(NAMES)[row > 0.5].tolist() for row in expected]
    assert [json.loads(row[0]) for row in rows] == expected_names


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        ("emotional", {}, "needs data.targets"),
        ([0, 2], {"data.targets": NAMES}, "'calm or glad' must be 0 or 1, got '2'"),
        ([0, 1], {"data.targets": NAMES[::-1]}, "the model's outputs are"),
        ([0, 1], {"data.targets": NAMES, "submit.top_k": 2}, "top_k must be 1"),
        ([0, 1], {"data.targets": NAMES, "probe.method": "ridge"}, "probe.method"),
    ],
)
def test_invalid_input_names_its_cause(model_directory, label, settings, message):
    with pytest.raises(RepairError, match=message):
        repair(model_directory, train=[(text, label) for text in TEXTS], settings=settings)
