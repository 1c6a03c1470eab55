"""The output file in each of its formats."""

import csv
import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedding_repair import RepairError, predict_file, repair
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.config import SubmitConfig
from embedding_repair.data.dataset import load_dataset
from embedding_repair.data.predictions import check_predictions_file, write_predictions
from embedding_repair.tasks.classification import ClassificationTask
from embedding_repair.tasks.regression import RegressionTask
from embedding_repair.tasks.token_classification import TokenClassificationTask


def rows_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def written_ids(path, ids):
    chunks = [(part, part, np.zeros((len(part), 2))) for part in (ids[:2], ids[2:])]
    write_predictions(path, ClassificationTask(["a", "b"]), chunks, SubmitConfig())
    return [row["id"] for row in rows_in(path)]


def test_a_formula_is_written_as_text_and_said(tmp_path, capsys):
    formulas = ["=SUM(1;2)", "+A1*2", "-2+3", "@SUM(1)", " =1", "\t=1", "\r=1", "-f(x)"]
    assert written_ids(tmp_path / "out.csv", formulas) == [f"'{cell}" for cell in formulas]
    assert "would run 8 of the cells as formulas" in capsys.readouterr().err


def test_numbers_and_ids_stay_as_given(tmp_path, capsys):
    ids = ["-5", "+1.5", "-1e-05", "-aB3_x", "--x-1", "-", "-1 1", "007", "a=b"]
    assert written_ids(tmp_path / "out.txt", ids) == ids
    assert capsys.readouterr().err == ""


def test_class_names_and_the_header_are_never_formulas(tmp_path):
    out, chunks = tmp_path / "out.csv", [(["x"], ["a"], np.array([[1.5, -2]]))]
    write_predictions(out, ClassificationTask(["=a", "b"]), chunks, SubmitConfig())
    assert out.read_text() == "labels,id\n'=a,x\n"
    write_predictions(out, RegressionTask(["=a", "b"]), chunks, SubmitConfig())
    assert out.read_text() == "'=a,b,id\n1.5,-2,x\n"


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_json_lines_and_parquet_hold_exact_names_and_real_numbers(tmp_path, name):
    out, chunks = tmp_path / name, [(["007"], ["a"], np.log([[0.75, 0.25]]))]
    write_predictions(
        out, ClassificationTask(["=a", "b"]), chunks, SubmitConfig(probabilities=True)
    )
    assert rows_in(out) == [{"labels": "=a", "id": "007", "p_=a": 0.75, "p_b": 0.25}]
    write_predictions(
        out, RegressionTask(["labels"]), [(["x"], ["a"], np.array([[3.5]]))], SubmitConfig()
    )
    assert rows_in(out) == [{"labels": 3.5, "id": "x"}]


@pytest.mark.parametrize("seed", range(10))
def test_any_id_survives_each_format(tmp_path, seed):
    draw = random.Random(seed)
    ids = [
        "".join(draw.choices('a1 ,"\t\n\r=+-@😀\u2028', k=draw.randint(1, 5))) for _ in range(50)
    ]
    for name in ("out.jsonl", "out.parquet"):
        assert written_ids(tmp_path / name, ids) == ids
    assert [cell.removeprefix("'") for cell in written_ids(tmp_path / "out.csv", ids)] == ids


CLASSIFIER, LOGITS = ClassificationTask(["a", "b"]), np.log([[0.25, 0.75]])


@pytest.mark.parametrize(
    ("task", "outputs", "top_k", "header", "expected"),
    [
        (CLASSIFIER, LOGITS, 2, ["row_id", "Category:Misconception"], ["007", "b a"]),
        (CLASSIFIER, LOGITS, 1, ["Sentiment", "PhraseId"], ["b", "007"]),
        (CLASSIFIER, LOGITS, 1, ["label", "key"], ["b", "007"]),
        (CLASSIFIER, LOGITS, 1, ["key", "valid"], ["007", "b"]),
        (CLASSIFIER, LOGITS, 1, ["ID", "B", "A"], ["007", "0.75", "0.25"]),
        (
            RegressionTask(["x", "y"]),
            np.array([[1.5, 2]]),
            1,
            ["text_id", "y", "x"],
            ["007", "2", "1.5"],
        ),
        (RegressionTask(["x"]), np.array([[1.5]]), 1, ["id", "target"], ["007", "1.5"]),
        (
            TokenClassificationTask(["a", "b"]),
            np.array([{"logits": [[0, 1]]}]),
            1,
            ["Id", "Predicted"],
            ["007", "b"],
        ),
    ],
)
def test_output_takes_the_sample_header(tmp_path, task, outputs, top_k, header, expected):
    chunks, params = [(["007"], [{"words": ["w"]}], outputs)], SubmitConfig(top_k=top_k)
    for path in (tmp_path / name for name in ("out.jsonl", "out.parquet", "out.csv")):
        write_predictions(path, task, chunks, params, header)
        (row,) = rows_in(path)
        assert list(row) == header
        assert check_predictions_file(task, path, header) is None
        assert check_predictions_file(task, path)
    assert list(row.values()) == expected


def test_one_column_cannot_hold_several_targets(tmp_path):
    with pytest.raises(RepairError, match=r"submit\.sample.*\['score'\]"):
        write_predictions(
            tmp_path / "o", RegressionTask(["x", "y"]), [], SubmitConfig(), ["id", "score"]
        )


def load_with_sample(model_directory, directory, sample):
    (directory / "sample.csv").write_text(sample)
    (directory / "test.csv").write_text("row_id,text\n36696,a\n36697,b\n")
    params = RepairConfig().with_settings({"submit.sample": directory / "sample.csv"})
    return load_dataset(open_source(model_directory), None, directory / "test.csv", params)


def test_sample_names_the_id_column_of_the_test_file(intact, tmp_path):
    dataset = load_with_sample(intact, tmp_path, '\ufeff"row_id",Category\r\n1,a\r\n')
    assert (dataset.sample_header, dataset.test_ids) == (["row_id", "Category"], ["36696", "36697"])


@pytest.mark.parametrize("sample", ["", "id\n1", "id,a,a", "id,a,b", "id,positive,negative"])
def test_unmatchable_sample_is_refused_while_loading(intact, tmp_path, sample):
    with pytest.raises(RepairError, match=r"submit\.sample"):
        load_with_sample(intact, tmp_path, sample)


def test_predict_and_run_write_the_sample_header(intact, tmp_path):
    sample, file, output = (tmp_path / name for name in ("sample.csv", "test.csv", "out.csv"))
    sample.write_text("row_id,negative,positive,neutral\n")
    file.write_text("row_id,text\n36696,a\n")
    settings = {"submit.sample": sample}
    predict_file(intact, file, tmp_path / "plain.csv", probabilities=True)
    for overwrite in (False, True):
        predict_file(intact, file, output, overwrite=overwrite, settings=settings)
    repair(intact, test=file, out=tmp_path / "out", settings=settings)
    (plain,), names = rows_in(tmp_path / "plain.csv"), ["negative", "positive", "neutral"]
    expected = {"row_id": "36696", **{name: plain[f"p_{name}"] for name in names}}
    assert rows_in(output) == rows_in(tmp_path / "out/submission.csv") == [expected]
    with pytest.raises(RepairError, match="overlaps the input"):
        predict_file(intact, file, sample, overwrite=True, settings=settings)
