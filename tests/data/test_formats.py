"""Every row of a file is read, or the message names the cause."""

import csv
import gzip
import io
import json
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_repair import RepairError
from embedding_repair.core.config import DataConfig
from embedding_repair.data import delimited, text_formats
from embedding_repair.data.columns import Columns
from embedding_repair.data.loading import assign_row_ids, check_rows, load_records
from embedding_repair.data.records import READERS, RecordFile

TABLE, ROWS = "id,text\n7,a\n8,b\n", [("7", "a"), ("8", "b")]


@pytest.fixture
def read(tmp_path):
    def load(name, content, labelled=False, **settings):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        records = load_records(path, Columns(DataConfig(**settings), labelled))
        return [(record.id, record.text) for record in assign_row_ids(records)]

    return load


def numbered(*texts):
    return [(str(number), text) for number, text in enumerate(texts)]


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def edited(book, old, new):
    with zipfile.ZipFile(io.BytesIO(book)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    return zipped({name: content.replace(old, new) for name, content in members.items()})


def parquet(columns, index=None):
    metadata = {"pandas": json.dumps({"index_columns": [index]})} if index else None
    pq.write_table(pa.table(columns, metadata=metadata), saved := io.BytesIO())
    return saved.getvalue()


def index_range(name, *bounds):
    return {
        "kind": "range",
        "name": name,
        **dict(zip(("start", "stop", "step"), bounds, strict=True)),
    }


OBJECTS = [{"id": 7, "text": "a"}, {"id": 8, "text": "b"}]
BOOK = workbook([["id", "text"], [7, "a"], [8, "b"]])
SAME_ROWS = {
    "gzip.csv.GZ": gzip.compress(TABLE.encode(), mtime=0),
    "mac.zip": zipped({"d/": "", "d/t.csv": TABLE, "__MACOSX/d/._t.csv": "x", "README.md": "x"}),
    "parquet.zip": zipped({"t.parquet": parquet({"id": [7, 8], "text": ["a", "b"]})}),
    "book.xlsx.gz": gzip.compress(BOOK),
    "indented.json": "\ufeff\n" + json.dumps(OBJECTS, indent=1),
    "long.json": json.dumps([row | {"more": "x" * 600_000} for row in OBJECTS]),
    "lines.ndjson": "\n".join(map(json.dumps, OBJECTS)),
    "titled.tsv": "My export\n" + TABLE.replace(",", "\t"),
    "cr.csv": TABLE.replace("\n", "\r"),
    "cr cr lf.csv": TABLE.replace("\n", "\r\r\n"),
    "title.csv": "Exported today, 2 rows\n" + TABLE,
    "quote in the title.csv": '"Best of\n' + TABLE,
    "title like a header.csv": "Review, May\n\n" + TABLE,
    "one word title.csv": "Text\n" + TABLE,
    "details.csv": "Exported,today\nBy,Ann\n\nid,text\n7,a\n8,b\n",
    "book.xlsx": BOOK,
    "titled.xlsx": workbook([["Report"], [], ["id", "text"], [7, "a"], [], [8, "b"]], []),
    "offset.xlsx": workbook([[], [None, "id", "text"], [None, 7, "a"], [None, 8, "b"]]),
    "floats.xlsx": edited(BOOK, b"<v>7</v>", b"<v>7.0</v>"),
    "formula.xlsx": edited(BOOK, b"<v>8</v>", b"<f>A2+1</f><v>8</v>"),
    "wrong size.xlsx": edited(BOOK, b'ref="A1:B3"', b'ref="A1:A1"'),
    "textID.csv": TABLE.replace("id", "textID"),
    "tweet_id.csv": ",tweet_id,text\n0,7,a\n1,8,b\n",
    "index.csv": TABLE.replace("id", ""),
    "index read back.csv": TABLE.replace("id", "Unnamed: 0"),
    "year.csv": "id,tweet,2020\n7,a,1\n8,b,2\n",
    "id first.csv": "tweet_id,id,text\n1,7,a\n2,8,b\n",
    "range.parquet": parquet({"text": ["a", "b"]}, index_range("id", 7, 9, 1)),
    "unnamed range.parquet": parquet({"text": ["a", "b"]}, index_range(None, 7, 9, 1)),
    "stored index.parquet": parquet({"text": ["a", "b"], "key": [7, 8]}, "key"),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_form_gives_the_same_ids_and_texts(read, capsys, name):
    assert read(name, SAME_ROWS[name]) == ROWS
    assert "numbered" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", "text,lang,kind\nhi,en,post\nhalo,id,comment\n", ["hi", "halo"]),
        ("t.csv", "text,kind\nhi,post\nid,comment\nyo,post\n", ["hi", "id", "yo"]),
        ("t.csv", "text,a,b\nhi,en,x\n\nhalo,id,comment\nyo,en,x\n", ["hi", "halo", "yo"]),
        ("t.csv", 'a;text\nx;"one\n\nid,text,labels\ntwo"\n', ["one\n\nid,text,labels\ntwo"]),
        ("t.csv", "text\ntext\nno, comment\n", ["text", "no, comment"]),
        ("t.csv", "Review\n\nreview,stars\nfine,5\n", ["fine"]),
        ("t.csv", "My export\ntext\nfine\n", ["fine"]),
        ("t.csv", "text\na\rb\nc\n", ["a\rb", "c"]),
        ("t.csv", 'text\r"a\nb"\rc\r', ["a\nb", "c"]),
        ("t.tsv", 'text\tn\n"Hi" she said\t1\nso"\t2\n', ['"Hi" she said', 'so"']),
        ("t.tsv", 'text\tn\n"a\nb"\t1\n"say ""hi"""\t2\n', ["a\nb", 'say "hi"']),
        ("t.tsv", 'text\n"open\nshut\n', ['"open', "shut"]),
        ("t.txt", 'a day\n"I loved it\nContent\nawful, truly"\n', None),
        ("t.txt", "Review, then decide\nfine\ntext\n", None),
        ("t.txt", "fine\nno, comment\nwell, then\n", None),
        ("t.txt", "a day\nText\nfine\n", None),
        ("t.txt", "Target\n12\n", None),
        ("t.txt", "a\rb\r\n\r\nc", ["a\rb", "c"]),
        ("t.txt", "a\rb\r", ["a", "b"]),
        ("t.txt", "Like, comment, subscribe!\nI came, I saw, I left\n", None),
        ("t.txt", "Race, class, and sex\nRed, white, and blue\n", None),
        ("t.txt", 'text\n"a, b"\nc\n', None),
        ("t.csv", 'text\n"a, b"\nc\n', ["a, b", "c"]),
        ("t.csv", "tweet;lang\na;en\n", ["a"]),
        ("t.csv", "text,n,n\nNaN,1,2\na\0b,,\n#N/A,1,2,,\n", ["NaN", "a\0b", "#N/A"]),
        ("t.csv", "text\n" + "\n" * 1100 + "007\n1.50\n", ["007", "1.50"]),
        ("t.xlsx", workbook([["text"], ["#N/A"], [True], [1]]), ["#N/A", "True", "1"]),
        ("t.json", '["a", "b"]', ["a", "b"]),
        ("t.xlsx", workbook([["text", "n"], ["=D", 1], ["a_x000D_b"]]), ["=D", "a\rb"]),
        ("t.parquet", parquet({"text": ["a"]}, index_range("id", 7, 9, 1)), ["a"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_row_is_lost_split_or_merged(read, name, content, texts):
    assert read(name, content) == numbered(*(texts or content.splitlines()))


REFUSED = {
    "stray.tsv": ('id\ttext\n1\t"Best\n2\tawful\n3\tsaid"\n', "line 2: quotation marks enclose"),
    "stray ragged.tsv": ('id\ttext\t\n1\t"Best\n2\tsaid"\t\n', "line 2: quotation marks enclose"),
    "stray first.tsv": ('text\tid\n"Best\t1\nsaid"\t2\n', "line 2: quotation marks enclose"),
    "stray cr.tsv": ('id\ttext\r1\t"Best\r2\tsaid"\r', "line 2: quotation marks enclose"),
    "both.tsv": ('id\ttext\n1\t"a\nb"\n2\t"open\n', "line 3: .*quotation marks"),
    "headerless.csv": ("900,a fine day\n901,comment\n902,b\n", "line 1: .*no header"),
    "first row.csv": ("900,comment\n901,b\n", "line 1: .*no header"),
    "one column.csv": ("a day\nContent\nfine\n", "line 1: .*no header"),
    "unknown.csv": ("body,lang,kind\nhalo,id,comment\nhi,en,text\n", r"line 1: .*text_column"),
    "unknown.tsv": ("id\tbody\n1\ta\n", r"line 1: .*text_column"),
    "two headers.csv": ("text\nfirst\nid,text\na,b\n", "lines 1 and 3 could each be the header"),
    "headerless.xlsx": (workbook([[7, "a"], [8, "comment"]]), "line 1: .*no header"),
    "short.csv": ("id,text,lang\n7,a\n", "line 2: 2 values under a header of 3"),
    "long first.csv": ("id,text\n7" + ",a" * 9 + "\n8,b\n", "line 2: too many values"),
    "twice.csv": ("text,text\na,b\n", "could each be the text column"),
    "lines.json": ('{"text": "a"}\n{"text": "b"}', r"Extra data.*\.jsonl"),
    "line.json": ('{"text": "a"}', r"\.jsonl"),
    "array.jsonl": ('[{"text": "a"}]', r"line 1: expected a JSON object.*\.json file"),
    "endless.conll": ("a O\n" * 50_001, "line 1: a sentence has over 50,000 words"),
    "not one.parquet": (TABLE, "is unreadable"),
    "sheets.xlsx": (workbook([["text"], ["a"]], [["text"], ["b"]]), "could each contain the texts"),
    "empty.xlsx": (workbook(), "is empty"),
    "not one.xlsx": (TABLE, "is unreadable"),
    "two.zip": (zipped({"a.csv": TABLE, "b.csv": TABLE}), r"got 2 among \['a.csv', 'b.csv'\]"),
    "none.zip": (zipped({"a.pdf": ""}), "got 0"),
    "not one.zip": (TABLE, "is unreadable"),
    "not one.csv.gz": (TABLE, "is unreadable"),
    "nameless.gz": (gzip.compress(b"text"), r"as in texts\.csv\.gz"),
    "cut.json": ('[{"text": "a"},\n', "Expecting value: line 2"),
    "nested.json": ('[{"text": "a"}, ["b"]]', "item 2: expected"),
    "latin.json": (b'[\n{"text": "caf\xe9"}]', r"line 2: .*data\.encoding"),
    "half.json": ('[{"text": "\\ud83d"}]', "item 1: half of"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_one_line_with_the_file_and_the_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(RepairError, match=rf"^.*{name}.*{message}.*\Z"):
        read(name, content)


@pytest.mark.parametrize("name", ["gzip.csv.GZ", "mac.zip", "parquet.zip", "book.xlsx"])
def test_a_damaged_archive_is_read_rightly_or_refused(read, name):
    draw, whole = random.Random(0), SAME_ROWS[name]
    for place in draw.choices(range(len(whole)), k=40):
        for damaged in (whole[:place], whole[:place] + b"\xff" + whole[place + 1 :]):
            try:
                assert read(name, damaged) == ROWS
            except RepairError as error:
                assert name in str(error) and "\n" not in str(error)


def test_limits_bound_the_unpacked_data(read, tmp_path):
    table = "text\n" + "a" * 30_000
    files = {
        "t.csv.gz": gzip.compress(table.encode()),
        "t.zip": zipped({"t.csv": table}),
        "t.json.gz": gzip.compress(json.dumps(table.split()).encode()),
        "t.parquet": parquet({"text": table.split()[1:]}),
        "indented.json": json.dumps(["a" * 100] * 300, indent=1),
        "t.xlsx": workbook([[line] for line in table.split()]),
    }
    for name, content in files.items():
        with pytest.raises(RepairError, match="over the limit"):
            read(name, content, max_megabytes=0.025)
        streamed = RecordFile(tmp_path / name, Columns(DataConfig(max_megabytes=0.025), False))
        if name in ("t.csv.gz", "t.zip", "t.parquet"):
            assert check_rows(name, streamed) == 1
        else:
            with pytest.raises(RepairError, match="over the limit"):
                check_rows(name, streamed)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "tweet_id,text,label\n5,a,x\n5,b,y\n", "line 3: the id '5' is repeated"),
        ("t.csv", ",text,label\n0,a,x\n0,b,y\n", "line 3: the id '0' is repeated"),
        ("t.csv", "textID,text,label\n5,a,x\n,b,y\n", "line 3: the id is missing"),
        ("t.jsonl", '{"textID":5,"text":"a","label":0}\n{"text":"b","label":1}', "is missing"),
    ],
)
def test_unfit_ids_under_other_names_give_way_to_numbers(
    read, capsys, name, content, cause, labelled
):
    assert read(name, content, labelled) == numbered("a", "b")
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and "numbered from 0" in message


def test_a_chosen_id_column_must_be_fit(read):
    with pytest.raises(RepairError, match="is repeated"):
        read("t.csv", "tweet_id,text\n5,a\n5,b\n", id_column="tweet_id")


def test_numbering_is_said_once_and_only_where_ids_are_written(tmp_path, capsys):
    path, params = tmp_path / "t.csv", DataConfig()
    path.write_text("text,label\na,x\n")
    load_records(["a"], Columns(params, False))
    load_records(path, Columns(params, True))
    load_records(path, Columns(params, False), writes_ids=False)
    assert capsys.readouterr().err == ""
    records = RecordFile(path, Columns(params, False))
    assert list(records) == list(records)
    assert capsys.readouterr().err == f"{path} has no id column, so its rows are numbered from 0.\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "Report\n\n" + TABLE, "line 3 is the header"),
        ("t.csv", TABLE + "id,text\n", "rows that repeat the header are skipped"),
        ("t.tsv", 'text\n"a\nb"\n', "line 2: quoted lines are read as one text"),
    ],
)
def test_lines_that_give_no_row_of_their_own_are_named(read, capsys, name, content, message):
    read(name, content)
    assert capsys.readouterr().err.count(message) == 1


def test_table_named_txt_names_the_suffix_to_use(read, capsys):
    assert read("t.txt", TABLE) == numbered(*TABLE.split())
    assert re.search(r"first text is 'id,text'.*rename a table to \.csv", capsys.readouterr().err)
    with pytest.raises(RepairError, match=r"t\.txt needs more columns.*rename a table to \.csv"):
        read("t.txt", "text,label\na,x\n", labelled=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "id,text,,\n7,a,,\n8,b, rest,\n"),
        ("t.xlsx", workbook([["id", "text"], [7, "a"], [8, "b", "rest"]])),
    ],
    ids=["csv", "xlsx"],
)
def test_unnamed_columns_are_ignored_with_a_message(read, capsys, name, content):
    assert read(name, content) == ROWS
    (message,) = capsys.readouterr().err.splitlines()
    assert "line 3: unnamed columns are ignored" in message


