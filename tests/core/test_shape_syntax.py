"""Sizes with a step, and where the batch lies, as people type them."""

import pytest

from triton_parity.core import InputError, shape_syntax
from triton_parity.core.signature import TensorSpec


def test_a_step_counts_from_the_lower_bound():
    spec = shape_syntax.parse_input("3,9..25/8,32..34")
    assert [list(sizes) for sizes in spec.sizes] == [[3], [9, 17, 25], [32, 33, 34]]


def test_a_step_of_one_is_no_step():
    assert shape_syntax.parse_input("4..9/1") == TensorSpec("", "FP32", (-1,), ((4, 9),))


@pytest.mark.parametrize(
    ("text", "message"),
    [("32..100/8", "End at 96 or 104"), ("8..16/0", "the step '0'"), ("8..16/", "the step ''")],
)
def test_a_step_that_does_not_fit_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        shape_syntax.parse_input(text)


@pytest.mark.parametrize(
    ("text", "rest", "dimension"),
    [
        ("h=2,N,8", "h=2,8", 1),
        ("batch,8:int64", "8:int64", 0),
        ("n=N:int64", "n=():int64", 0),
        ("2,-1,8", "2,-1,8", None),
    ],
)
def test_the_place_of_the_batch(text, rest, dimension):
    assert shape_syntax.take_batch(text) == (rest, dimension)
