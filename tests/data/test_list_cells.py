"""Lists that JSON, Python or NumPy wrote into a table's cell."""

import json
import random

import numpy as np
import pytest

from embedding_repair import RepairError
from embedding_repair.core.config import DataConfig
from embedding_repair.core.types import Record, parse_literal
from embedding_repair.tasks.question_answering import _parse_answers
from embedding_repair.tasks.span_classification import parse_spans
from embedding_repair.tasks.token_classification import TokenClassificationTask


def read_words(cell):
    record = Record("line 2", "", cells={"tokens": cell})
    return TokenClassificationTask(["O"]).encoder.read_input("t.csv", record, DataConfig())["words"]


@pytest.mark.parametrize("seed", range(10))
def test_tokens_survive_each_notation(seed):
    generator = random.Random(seed)
    parts = [*"a'\"\\ ,[]()\né😀", "...", "array(", ", dtype=", "np.str_"]
    for length in (0, 1, 2, 60):
        words = [
            "".join(generator.choices(parts, k=generator.randint(1, 3))) for _ in range(length)
        ]
        arrays = np.array(words, object), np.array(words, str)
        for cell in (json.dumps(words), str(words), *map(str, arrays), str([*arrays[1]])):
            assert read_words(cell) == words, cell


@pytest.mark.parametrize("numbers", [[0], [0, 1, 2], [0, 10], [5, -100], [*range(90)]])
def test_numeric_tags_are_split(numbers):
    for cell in (str(np.array(numbers)), str(numbers)):
        assert read_words(cell) == [*map(str, numbers)]


@pytest.mark.parametrize("cell", ["[ 1 ]", '[ " a " ]', "[1] see [2]", "[CLS] a [SEP]", "a ... b"])
def test_words_in_brackets_are_not_a_list(cell):
    assert read_words(cell) == cell.split()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (str(np.array(["a"] * 1001)), "shortened"),
        (str(np.arange(1001)), "shortened"),
        ("['a' 'b]", "not a valid list"),
        ("['a', 'b', 'c", "not a valid list"),
    ],
)
def test_incomplete_list_is_refused(cell, cause):
    with pytest.raises(RepairError, match=rf"t\.csv, line 2: .*{cause}"):
        read_words(cell)


def test_nested_arrays_are_parsed():
    spans, record = np.empty(2, object), Record("line 2", "")
    spans[:] = [np.array([0, 4]), np.array([9, 15])]
    for cell in (str(spans), str(np.stack(spans))):
        assert parse_literal("t.csv", record, cell) == [[0, 4], [9, 15]]
    answers = {"text": np.array(["a", "b"], object), "answer_start": np.array([0, 2], np.int32)}
    assert parse_literal("t.csv", record, str(answers)) == {
        "text": ["a", "b"],
        "answer_start": [0, 2],
    }


def test_spans_and_answers_are_read_from_numpy_notation():
    def build_record(**cells):
        return Record("line 2", "Anna sees [1]", cells=cells)

    assert parse_spans("t.csv", build_record(spans="[[0 4]\n [5 9]]"), None) == [[0, 4], [5, 9]]
    for cell, expected in {"['Anna' 'sees']": [[0, 4], [5, 9]], "[1]": [[10, 13]]}.items():
        answers = _parse_answers("t.csv", build_record(answers=cell), DataConfig())
        assert [answer[:2] for answer in answers] == expected
