import time
from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import failed

from triton_parity import validate
from triton_parity.core import ModelError, Signature, TensorSpec
from triton_parity.core.errors import RequestTooLargeError
from triton_parity.validate import Identity, Location


@dataclass
class Doubler:
    """Notes each request as (size, start, end). `fault` changes the answer at `bad_size`."""

    limit: int
    bad_size: int = 0
    fault: object = None
    dtype: str = "FP32"
    pause: float = 0
    seen: list = field(default_factory=list)
    identity = Identity("doubler", "1", "elsewhere", concurrency=2, timed=False)

    @property
    def signature(self):
        return Signature(
            (TensorSpec("x", "FP32", (3,)),), (TensorSpec("y", self.dtype, (3,)),), self.limit
        )

    def run(self, inputs):
        started, y = time.perf_counter(), inputs["x"] * 2
        time.sleep(self.pause)
        self.seen.append((len(y), started, time.perf_counter()))
        y = self.fault(y) if len(y) == self.bad_size else y
        return {"y": y.astype(self.signature.outputs[0].numpy_type)}


@pytest.fixture
def compare(tmp_path):
    def run(reference, *candidates, count):
        values = np.random.default_rng(0).normal(size=(count, 3)).astype("f4") * 100
        np.save(tmp_path / "x.npy", values)
        report = validate.compare(
            reference, candidates, data=tmp_path / "x.npy", location=Location(tmp_path)
        )
        assert report.samples == count
        return report.candidates

    return run


def refuse(_):
    raise ModelError("no kernel for this size")


@pytest.mark.parametrize(
    ("limit", "count"), [(2, 200), (21, 100), (21, 200), (64, 900), (64, 2500)]
)
def test_every_size_reaches_each_candidate_however_long_the_data(compare, limit, count):
    candidates = Doubler(limit), Doubler(limit - 1)
    assert [failed(each) for each in compare(Doubler(64), *candidates, count=count)] == [set()] * 2
    for each in candidates:
        assert {size for size, *_ in each.seen} == set(range(1, each.limit + 1))


def test_a_size_that_the_data_have_tried_is_sent_alone_and_only_once(compare):
    reference, candidate = Doubler(64), Doubler(64, pause=0.002)
    compare(reference, candidate, count=2560)
    assert {size for size, *_ in reference.seen} == {32}
    for size in (*range(10, 16), *range(18, 32), *range(34, 63)):
        ((_, start, end),) = (each for each in candidate.seen if each[0] == size)
        assert sum(a < end and b > start for _, a, b in candidate.seen) == 1


@pytest.mark.parametrize("size", [6, 23, 45, 62])
@pytest.mark.parametrize("fault", [lambda y: y + 50, lambda y: y * np.nan, lambda y: y[1:], refuse])
@pytest.mark.parametrize("count", [900, 2560])
def test_a_fault_at_one_size_is_named_even_if_the_reference_has_it(compare, size, fault, count):
    (result,) = compare(Doubler(64, size, fault), Doubler(64, size, fault), count=count)
    (check,) = (each for each in result.checks if each.name == "batch-sizes")
    assert check.failed and f"a batch of {size}" in check.detail


def test_a_fault_at_one_size_shows_in_an_integer_output(compare):
    faulty = Doubler(64, 13, lambda y: y + 5, "INT32")
    (result,) = compare(Doubler(64, dtype="INT32"), faulty, count=10_016)
    assert "batch-sizes" in failed(result)


class Limited(Doubler):
    """Behind a server that takes 23 samples at most."""

    def run(self, inputs):
        if len(inputs["x"]) > 23:
            raise RequestTooLargeError("Too large.")
        return super().run(inputs)


@pytest.mark.parametrize("count", [900, 2560])
def test_every_size_that_the_server_takes_is_still_tried(compare, count):
    sound, faulty = Limited(64), Limited(64, 22, lambda y: y + 50)
    passed, caught = compare(Limited(64), sound, faulty, count=count)
    assert failed(passed) == set()
    assert {size for size, *_ in sound.seen} == set(range(1, 24))
    assert any("Batches above 23 were not tried" in each for each in passed.warnings)
    assert "batch-sizes" in failed(caught)
