import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_parity.core import InputError
from triton_parity.core.datasets import labels

NAMES = ("cat", "crème brûlée", "tench, Tinca tinca")
LINES = "\r\n".join(NAMES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", f"\n{LINES}\r\n\r\n".encode()),
        *(
            ("l.txt", LINES.encode(code))
            for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        ("l.txt", "2: tench, Tinca tinca\n0: cat \n1: crème brûlée".encode()),
        ("l.csv", 'index,name\n1,crème brûlée\n0,cat\n2,"tench, Tinca tinca"\n,\n'.encode()),
        (
            "l.csv",
            "sep=;\nMy classes;;\nName;ID;\ncat;0;\ncrème brûlée;1,0;\ntench, "
            "Tinca tinca;2;".encode(),
        ),
        ("l.CSV", 'label\ncat\ncrème brûlée\n"tench, Tinca tinca"'.encode()),
        ("l.json", json.dumps(NAMES).encode("utf-16")),
        ("l.json", json.dumps({"2": NAMES[2], "0": NAMES[0], "1": ["n01", NAMES[1]]}).encode()),
        (
            "l.json",
            json.dumps({name: index for index, name in reversed(list(enumerate(NAMES)))}).encode(),
        ),
        ("config", json.dumps({"id2label": dict(enumerate(NAMES))}).encode()),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert labels.read_labels(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("l.txt", b"\n\n", "no names"),
        ("l.csv", b"index,name\n", "no names"),
        ("l.txt", b"\x00\x01\x02\x00\x00", "binary"),
        ("l.json", b'{"1": "a", "2": "b"}', "there is no 0"),
        ("l.json", b'["a", ', "not valid JSON"),
        ("l.csv", b"a,x\nb,y\n", "which column"),
        ("l.csv", b"0,a\n1,b\n2,c\ntotal,3\n", "Line 4"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        labels.read_labels(tmp_path / name)


@given(
    st.lists(st.from_regex(r"q[a-zé,;\"]{1,6}", fullmatch=True), min_size=2, max_size=6),
    st.sampled_from(",;\t"),
)
def test_a_csv_gives_back_what_was_written(tmp_path, names, delimiter):
    with (tmp_path / "l.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "name"), *enumerate(names)])
    assert list(labels.read_labels(tmp_path / "l.csv")) == names


@given(
    st.binary(max_size=40) | st.text('ab01,;"\n[]{}:').map(str.encode),
    st.sampled_from(["txt", "csv", "json"]),
)
def test_any_bytes_are_names_or_a_clear_error(tmp_path, content, suffix):
    (tmp_path / f"l.{suffix}").write_bytes(content)
    try:
        names = labels.read_labels(tmp_path / f"l.{suffix}")
    except InputError:
        return
    assert names
    assert not any("\n" in name for name in names)


def test_folders_match_classes_by_name_and_not_by_sorting():
    matched = labels.match_classes(
        ["Car", "PLANE", "tinca_tinca"], ["plane", "car", "tench, Tinca tinca"], 3, "here"
    )
    assert matched == {"PLANE": 0, "Car": 1, "tinca_tinca": 2}
    with pytest.raises(InputError, match="Did you mean: plane"):
        labels.match_classes(["car", "plain"], ["plane", "car"], 2, "here")
    assert labels.match_classes(["a", "b"], [], 3, "here") is None


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", "самолёт автомобиль птица кот олень собака лягушка лошадь корабль грузовик"),
        ("cp1251", "Кошка Собака"),
        ("shift_jis", "飛行機 自動車 鳥 猫 鹿 犬 カエル 馬 船 トラック"),
        ("shift_jis", "犬 猫 鳥"),
        ("gbk", "飞机 汽车 鸟 猫 鹿 狗 青蛙 马 船 卡车"),
        ("gbk", "猫 狗 鸟"),
        ("cp949", "고양이 개 비행기 자동차"),
        ("cp1252", "Bär Vögel Straße Käfer"),
        ("cp1252", "avión camión pájaro gato"),
        ("cp1252", "cat dog café"),
        ("utf-8", "猫 é"),
        ("utf-32", "猫 é"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings(tmp_path, caplog, encoding, names, newline):
    (tmp_path / "l.txt").write_bytes(newline.join(names.split()).encode(encoding))
    assert list(labels.read_labels(tmp_path / "l.txt")) == names.split()
    assert ("is not UTF-8" in caplog.text) == (not encoding.startswith("utf"))


def test_an_accent_far_into_a_file_decides_its_encoding(tmp_path):
    names = [*(f"class{number}" for number in range(40_000)), "crème brûlée"]
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / "l.txt").write_bytes("\n".join(names).encode(encoding))
        assert list(labels.read_labels(tmp_path / "l.txt")) == names


@pytest.mark.parametrize(
    "text",
    [
        "['cat', 'sea lion']",
        "('cat',\n 'sea lion',)\n",
        "classes = ['cat', \"sea lion\"]  # In order.",
        "{1: 'sea lion', 0: 'cat'}",
        "['cat' 'sea lion']",
        "[cat, sea lion]",
        "'cat', 'sea lion'",
        "- cat\n- sea lion",
        "0. cat\n1. sea lion",
        "cat,0\nsea lion,1",
        "nc: 2\nnames: ['cat', 'sea lion']",
        "```\ncat\nsea lion\n```",
    ],
)
@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_labels_as_people_type_them(tmp_path, text, suffix):
    (tmp_path / f"l.{suffix}").write_text(text)
    assert labels.read_labels(tmp_path / f"l.{suffix}") == ("cat", "sea lion")


@pytest.mark.parametrize(
    "names",
    [
        ("1 star", "2 stars", "3 stars"),
        ("0 to 5", "5 to 10", "10 to 20"),
        ("1 cent", "2 cent", "1 euro"),
        ("1:1", "4:3", "16:9"),
        ("1", "2", "3"),
        ("[PAD]", "word", "[MASK]"),
        ("(0, 2)", "(4, 6)"),
        ("001.Albatross", "002.Auk"),
    ],
)
def test_numbers_and_brackets_that_belong_to_the_names_stay(tmp_path, names):
    (tmp_path / "l.txt").write_text("\n".join(names))
    assert labels.read_labels(tmp_path / "l.txt") == names


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *(
            ("l.txt", f"1{mark}cat\n2{mark}dog", "numbered from 1 to 2")
            for mark in (" ", ". ", ".", ": ", ") ", ",", "\t", " - ")
        ),
        ("l.txt", "0 cat\n1 dog\n3 bird", "there is no 2"),
        ("l.txt", "{'cat', 'dog'}", "no order"),
        ("l.txt", "['cat', 'dog'", "nor a Python list"),
        ("l.csv", 'name\n"cat\ndog\nbird\n', "Line 2 .* opens a quote"),
        ("l.csv", '0,"cat\n1,dog\n2,"bird"\n', "Line 1 .* opens a quote"),
        ("l.csv", "index,name\n0,\n1,\n", "only the column of class numbers"),
        ("l.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS"),
    ],
)
def test_labels_that_would_be_misread_are_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        labels.read_labels(tmp_path / name)


def test_class_numbers_as_numpy_and_spreadsheets_write_them():
    written = {"1.200000000000000000e+01": 12, "0E+00": 0, "3.0": 3, "\uff14": 4}
    assert labels.match_classes(written, [], 20, "here") == written
