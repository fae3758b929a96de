"""Tables of numbers, and choosing the reader by the file and the model."""

import gzip
import json
import shlex
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from triton_parity import convert, validate
from triton_parity.core.datasets.batches import DataSpec, join
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.errors import InputError
from triton_parity.core.shape_syntax import parse_input
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.validate import DataOptions, Location, data_flags

MATRICES = st.lists(
    st.lists(st.floats(-1e7, 1e7, width=32), min_size=3, max_size=3), min_size=1, max_size=6
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def spec_of(inputs, outputs=2, **more):
    specs = tuple(map(parse_input, inputs.split()))
    signature = Signature(specs, (TensorSpec("out", "FP32", (outputs,)),), 8)
    return DataSpec(signature, Preprocessing((0,), (1,)), **more)


def read(path, content, inputs="x=3", **more):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    return join(list(open_data(path, spec_of(inputs, **more)).read()))


def first(batch):
    return [array[0].tolist() for array in batch.inputs.values()]


@given(
    rows=MATRICES, form=st.sampled_from(["comma", "semicolon", "tab", "jsonl", "parquet", "list"])
)
def test_every_format_gives_back_the_same_bits(folder, rows, form):
    rows = [[0.5, 0.25, 1.5], *rows]
    records = [dict(zip("abc", row, strict=True)) | {"label": n % 2} for n, row in enumerate(rows)]
    if form in ("parquet", "list"):
        table = pa.Table.from_pylist(records)
        path = folder / "d.parquet"
        pq.write_table(
            table if form == "parquet" else pa.table({"v": rows, "label": table["label"]}), path
        )
    elif form == "jsonl":
        (path := folder / "d.jsonl").write_text("\n".join(map(json.dumps, records)))
    else:
        delimiter = {"comma": ",", "semicolon": ";", "tab": "\t"}[form]
        text = "\n".join(
            delimiter.join(map(str, row)) for row in [records[0], *(r.values() for r in records)]
        )
        (path := folder / "d.csv").write_text(text.replace(".", ",") if delimiter == ";" else text)
    batch = read(path, None)
    assert batch.inputs["x"].tobytes() == np.array(rows, "f4").tobytes()
    assert batch.labels.tolist() == [n % 2 for n in range(len(rows))]


@given(
    values=st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    places=st.integers(0, 4),
    marks=st.sampled_from([",.", ".,", " ,", "\u202f,", "'.", " ."]),
    delimiter=st.sampled_from(",;"),
)
def test_a_grouped_number_is_read_right_or_refused(folder, values, places, marks, delimiter):
    numbers = [value / 10**places for value in values]
    written = [f"{each:,.{places}f}".translate(str.maketrans(",.", marks)) for each in numbers]
    content = f"x{delimiter}label\n" + "".join(f'"{each}"{delimiter}0\n' for each in written)
    try:
        batch = read(folder / "d.csv", content, "x=1:fp64")
    except InputError as error:
        assert "decimals or thousands" in error.message
    else:
        # With commas between its cells, 1.234 alone is the plain number.
        is_plain = (marks, delimiter, places) == (".,", ",", 0) and max(map(abs, values)) < 10**6
        assert is_plain or batch.inputs["x"][:, 0].tolist() == numbers


@given(order=st.permutations(["id", "age", "city", "e_0", "e_1", "e_10", "name", "label"]))
def test_columns_feed_the_inputs_of_their_name_in_any_order(folder, order):
    row = {
        "id": 9,
        "age": 4.5,
        "city": 2**60 + 1,
        "e_0": 1,
        "e_1": 2,
        "e_10": 3,
        "name": "Al",
        "label": 1,
    }
    content = f"{','.join(order)}\n{','.join(str(row[key]) for key in order)}\n"
    batch = read(folder / "d.csv", content, "age=1 e=3 city=1:int64")
    assert (first(batch), batch.labels.tolist()) == ([[4.5], [1, 2, 3], [2**60 + 1]], [1])


@pytest.mark.parametrize(
    ("content", "options", "label"),
    [
        (",a,b,c,label\n0,1,2,3,1\n", {}, 1),
        ("Unnamed: 0,ID,a,b,c\n0,7,1,2,3\n", {}, -1),
        ("when,a,b,c,y\n2024-01-02,1,2,3,1\n", {}, 1),
        ("x,y,z\n1,2,3\n", {}, -1),
        ("a,b,c,target\n1,2,3,0.75\n", {}, -1),
        ("a,b,c,target\n1,2,3,250000\n", {"outputs": 1}, -1),
        ("a,b,c,species\n1,2,3,dog\n", {"classes": ("cat", "dog")}, 1),
        ("q,a,b,c\n1,1,2,3\n", {"label_column": "q"}, 1),
        ("a,class,c\n1,2,3\n", {"label_column": "none"}, -1),
        ("1,2,3\n", {}, -1),
        ("1,1,2,3\n", {"label_column": "1"}, 1),
        ("1,2,3,dog\n", {"classes": ("cat", "dog")}, 1),
        ("0,1,2\n1,2,3\n", {}, -1),
        ("# made by savetxt\n1.0e+00 2.0e+00 3.0e+00\n", {}, -1),
        ('v,label\n"[1, 2, 3]",0\n', {}, 0),
        ("c,b,a,d\n3,2,1,9\n", {"columns": ("a", "b,c")}, -1),
        ("d,p1,p2,p3\n9,1,2,3\n", {"columns": ("x=p*",)}, -1),
        ("a;b;c\nTRUE;2,0;3 €\n", {}, -1),
    ],
)
def test_one_vector_takes_the_columns_that_are_not_ids_or_labels(tmp_path, content, options, label):
    batch = read(tmp_path / "d.csv", content, **options)
    assert (first(batch), batch.labels.tolist()) == ([[1, 2, 3]], [label])


def test_several_vectors_take_columns_by_option_or_as_the_rest(tmp_path):
    content, inputs = "a,b,c,d\n1,2,3,4\n", "num=2 cat=2:int64"
    batch = read(tmp_path / "d.csv", content, inputs, columns=("cat=d,a",))
    assert first(batch) == [[2, 3], [4, 1]]
    assert batch.names == ("d.csv:2 b=2, c=3, d=4, a=1",)
    with pytest.raises(InputError, match=r"(?s)'num', 'cat'. Its columns are 'a'.*--column num="):
        read(tmp_path / "d.csv", content, inputs)


def test_lists_keep_their_own_lengths(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 2], [3, 4], [5]]}), tmp_path / "d.parquet")
    batches = open_data(tmp_path / "d.parquet", spec_of("ids=1..4:int64")).batches(8)
    assert [batch.inputs["ids"].tolist() for batch in batches] == [[[1, 2], [3, 4]], [[5]]]


