import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_repair import RepairError
from embedding_repair.config import CvConfig, RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.config import DataConfig
from embedding_repair.data.dataset import check_fold_sizes, load_dataset
from stages.demo import load_polar_tweets
from tests import tiny

CLEAN = (
    'id,text,labels\n1,NA,neutral\n2,"so good, 😀",positive\n'
    '3,"two\nlines",negative\n4,null,neutral\n'
)
TEXTS, LABELS = ["NA", "so good, 😀", "two\nlines", "null"], [0, 1, 2, 0]


@pytest.fixture
def read(intact, tmp_path):
    def load(content, name="file.csv", role="train", model=intact, **settings):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        files = (path, None) if role == "train" else (None, path)
        return load_dataset(open_source(model), *files, RepairConfig(data=DataConfig(**settings)))

    return load


@pytest.fixture(scope="module")
def nameless(tmp_path_factory):
    placeholders = {output: f"LABEL_{output}" for output in range(3)}
    return tiny.save(*tiny.build(id2label=placeholders), tmp_path_factory.mktemp("nameless"))


def separated(separator):
    return CLEAN.replace(", 😀", "\0").replace(",", separator).replace("\0", ", 😀")


def relabelled(*names):
    return (
        CLEAN.replace("neutral", names[0])
        .replace("positive", names[1])
        .replace("negative", names[2])
    )


SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n").replace("two\r\n", "two\n"),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "padded": separated(", "),
    "separator hint": "sep=;\n" + separated(";"),
    "header case": CLEAN.replace("id,text,labels", " ID , Text ,LABELS "),
    "label column": CLEAN.replace("labels", "label"),
    "class case": relabelled(" Neutral", "POSITIVE ", "negative"),
    "integer classes": relabelled("0", "1.0", "2"),
    "empty rows": "\n" + CLEAN.replace("\n2,", "\n\n,,\n  \n2,") + ",,\n\n",
    "title": "Text\nExported today, 4 rows,,\n\n" + CLEAN,
    "repeated header": CLEAN.replace("\n2,", "\nid,text,labels\n2,"),
    "empty last column": CLEAN.replace("labels\n", "labels,\n").replace("ive\n", "ive,\n"),
    "index column": CLEAN.replace("id,", ","),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(read, form):
    dataset = read(SAVED_AS[form])
    assert (dataset.train_texts, dataset.targets, dataset.task.names) == (
        TEXTS,
        LABELS,
        tiny.CLASSES,
    )


