"""Files of rows: every format gives back what was written, and no row is lost without a word."""

import csv
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from triton_parity.core import files
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows import columns, label_cells
from triton_parity.core.datasets.rows.formats import open_rows
from triton_parity.core.datasets.rows.lines import open_lines
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature, TensorSpec

SIGNATURE = Signature((), (TensorSpec("logits", "FP32", (2,)),))
SPEC = DataSpec(SIGNATURE, classes=("negative", "positive"))
TEXT = st.text(" ,;|\t\n\"'#`\\aZé語1.", min_size=1, max_size=24).map(
    lambda text: f"{text}z".strip()
)
TEXTS = st.lists(TEXT, min_size=1, max_size=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


def opened(path, content=None, spec=SPEC):
    if content is not None:
        path.write_text(content, encoding="utf-8", newline="")
    return open_rows(path, spec, ("text", "sentence"))


def cells(file):
    return [list(row.cells) for row in file.rows()]


@given(
    texts=TEXTS,
    delimiter=st.sampled_from(",;\t|"),
    order=st.sampled_from([("text", "label"), ("id", "label", "text"), ("text",)]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_a_csv_gives_back_any_texts(folder, texts, delimiter, order, quoting, encoding, ending):
    # In a TSV, such a text can look just like two rows with a bare quote each.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    rows = [
        [{"text": t, "id": str(n), "label": "1"}[key] for key in order] for n, t in enumerate(texts)
    ]
    with (folder / "d.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        writer.writerows([order, *rows])
    file = opened(folder / "d.csv")
    assert (file.headings, cells(file)) == (order, rows)
    lines = [2 + sum(text.count("\n") + 1 for text in texts[:n]) for n in range(len(texts))]
    assert [row.number for row in file.rows()] == lines


@given(texts=TEXTS, ascii_only=st.booleans())
def test_json_lines_give_back_any_texts(folder, texts, ascii_only):
    lines = (json.dumps({"text": t, "n": n}, ensure_ascii=ascii_only) for n, t in enumerate(texts))
    file = opened(folder / "d.jsonl", "\n".join(lines))
    assert cells(file) == [[text, n] for n, text in enumerate(texts)]


@given(texts=TEXTS, group=st.integers(1, 4), limit=st.integers(1, 9))
def test_parquet_gives_back_any_texts(folder, texts, group, limit):
    pq.write_table(pa.table({"text": texts}), folder / "d.parquet", row_group_size=group)
    file = opened(folder / "d.parquet")
    assert [(row.number, row.text(0)) for row in file.rows()] == list(enumerate(texts, 1))
    assert file.count(limit) == min(limit, len(texts))


@given(texts=TEXTS, ending=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]))
def test_every_line_of_a_text_file_is_a_row(folder, texts, ending):
    lines = [text.replace("\n", " ") for text in texts]
    (folder / "d.txt").write_text(ending.join(lines), encoding="utf-8", newline="")
    found = [(row.number, row.text(0)) for row in open_lines(folder / "d.txt").rows()]
    assert found == list(enumerate(lines, 1))


@given(
    content=st.text(',;\t\n"# a1[]{}:', max_size=60),
    name=st.sampled_from(["csv", "jsonl", "parquet"]),
)
def test_any_file_is_read_or_refused(folder, content, name):
    try:
        file = opened(folder / f"any.{name}", content)
        assert {len(row.cells) for row in file.rows()} == {len(file.headings)}
    except InputError as error:
        assert f"any.{name}" in error.message


def test_a_quoted_cell_of_a_tsv_may_hold_tabs_and_lines(tmp_path):
    file = opened(tmp_path / "d.tsv", 'text\tlabel\n"a\t""b"\t1\n"c\td"\t0\n"e\nf"\t1\n')
    assert cells(file) == [['a\t"b', "1"], ["c\td", "0"], ["e\nf", "1"]]


def test_bare_quotes_in_a_tsv_are_text_and_swallow_no_rows(tmp_path):
    texts = ['"Never, he said', 'she replied."', '"Hi," he said', 'a 5" disk', '"the end']
    for form, heading in (("{}\t1", "sentence\tlabel"), ("1\t{}", "label\tsentence")):
        file = opened(tmp_path / "d.tsv", "\n".join([heading, *map(form.format, texts)]))
        assert [row.text(columns.find(file, "sentence")) for row in file.rows()] == texts


@pytest.mark.parametrize(
    ("content", "headings", "rows"),
    [
        ("text\nWell, well\n# 1, again\n", ("text",), [["Well, well"], ["# 1, again"]]),
        (
            "My export\n\ntext,label\n# 1,0\ntext,label\nb,1\n",
            ("text", "label"),
            [["# 1", "0"], ["b", "1"]],
        ),
        ("sep=;\ntext;label\na, b, c;1\n", ("text", "label"), [["a, b, c", "1"]]),
        (
            "Good film,positive\nBad,negative\n",
            ("1", "2"),
            [["Good film", "positive"], ["Bad", "negative"]],
        ),
        ("Good,1\ntext,0\nlabel,1\n", ("1", "2"), [["Good", "1"], ["text", "0"], ["label", "1"]]),
        ("Why,sentence\nNo,sentence\n", ("1", "2"), [["Why", "sentence"], ["No", "sentence"]]),
        ("Hi there\nWell, well\nA, b, c\n", ("1",), [["Hi there"], ["Well, well"], ["A, b, c"]]),
        (
            "v1,v2\nham,See you at noon\nspam,You have won it\n",
            ("v1", "v2"),
            [["ham", "See you at noon"], ["spam", "You have won it"]],
        ),
        ("1,2,\n3,4,5\n", ("1", "2", "3"), [["1", "2", ""], ["3", "4", "5"]]),
        (
            "Good film\nBad film,0\nFine,1\n",
            ("1", "2"),
            [["Good film", ""], ["Bad film", "0"], ["Fine", "1"]],
        ),
        ('"a","b"\n"1",7,8\n"2",9,6\n', ("", "a", "b"), [["1", "7", "8"], ["2", "9", "6"]]),
        ("# a,b\n1,2\n3,4\n", ("a", "b"), [["1", "2"], ["3", "4"]]),
        ("Model,v2\na,b,c\n1,2,3\n", ("a", "b", "c"), [["1", "2", "3"]]),
        (
            "id,400,410,420\ns1,0.5,0.1,0.2\n",
            ("id", "400", "410", "420"),
            [["s1", "0.5", "0.1", "0.2"]],
        ),
    ],
)
def test_headings_are_told_from_titles_and_data(tmp_path, content, headings, rows):
    file = opened(tmp_path / "d.csv", content)
    assert (file.headings, cells(file)) == (headings, rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "d.csv",
            "text,label\nfine,1\nWell, well,1\n",
            "Line 3 .* has 3 cells, and the file has 2",
        ),
        ("d.csv", 'text,label\n"open,1\nnext,0\n', "Line 2 .* opens a quote"),
        ("d.csv", 'text,label\n"open,1\n"next",0\n', "Line 2 .* opens a quote"),
        ("d.csv", 'text,label\n"open,1\na 5" disk,0\n', "Line 2 .* opens a quote"),
        ("d.csv", f'text,label\n"{"a" * 140_000}",1\n', "longer than the limit of 131,072"),
        ("d.csv", "text,label\n", "headings, and no rows"),
        ("d.csv", "a," * 20_001 + "\n" + "1," * 20_001, "the limit is 20,000"),
        ("d.jsonl", '{"text": "a"}\n{"text": \n', "Line 2 .* is not JSON"),
        ("d.jsonl", '{"text": "a"}\n"b"\n', "Line 2 .* is not an object"),
        ("d.json", '[\n  {"text": "a"}\n]\n', "one JSON array"),
        ("d.json", '[{"text": "a"}]', "one JSON array"),
        ("d.csv", 'text,label\n"a \\"good\\" one",1\n', "Line 2 .* writes a quote as"),
        ("d.csv", 'text\n"a \\"good\\" one"\n', "Line 2 .* writes a quote as"),
        ("d.json", '{"text": {"0": "a"}, "label": {"0": 1}}', 'orient="records"'),
        ("d.json", '{"0": {"text": "a"}}', 'orient="records"'),
        ("d.json", '{"columns": ["text"], "index": [0], "data": [["a"]]}', 'orient="records"'),
        ("d.parquet", "PAR1 and no more", "Cannot read .* as Parquet"),
    ],
    ids=lambda value: value[:30],
)
def test_a_damaged_file_is_refused_for_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        cells(opened(tmp_path / name, content))


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 20)
    with pytest.raises(InputError, match=r"Line 3 .* longer than the limit of 20"):
        opened(tmp_path / "d.csv", "text\nshort\n" + "long " * 9)


