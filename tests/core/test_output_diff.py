import math

import numpy as np
import pytest

from triton_parity.core.output_diff import difference, pooled_difference

NAN, INF = math.nan, math.inf


def floats(*values):
    return np.array(values, "f4")


@pytest.mark.parametrize(
    ("expected", "actual", "gap"),
    [
        (floats(1, 2), floats(1, 2.5), 0.5),
        (floats(1, NAN, -INF), floats(1.25, NAN, -INF), 0.25),
        (floats(1, 2), floats(1, NAN), INF),
        (floats(1, NAN), floats(1, 2), INF),
        (floats(1, INF), floats(1, -INF), INF),
        (floats(1, -1e9), floats(1, -32768), 0),
        (floats(1, 2), floats(1, 2, 3), INF),
        (floats(), floats(), 0),
        (np.float32(3), np.float32(1), 2),
        (np.array([1, 2, 3, 4]), np.array([1, 2, 3, 400]), 0.25),
        (np.array([b"a", b"b"], object), np.array([b"a", b"c"], object), 0.5),
    ],
)
def test_the_gap(expected, actual, gap):
    assert difference(np.asarray(expected), np.asarray(actual)).gap == gap


def test_a_mask_is_no_part_of_the_scale():
    measured = difference(floats(4, -1e9), floats(3, -1e9))
    assert measured.expected_peak == 4
    assert measured.relative_rms == pytest.approx(0.25)


@pytest.mark.parametrize("limit", ["gap", "relative_gap", "relative_rms"])
def test_each_limit_decides_by_itself(limit):
    measured = pooled_difference([floats(1), floats(1, 1)], [floats(1.5), floats(1.5, 1.5)])
    assert measured.exceeds(**{limit: 0.49})
    assert not measured.exceeds(**{limit: 0.5})


def test_another_shape_exceeds_any_limit():
    assert difference(floats(1), floats(1, 1)).exceeds(gap=INF)