def test_json_lines_and_parquet(read, tmp_path):
    rows = [{"Text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "file.parquet")
    for dataset in (
        read("\n\n".join(map(json.dumps, rows)), "file.jsonl"),
        read(None, "file.parquet"),
    ):
        assert (dataset.train_texts, dataset.targets) == (TEXTS, LABELS)


def test_ids_stay_as_given_and_an_empty_text_keeps_its_row(read):
    dataset = read("id,text\n007,\n7,NA\n1e3,x\n", role="test")
    assert (dataset.test_ids, dataset.test_texts) == (["007", "7", "1e3"], ["", "NA", "x"])
    dataset = read('{"id": 1.50, "text": null}\n{"text": 12, "id": "007"}', "f.jsonl", "test")
    assert (dataset.test_ids, dataset.test_texts) == (["1.50", "007"], ["", "12"])


def test_one_column_without_ids(read):
    dataset = read('text\nhello, you\n""\na;b\n', role="test")
    assert (dataset.test_ids, dataset.test_texts) == (["0", "1", "2"], ["hello, you", "", "a;b"])


def test_two_possible_headers_are_refused(read):
    with pytest.raises(RepairError, match="lines 1 and 3 could each be the header"):
        read("text\nfirst\nid,text\nlast\n", role="test")


def test_tabs_without_quoting(read):
    assert read('id\ttext\n1\t"Hi" she said\n', "f.tsv", "test").test_texts == ['"Hi" she said']


def test_chosen_columns_and_encoding(read):
    content = "key;Post Body;text\na;café;no\n".encode("cp1252")
    dataset = read(
        content, role="test", text_column="post_body", id_column="key", encoding="cp1252"
    )
    assert (dataset.test_ids, dataset.test_texts) == (["a"], ["café"])


def test_composed_and_decomposed_accents_name_one_class(read, nameless):
    content = relabelled("e\u0301", "b", "c") + "5,x,\u00e9\n"
    assert read(content, model=nameless, labels=["\u00e9", "b", "c"]).targets == [0, 1, 2, 0, 0]


def test_labels_in_the_test_file_are_never_read(read):
    dataset = read("id,text,labels\n1,a,no such class\n", role="test")
    assert (dataset.test_texts, dataset.targets) == (["a"], [])


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_a_csv_file(read, tmp_path, seed):
    draw = random.Random(seed)
    parts = [*'a ,;"\t|\n=😀\\', "\r\n", "NA", "text", "id", "labels"]
    texts = ["".join(draw.choices(parts, k=draw.randint(0, 8))) for _ in range(30)]
    tiny.write_csv(tmp_path / "file.csv", ["id", "text"], enumerate(texts))
    assert read(None, role="test").test_texts == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        ("id,text,labels\n", "has no rows"),
        ("id,body,labels\n1,a,neutral\n", r"line 1: no column is named 'text'.*data\.text_column"),
        ("id,text\n1,a\n", "no column is named 'labels'"),
        ("text,labels\n,neutral\n ,positive\n", "every text is empty"),
        ("text,label,labels\na,0,0\n", "could each be the label column"),
        (CLEAN + "5,x,\n", "line 7: the label is missing"),
        (CLEAN + "5,x,happy\n", "line 7: unknown class 'happy'"),
        (relabelled("1", "2", "3"), "line 4: unknown class '3'"),
        (CLEAN + "2,x,neutral\n", "line 7: the id '2' is repeated from line 3"),
        (CLEAN + ",x,neutral\n", "line 7: the id is missing"),
        (CLEAN + "5,a,b,neutral\n", "line 7: 4 values under a header of 3"),
        (CLEAN + '5,"open,neutral\n6,x,neutral\n', "line 7: a quotation mark is unmatched"),
        (CLEAN.encode() + b"5,caf\xe9,neutral\n", r"line 7: .*data\.encoding"),
        (CLEAN.encode("utf-16"), r"line 1: .*data\.encoding"),
        (CLEAN.replace("negative", "neutral"), "no row of the class 'negative'"),
        pytest.param(CLEAN + "5," + "x" * 1_000_001, "line 7: over the limit", id="long"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_name_line_and_cause(read, content, message):
    with pytest.raises(RepairError, match=rf"file\.csv.*{message}"):
        read(content)


def test_size_limits(read, intact, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedding_repair.data.data_file.get_available_gibibytes", lambda: 1 / 4000)
        with pytest.raises(RepairError, match="limit of 15 rows"):
            read(CLEAN)
    assert read(CLEAN, max_rows=4).train_texts == TEXTS
    with pytest.raises(RepairError, match=r"limit of 3 rows.*data\.max_rows"):
        read(CLEAN, max_rows=3)
    with pytest.raises(RepairError, match=r"1e-05 MB.*data\.max_megabytes"):
        read(CLEAN, max_megabytes=1e-5)
    files, params = [tmp_path / "file.csv"] * 2, RepairConfig(data=DataConfig(max_rows=7))
    with pytest.raises(RepairError, match=r"file\.csv and .*file\.csv is over the limit"):
        load_dataset(open_source(intact), files, None, params)


def test_class_order_is_never_guessed(read, nameless):
    with pytest.raises(RepairError, match=r"Set data\.labels"):
        read(CLEAN, model=nameless)
    assert read(CLEAN, model=nameless, labels=["negative", "neutral", "positive"]).targets == [
        1,
        2,
        0,
        1,
    ]
    assert read(relabelled("1", "2", "3"), model=nameless, labels=[3, 2, 1]).targets == [2, 1, 0, 2]
    with pytest.raises(RepairError, match="the model's outputs are"):
        read(CLEAN, labels=["negative", "neutral", "positive"])
    with pytest.raises(RepairError, match="has 3 outputs"):
        read(CLEAN, labels=["a", "b"])


def test_a_class_with_fewer_texts_than_folds(read):
    dataset = read(CLEAN + "5,SO GOOD  ,positive\n6,so good,positive\n7,Two lines,negative\n")
    with pytest.raises(
        RepairError, match="'negative' has 1 different texts, fewer than the 2 folds"
    ):
        check_fold_sizes("file.csv", dataset, RepairConfig(cv=CvConfig(folds=[0, 1])))


def test_overlap_is_counted(intact):
    train = list(zip(TEXTS, LABELS, strict=True))
    dataset = load_dataset(open_source(intact), train, ["na", "new"], RepairConfig())
    assert "1 of the unlabelled ones are also among the labelled" in dataset.summarize()


def test_demo_keeps_each_clear_tweet_once():
    lines = ["1\t0.5\tGood\r", "2\t2\tgood", "3\t0.49\tMeh", "4\t-0.5\tBad\tday", ""]
    assert load_polar_tweets(lines) == [("Good", "positive"), ("Bad\tday", "negative")]