def test_a_late_byte_of_another_encoding_is_named_by_line(tmp_path):
    (tmp_path / "d.txt").write_bytes("déjà vu\n".encode() * 9000 + "café\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 9001 is not valid utf-8"):
        open_lines(tmp_path / "d.txt").count()


def test_shards_are_read_in_order_and_must_agree(tmp_path):
    for number, key in enumerate(("text", "text", "other")):
        pq.write_table(pa.table({key: [f"t{number}"]}), tmp_path / f"part-{number}.parquet")
        if number == 1:
            file = opened(tmp_path)
            assert [file.name(row) for row in file.rows()] == [
                "part-0.parquet:1",
                "part-1.parquet:1",
            ]
    with pytest.raises(InputError, match=r"part-2\.parquet has the columns other"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["d.csv", "d.jsonl"])
def test_rows_are_not_held_in_memory(tmp_path, name):
    text = "word " * 200
    line = f'"{text}",1\n' if name == "d.csv" else json.dumps({"text": text}) + "\n"
    file = opened(tmp_path / name, line * 5000)
    tracemalloc.start()
    count, (_, peak) = file.count(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 5000
    assert peak < 500_000


def test_a_column_is_found_by_heading_or_number(tmp_path):
    file = opened(tmp_path / "d.csv", "Review Text,label,label\na,1,0\n")
    assert [columns.find(file, word) for word in ("Review Text", "review_text", "3")] == [0, 0, 2]
    with pytest.raises(
        InputError, match=r"no column 'body'\. Its columns are 'Review Text', 'label'"
    ):
        columns.find(file, "body")
    with pytest.raises(InputError, match="columns 2, 3 have the same heading"):
        columns.label_column(file, SPEC)


def labels_of(file, spec=SPEC):
    return list(map(label_cells.reader(file, 1, spec), file.rows()))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["POSITIVE", "negative", ""], [1, 0, -1]),
        (["1.0", "0", "-1", "NaN"], [1, 0, -1, -1]),
        (["True", "FALSE"], [1, 0]),
        (["spam", "ham"], [1, 0]),
        (["0.5", "1"], [-1, -1]),
        (["-1", "1", "1"], [-1, 1, 1]),
    ],
)
def test_labels_are_names_or_numbers(tmp_path, given, expected):
    file = opened(tmp_path / "d.csv", "text,label\n" + "".join(f"a,{each}\n" for each in given))
    assert labels_of(file) == expected


def test_an_unknown_class_is_named_by_row_and_column(tmp_path):
    file = opened(tmp_path / "d.csv", "text,label\na,positive\nb,postive\n")
    with pytest.raises(
        InputError, match=r"(?s)Line 3 .* column 'label'.* 'postive'.*mean: positive"
    ):
        labels_of(file)


def test_a_limit_does_not_change_how_names_are_numbered(tmp_path):
    file = opened(tmp_path / "d.csv", "text,label\na,spam\nb,ham\n")
    assert labels_of(file, DataSpec(SIGNATURE, limit=1))[0] == 1


def test_class_numbers_follow_the_names_that_a_parquet_file_stores(tmp_path):
    stored = {"info": {"features": {"label": {"names": ["positive", "negative"]}}}}
    table = pa.table(
        {"text": ["a", "b"], "label": [0, 1]}, metadata={"huggingface": json.dumps(stored)}
    )
    pq.write_table(table, tmp_path / "d.parquet")
    assert labels_of(opened(tmp_path / "d.parquet")) == [1, 0]