@pytest.mark.parametrize(
    ("name", "content", "texts", "has_header"),
    [
        ("t.csv", 'ham,"a, b"\nspam,c\n', ["a, b", "c"], False),
        ("t.csv", "1,a\n0,1\n", ["a", "1"], False),
        ("t.csv", "\n1,comment\n0,b\n", ["comment", "b"], False),
        ("t.csv", "ham,1\nid,text\n", ["1", "text"], False),
        ("t.tsv", '0\ta, b, c\n1\t"d, e\n', ["a, b, c", '"d, e'], False),
        ("t.xlsx", workbook([[1, "a"], [0, "b"]]), ["a", "b"], False),
        ("t.csv", "0,1\nham,a\n", ["a"], True),
        ("t.csv", ",0,1\n0,ham,a\n", ["a"], True),
        ("t.csv", "id,0,1\n0,ham,a\n", ["a"], True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_columns_are_selected_by_index(read, capsys, name, content, texts, has_header):
    assert read(name, content, labelled=True, text_column=1, label_column=0) == numbered(*texts)
    assert ("read as the header" if has_header else "without a header") in capsys.readouterr().err


def test_index_never_turns_a_header_into_a_row(read):
    with pytest.raises(RepairError, match=r"no column is named '1' in \['label', 'tweet'\]"):
        read("t.csv", "label,tweet\nham,a\n", text_column=1)
    assert read("t.csv", "key,2020\n7,a\n8,b\n", text_column=2020, id_column="key") == ROWS


@pytest.mark.parametrize("row_index", range(7))
@pytest.mark.parametrize("row", ["a,b,c", "a" + ",b" * 9, "a", 'a,"b', 'a,"b"c'])
def test_bad_row_is_located_at_any_chunk_offset(read, monkeypatch, row_index, row):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 3)
    rows = [f'{number},"two\nlines"' for number in range(7)]
    rows.insert(row_index, row)
    with pytest.raises(RepairError, match=f"line {2 + 2 * row_index}: "):
        read("t.csv", "\n".join(["id,text", *rows]))


def test_large_ids_beside_nulls_stay_exact(tmp_path):
    ids, columns = [2**63 - 1, None], Columns(DataConfig(), False)
    (tmp_path / "t.parquet").write_bytes(parquet({"id": ids, "text": ["a", "b"]}))
    (tmp_path / "t.json").write_text(json.dumps([{"id": it, "text": "a"} for it in ids]))
    for path in tmp_path.iterdir():
        assert [record.id for record in RecordFile(path, columns)] == [str(ids[0]), ""]


def test_json_lines_with_a_data_key_are_decoded_once(read, monkeypatch):
    lines = [json.dumps({"text": "a", "data": [{"paragraphs": []}]}) + "\n"] * 50
    monkeypatch.setattr(text_formats, "JSON_DECODER", decoder := Mock(wraps=json.JSONDecoder()))
    assert read("t.jsonl", "".join(lines)) == numbered(*"a" * 50)
    assert [call.args[0] for call in decoder.decode.call_args_list] == lines


def test_importing_the_readers_does_not_import_pandas():
    modules = (
        "embedding_repair.cli, embedding_repair.data.predictions, embedding_repair.data.dataset"
    )
    script = f"import sys, {modules}; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


PARTS = [*'a ,;"\t|\n\r=😀\\', "\r\n", "NA", "text", "id", "comment"]


@pytest.mark.parametrize("seed", range(20))
def test_any_id_and_text_survive_each_format(read, seed):
    draw = random.Random(seed)
    rows = [
        tuple(start + "".join(draw.choices(PARTS, k=draw.randint(0, 8))) for start in (f"{n}-", ""))
        for n in range(40)
    ]
    objects = [{"id": row_id, "text": text} for row_id, text in rows]
    files = {"t.json": json.dumps(objects), "t.jsonl": "\n".join(map(json.dumps, objects))}
    for name, separator in {"t.csv": ",", "t.tsv": "\t", "t.tab": ";"}.items():
        csv.writer(text := io.StringIO(), delimiter=separator).writerows([("id", "text"), *rows])
        files[name] = text.getvalue()
    for name, content in files.items():
        assert read(name, content) == rows
        assert read(f"{name}.gz", gzip.compress(content.encode())) == rows
        assert read("t.zip", zipped({name: content})) == rows


@pytest.mark.parametrize("seed", range(20))
def test_stray_quotation_marks_never_merge_rows(read, seed):
    draw = random.Random(seed)
    for _ in range(20):
        texts = draw.choices(["plain", '"opens', 'closes"', 'in"side', "a\rb"], k=5)
        content = "id\ttext\n" + "".join(f"{row_id}\t{text}\n" for row_id, text in numbered(*texts))
        try:
            assert read("t.tsv", content) == numbered(*texts)
        except RepairError as error:
            assert "quotation marks" in str(error)


def test_git_ignores_every_readable_file(tmp_path):
    (tmp_path / ".gitignore").write_bytes((Path(__file__).parents[2] / ".gitignore").read_bytes())
    names = [f"t{case(end)}" for end in (*READERS, ".gz", ".zip") for case in (str, str.upper)]
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    ignored = subprocess.check_output(["git", "check-ignore", *names], cwd=tmp_path, text=True)
    assert ignored.split() == names
