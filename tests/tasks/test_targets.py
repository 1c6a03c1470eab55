"""Templates, targets, groups, and the scores and output formats that go with them."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from embedding_repair import RepairError
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.config import SubmitConfig
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.split import split_groups
from embedding_repair.data.dataset import check_fold_sizes, load_dataset
from embedding_repair.data.duplicates import group_rows
from embedding_repair.data.predictions import write_predictions
from embedding_repair.evaluation.folds import assign_folds
from embedding_repair.tasks.classification import ClassificationTask
from embedding_repair.tasks.regression import RegressionTask
from tests import tiny

TEMPLATE = {"data.template": "Q: {Question}\n{{A}}: {the answer}"}
TARGETS = {"data.targets": ["V", "A"], "finetune.new_head": True}


@pytest.fixture
def read(intact, tmp_path):
    def load(content, settings, name="file.csv"):
        if content is not None:
            (tmp_path / name).write_text(content, encoding="utf-8")
        params = RepairConfig().with_settings(settings)
        return load_dataset(open_source(intact), tmp_path / name, tmp_path / name, params)

    return load


@pytest.mark.parametrize("name", ["file.csv", "file.jsonl", "file.parquet"])
def test_a_template_joins_columns_and_leaves_their_braces_alone(read, tmp_path, name):
    rows = [{"QUESTION": "{x.y}", "the_answer": n, "label": c} for n, c in enumerate(tiny.CLASSES)]
    tiny.write_csv(tmp_path / "file.csv", rows[0], [row.values() for row in rows])
    (tmp_path / "file.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "file.parquet")
    dataset = read(None, TEMPLATE | {"cv.stratify_column": "label"}, name)
    assert (
        dataset.train_texts == dataset.test_texts == [f"Q: {{x.y}}\n{{A}}: {n}" for n in range(3)]
    )


@pytest.mark.parametrize(
    "content",
    [
        "text,V,A\nx,1.25,-3\ny,2.5,1e2\n",
        "Ratings\n\na;v;Text\n-3;1,250;x\n;;\n100; 2,5 ;y\n",
    ],
)
def test_targets_as_people_save_them(read, content):
    dataset = read(content, TARGETS)
    assert (dataset.task, dataset.targets) == (
        RegressionTask(["V", "A"], is_new=True),
        [[1.25, -3], [2.5, 100]],
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.250", "3"], [1.25, 3]),
        (["1,200.5", "1,250"], [1200.5, 1250]),
        (["1.200,5", "1.250"], [1200.5, 1250]),
        (["1\xa0200,5", "\N{MINUS SIGN}0,125"], [1200.5, -0.125]),
    ],
)
def test_a_columns_values_show_its_decimal_mark(read, cells, values):
    content = "text;V;A\n" + "".join(f"x;{cell};0\n" for cell in cells)
    assert [label[0] for label in read(content, TARGETS).targets] == values


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("text,V,A\nx,1,\n", TARGETS, "line 2: the target 'A' is missing"),
        ("text,V,A\nx,1,nan\n", TARGETS, "'nan', not a usable number"),
        ("text,V,A\nx,1,1e99\n", TARGETS, "not a usable number"),
        ("text;V;A\nx;1;1,250\n", TARGETS, "may mark decimals or thousands"),
        ("text;V;A\nx;1;2,5\ny;1;2.5\n", TARGETS, "line 3: .* mark decimals with ','"),
        ("text,V\nx,1\n", TARGETS, "no column is named 'A'"),
        ("text,V,A\nx,1,2\n", {"data.targets": ["V", "A"]}, "finetune.new_head=true adds"),
        ("text,V,A\nx,1,2\n", TARGETS | {"data.template": "{text} {v}"}, "the target 'V'"),
        ("text,V,A\nx,1,2\n", TARGETS | {"submit.top_k": 2}, "need classes"),
        ("text,label\nx,a\n", {"data.template": "{text} {LABEL}"}, "the target 'label'"),
        ("text,label\nx,a\n", {"data.template": "{text"}, "data.template: "),
        ("text,label\nx,a\n", {"data.template": "{text!r}"}, "names in braces"),
        ("text,label\nx,1.1\ny,1.2\nz,1.3\n", {"finetune.new_head": True}, "data.targets"),
        ("text,label\nx,a b\ny,c\n", {"finetune.new_head": True, "submit.top_k": 2}, "spaces"),
        ("text,V,A,g\nx,1,2, \n", TARGETS | {"cv.group_column": "g"}, "column 'g' is empty"),
    ],
)
def test_bad_columns_name_their_cause(read, content, settings, message):
    with pytest.raises(RepairError, match=message):
        read(content, settings)


def test_a_new_heads_classes_come_from_the_file(read):
    dataset = read("text,label\nw,Worry\nx,anger\ny,worry \nz,ANGER\n", {"finetune.new_head": True})
    assert (dataset.task.names, dataset.targets) == (["anger", "Worry"], [1, 0, 1, 0])


def folds_of(read, rows, column):
    settings = {"finetune.new_head": True, "cv.folds": [0, 1, 2], column: "extra"}
    dataset = read("text,label,extra\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows), settings)
    params = RepairConfig().with_settings(settings)
    check_fold_sizes("file.csv", dataset, params)
    return assign_folds(dataset.groups, dataset.strata, params.cv)


@pytest.mark.parametrize("seed", range(5))
def test_a_group_and_the_copies_of_a_text_share_a_fold(read, seed):
    draw = random.Random(seed)
    rows = [(f"text {n}", n % 3, draw.randrange(20)) for n in range(150)]
    rows += [(text.upper(), label, draw.randrange(20)) for text, label, _ in rows[:4]]
    folds = folds_of(read, rows, "cv.group_column")
    assert set(folds) == {0, 1, 2}
    assert folds[150:] == folds[:4]
    assert len({(row[2], fold) for row, fold in zip(rows, folds, strict=True)}) == len(
        {row[2] for row in rows}
    )


def test_folds_are_stratified_by_another_column(read):
    rows = [(f"text {n}", n % 2, "he" if n < 12 else "she") for n in range(90)]
    assert Counter(folds_of(read, rows, "cv.stratify_column")[:12]) == {0: 4, 1: 4, 2: 4}
    with pytest.raises(RepairError, match="2 groups in 'extra', fewer than the 3 folds"):
        folds_of(read, rows, "cv.group_column")


@pytest.mark.parametrize("seed", range(5))
def test_the_validation_split_keeps_groups_whole(seed):
    groups = group_rows(random.Random(seed).choices(range(30), k=100))
    kept, held = split_groups(groups, 0.2, seed)
    assert sorted(kept + held) == list(range(100))
    assert {groups[row] for row in kept}.isdisjoint(groups[row] for row in held)
    assert len({groups[row] for row in held}) == round(0.2 * len(set(groups)))


@pytest.mark.parametrize("seed", range(5))
def test_scores_agree_with_their_definitions(seed):
    draw, task = np.random.default_rng(seed), ClassificationTask(list("abcde"))
    logits, labels = draw.normal(size=(40, 5)), draw.integers(0, 5, 40)
    found = Scorer(task, labels.tolist()).summarize(logits, 3)
    ranks = (logits > logits[np.arange(40), labels, None]).sum(1) + 1
    assert found["map_at_3"] == pytest.approx(np.mean((ranks <= 3) / ranks), abs=1e-5)
    expected = metrics.log_loss(
        labels, task.linear_model.compute_expectation(logits), labels=range(5)
    )
    assert found["log_loss"] == pytest.approx(expected, abs=1e-5)

    values, folds = draw.normal(size=(40, 5)) * [1, 2, 3, 4, 5], [0, 1] * 20
    truth = Scorer(RegressionTask(task.names), values.tolist(), folds)
    expected = [metrics.root_mean_squared_error(values[k::2], logits[k::2]) for k in (0, 1)]
    assert truth.score_folds(logits.tolist()) == pytest.approx(expected)
    low, high = truth.compute_interval(logits.tolist(), None, 500, 0)
    assert low < np.mean(expected) < high
    assert truth.compute_interval(logits.tolist(), logits.tolist(), 100, 0) == (0, 0)


def test_top_k_probabilities_and_values_in_the_output_file(tmp_path):
    chunks, out = [(["007"], ["a"], np.log([[0.2, 0.5, 0.3]]))], tmp_path / "out.csv"
    write_predictions(
        out, ClassificationTask(list("abc")), chunks, SubmitConfig(top_k=2, probabilities=True)
    )
    assert out.read_text() == "labels,id,p_a,p_b,p_c\nb c,007,0.2,0.5,0.3\n"
    write_predictions(
        out, RegressionTask(["V", "A"]), [(["x"], ["a"], np.array([[3.5, -1]]))], SubmitConfig()
    )
    assert out.read_text() == "V,A,id\n3.5,-1,x\n"
