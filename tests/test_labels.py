import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_parity.core import InputError, labels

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
            json.dumps({name: at for at, name in reversed(list(enumerate(NAMES)))}).encode(),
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
    assert names and not any("\n" in name for name in names)


def test_folders_match_classes_by_name_and_not_by_sorting():
    found = labels.match_classes(
        ["Car", "PLANE", "tinca_tinca"], ["plane", "car", "tench, Tinca tinca"], 3, "here"
    )
    assert found == {"PLANE": 0, "Car": 1, "tinca_tinca": 2}
    with pytest.raises(InputError, match="Did you mean: plane"):
        labels.match_classes(["car", "plain"], ["plane", "car"], 2, "here")
    assert labels.match_classes(["a", "b"], [], 3, "here") is None
