import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_parity.core import InputError, TensorSpec, shape_syntax
from triton_parity.core.repository import store


@pytest.mark.parametrize(
    "text",
    [
        "3,32,32",
        "3x32x32",
        "(3, 32, 32)",
        "[3, 32, 32]",
        "3 32 32",
        "N,3,32,32",
        "-1x3x32x32",
        "torch.Size([3, 32, 32])",
    ],
)
def test_a_shape_as_people_type_it(text):
    assert shape_syntax.parse_input(text) == TensorSpec("", "FP32", (3, 32, 32))


def test_name_bounds_type_and_values():
    assert shape_syntax.parse_input("ids=1..128:long:0..99") == TensorSpec(
        "ids", "INT64", (-1,), ((1, 128),), (0, 99)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Cannot read"),
        ("3,0", "below 1"),
        ("3,-1", "no bounds"),
        ("3,a", "'a'"),
        ("9..2", "neither"),
        ("3:flaot", "float"),
        ("99999,99999", "elements"),
    ],
)
def test_a_bad_shape_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        shape_syntax.parse_input(text)


@given(st.text("0123456789,x.:=-() Nint"))
def test_any_text_is_a_shape_or_a_clear_error(text):
    try:
        spec = shape_syntax.parse_input(text)
    except InputError:
        return
    assert spec.shape.count(-1) == len(spec.bounds)


@pytest.mark.parametrize(
    "name", ["../x", "a/b", "..", ".hidden", "", "a\n", "a b", "x" * 300, "C:\\x"]
)
def test_a_name_cannot_leave_the_repository(name):
    with pytest.raises(InputError):
        store.check_name(name)