@pytest.mark.parametrize(
    ("content", "inputs", "message"),
    [
        ("a,b,c\n1,2,3\n1,,3\n", "x=3", r"Line 3 of .*, column 'b' is empty"),
        ("a,b,c\n1,2,3\n1,2\n", "x=3", r"Line 3 of .*, column 'c' is empty"),
        ("a,b,c\n1,2,3\n1,2,n/a\n", "x=3", r"Line 3 of .*, column 'c': 'n/a' is not a number"),
        ("1,2,3\n1,nan,3\n", "x=3", r"Line 2 of .*, column 2: 'nan' is not a number"),
        ("a,b,c\n1,red,3\n", "x=3", r"(?s)column 'b': 'red' is not a number.*Encode"),
        ("a,b,c\n1,12%,3\n", "x=3", "0.12 or 12"),
        ("a,b,c\n1,1_000,3\n", "x=3", "is not a number"),
        ("a,b,c\n1,10²,3\n", "x=3", "is not a number"),
        ('a,b,c\n1,"1,234",3\n', "x=3", "'1,234' sets off decimals or thousands"),
        ("a;b;c\n1;1.234;3\n", "x=3", "'1.234' sets off decimals or thousands"),
        ("a\tb\n" + "1.234\t1\n" * 300 + "2,5\t1\n", "x=2", "Line 2 .* decimals or thousands"),
        ("a,b,c\n1,5,2,3\n", "x=3", "Line 2 .* has 4 cells"),
        ("a,b,c\n1,2.5,3\n", "x=3:int64", "column 'b': 2.5 does not fit"),
        ("a,b,c\n1,300,3\n", "x=3:uint8", r"whole numbers in 0\.\.255"),
        ("a,b,c\n1,70000,3\n", "x=3:fp16", "column 'b': 70000 does not fit"),
        ("a,b,c,quality\n1,2,3,4\n", "x=3", r"(?s)takes 3 number.* gives 4.*--label-column"),
        ("a,b,label\n1,2,1\n", "x=3", "gives 2, in the columns 'a', 'b'. Not counted: 'label'"),
        ("id,a,b,c\n1,1,2,3\nTotal,1,2,3\n", "x=3", "row of totals"),
        ("text,label\nThe film was good,1\n", "x=3", "holds text, and the model takes numbers"),
        ("text,stars\nThe film was good,5\n", "ids=1..9:int64", "(?s)no tokenizer.*--tokenizer"),
        ("text,label\nThe film was good,1\n", "x=3,8,8", "the model takes images"),
        ("a.png,1\nb.png,0\n", "x=3", "lists images, and the model takes x"),
        ("a.wav\nb.wav\n", "x=100", "(?s)lists clips.*--sample-rate"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_wrong_with_a_table_is_named(tmp_path, content, inputs, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "d.csv", content, inputs)


def test_an_id_beyond_the_traced_range_is_named(tmp_path, caplog):
    read(tmp_path / "d.csv", "city\n1\n7\n8\n", "city=1:int64:0..4")
    (warning,) = caplog.messages
    assert warning.startswith("Line 3 of ")
    assert "has 7 for the input 'city', which was traced with 0..4" in warning


def test_a_missing_value_in_parquet_is_named(tmp_path):
    for missing, message in ((None, " is empty"), (float("nan"), ": nan is not a finite")):
        pq.write_table(pa.table({"a": [1.0, missing]}), tmp_path / "d.parquet")
        with pytest.raises(InputError, match=f"Row 2 of .*, column 'a'{message}"):
            read(tmp_path / "d.parquet", None, "x=1")


def test_other_kinds_of_file_are_refused_for_what_they_are(tmp_path):
    for name in ("d.xlsx", "renamed.csv"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("xl/workbook.xml", "")
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(b"1,2,3"))
    (tmp_path / "d.txt").write_text("The film was good, I think\nIt was not, really, good\n")
    for name, message in (
        ("d.xlsx", "Save the sheet as CSV"),
        ("renamed.csv", "Save the sheet as CSV"),
        ("d.csv.gz", "Unpack it"),
        ("d.txt", "holds text"),
        ("", "a folder with no images or clips. It holds d.txt"),
    ):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name, None)


def test_an_image_model_takes_a_list_by_headings_or_a_table_of_pixels(tmp_path):
    Image.new("L", (4, 4), 255).save(tmp_path / "a.png")
    content = "thumb,file,truth\nb.png,a.png,1\n"
    by_option = read(
        tmp_path / "d.csv", content, "x=1,4,4", columns=("file",), label_column="truth"
    )
    from_json = read(tmp_path / "d.jsonl", '{"file": "a.png", "label": 1}', "x=1,4,4")
    pixels = read(tmp_path / "p.csv", "1" + ",255" * 16, "x=1,4,4", label_column="1")
    for batch in (by_option, from_json, pixels):
        assert (first(batch), batch.labels.tolist()) == ([np.ones((1, 4, 4)).tolist()], [1])


def test_a_suggested_command_reads_the_same_columns():
    options = DataOptions(columns=("x=a b,c",), label_column="$y")
    words = shlex.join(data_flags.words("d.csv", options))
    assert words == "--data d.csv --column 'x=a b,c' --label-column '$y'"


def test_a_trace_remembers_the_order_of_its_columns(tmp_path):
    model, repo = torch.nn.Linear(2, 2, bias=False), tmp_path / "models"
    torch.nn.init.eye_(model.weight)
    path = tmp_path / "d.csv"
    path.write_text("low,high,best\n1,2,1\n4,3,0\n")
    convert.trace(model, input_shape="2", data=path, label_column="best", repo=repo)
    convert.fp16(repo=repo)

    def top1():
        local = Location(repo, "local")
        return validate.compare("fp16", ["pt"], data=path, location=local).reference.top1

    path.write_text("best,extra,high,low\n1,0,2,1\n0,0,3,4\n")
    assert top1() == 1
    path.write_text("low,other,best\n1,2,1\n")
    with pytest.raises(InputError, match="lacks 'high', which fed the input"):
        top1()
    convert.trace(model, data=path, label_column="best", repo=repo)
    convert.fp16(repo=repo)
    assert top1() == 1


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cities = torch.nn.Embedding(3, 2)

    def forward(self, age, city):
        return self.cities(city)[:, 0] + age


def test_modules_are_compared_on_a_table_or_on_dicts(tmp_path):
    (tmp_path / "d.csv").write_text("city,age,label\n0,1.5,1\n2,0.5,0\n")
    records = [{"a": 1.0, "b": 2.0, "label": 1}, {"a": 3.0, "b": 1.0, "label": 0}]
    for model, data in ((Mixed(), tmp_path / "d.csv"), (torch.nn.Linear(2, 2), records)):
        report = validate.compare(model.eval(), [model], data=data)
        assert (report.passed, report.samples) == (True, 2)


@pytest.mark.parametrize(
    ("content", "topic", "words"),
    [
        ("2021,2022,2023\n1.5,2.5,3.5\n", "headings", "'2021,2022,2023', was read as a sample"),
        ("customer_id,a,paid,label\n1001,1,2,0\n", "ids", "'customer_id' fed the input 'x'"),
    ],
)
def test_numbers_that_may_be_no_features_are_noted(tmp_path, content, topic, words):
    (tmp_path / "d.csv").write_text(content)
    assert words in open_data(tmp_path / "d.csv", spec_of("x=3")).notes[topic]


def test_stored_columns_serve_a_typed_row_and_must_agree(tmp_path):
    model, local = torch.nn.Linear(2, 2, bias=False), Location(tmp_path / "models", "local")
    torch.nn.init.eye_(model.weight)
    (path := tmp_path / "d.csv").write_text("a,b,label\n1,2,1\n4,3,0\n")
    for name, order in (("pt", "a,b"), ("swapped", "b,a")):
        settings = {"name": name, "columns": [order], "repo": tmp_path / "models", "export": False}
        convert.trace(model, input_shape="2", data=path, **settings)
    for name, row, best in (("pt", "1,9", 1), ("pt", "b=9,a=1", 1), ("swapped", "b=9,a=1", 0)):
        assert validate.predict(name, row=row, location=local).guesses[0].index == best
    report = validate.compare("pt", ["swapped"], data=path, location=local)
    (failed,) = [check for check in report.candidates[0].checks if check.failed]
    assert failed.name == "preprocessing"
    assert "column 1 of the input is 'b' for swapped" in failed.detail
