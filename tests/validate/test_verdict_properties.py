"""Properties of the verdict, on seeded models and samples."""

from dataclasses import dataclass

import conversions
import numpy as np
import pytest
import torch
from helpers import config, failed, put
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch import nn

from triton_parity import validate
from triton_parity.core import Signature, TensorSpec
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import triton_type
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import Identity, Location

SEEDS = range(8)
LAYERS = (nn.ReLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.Identity, lambda: nn.Softmax(1))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_deterministic_model_passes_against_itself(tmp_path, seed):
    rng = np.random.default_rng(seed)
    inputs, hidden, outputs = rng.integers(2, 40, size=3).tolist()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        activation = LAYERS[seed % len(LAYERS)]()
        model = nn.Sequential(nn.Linear(inputs, hidden), nn.Linear(hidden, outputs), activation)
    batch_limit = rng.choice([1, 3, 8, 64])
    put(tmp_path, "model", model, config(f"x:FP32:{inputs}", f"y:FP32:{outputs}", batch_limit))
    count, scale = rng.choice([1, 5, 40, 300]), rng.choice([0.01, 1, 100])
    samples = rng.normal(0, scale, (count, inputs)).astype("f4")

    report = validate.compare(
        "model", "model", data=[samples], location=Location(tmp_path, "local")
    )

    assert [check for check in report.candidates[0].checks if check.failed] == []


@dataclass
class Table:
    """A model that answers the input `i` with `answers[i]`, whatever those hold."""

    answers: list
    signature: Signature
    identity = Identity("table", timed=False)

    def run(self, inputs):
        rows = np.abs(inputs["x"][:, 0]).astype(int) % len(self.answers)
        return {"y": np.stack([self.answers[row] for row in rows])}


@st.composite
def tables(draw):
    dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f4", "f8", "i8", "u1", "?"])))
    elements = hnp.from_dtype(dtype, allow_nan=False)
    if dtype.kind == "f":
        special = st.sampled_from([-np.inf, np.inf, -1e4, 0, 1, 0.5, float(np.finfo(dtype).min)])
        elements = draw(st.sampled_from([elements, elements | special, st.floats(0, 1, width=16)]))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, max_side=6))
    rows_vary = bool(shape) and draw(st.booleans())
    shapes = st.integers(0, 5).map(lambda rows: (rows, *shape[1:])) if rows_vary else shape
    answers = draw(st.lists(hnp.arrays(dtype, shapes, elements=elements), min_size=2, max_size=12))
    output = TensorSpec("y", triton_type(dtype), (-1, *shape[1:]) if rows_vary else shape)
    inputs = (TensorSpec("x", draw(st.sampled_from(["FP32", "INT64"])), (1,), values=(0, 99)),)
    return Table(answers, Signature(inputs, (output,), 0 if rows_vary else 4))


@settings(max_examples=150)
@given(tables())
def test_a_model_passes_against_itself_whatever_it_returns_short_of_nan(model):
    samples = np.arange(24, dtype=model.signature.inputs[0].numpy_type)[:, None]
    (result,) = validate.compare(model, model, data=[samples]).candidates
    # Agreeing with a model that ignores its input proves nothing, so that fails on purpose.
    is_constant = all(np.array_equal(each, model.answers[0]) for each in model.answers)
    assert failed(result) == ({"reference-varies"} if is_constant else set())


@pytest.mark.parametrize("single", [1, 300])
def test_a_list_is_no_class_index_though_the_first_samples_have_one_item(single):
    answers = [np.array([index % 3]) for index in range(single)] + [np.array([0, 2])]
    tensors = (TensorSpec("x", "INT64", (1,), values=(0, 999)),), (TensorSpec("y", "INT64", (-1,)),)
    model = Table(answers, Signature(*tensors, 0))
    assert validate.compare(model, model, data=[np.arange(single + 1)[:, None]]).passed


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_an_outlier_hides_no_failure(tmp_path, seed, has_file):
    rng = np.random.default_rng(seed)
    outputs = int(rng.choice([1, 3, 20]))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, outputs))
    put(tmp_path, "model", model, config("x:FP32:8", f"y:FP32:{outputs}", 16))
    reference = open_runner(Repository(tmp_path).get("model"))
    if not has_file:
        reference = ModuleRunner(model, reference.signature, "module")

    def bent(amount):
        """The error is bounded, so it is negligible beside a huge output."""
        runner = ModuleRunner(
            lambda x: (y := model(x)) + amount * y.tanh(), reference.signature, ""
        )
        runner.identity = Identity(str(amount), timed=False)
        return runner

    def failing(samples):
        candidates = [bent(amount) for amount in (0.004, 0.008, 0.02, 0.2)]
        report = validate.compare(
            reference, candidates, data=[samples], location=Location(tmp_path)
        )
        return {each.name for each in report.candidates if each.verdict == "fail"}

    samples = rng.normal(size=(int(rng.choice([3, 40, 200])), 8)).astype("f4")
    before = failing(samples)
    assert before, "nothing failed, so the property was not tested"
    for scale in (30, 3000, 1e7):
        place = int(rng.integers(len(samples)))
        outlier = rng.normal(size=8).astype("f4") * scale
        assert failing(np.insert(samples, place, outlier, 0)) >= before, f"at {scale} times"


@dataclass
class Candidate:
    """A module as a runner that is not timed, which keeps each comparison short."""

    module: nn.Module
    identity: Identity
    signature = Signature(
        (TensorSpec("input__0", "FP32", (3, 32, 32)),),
        (TensorSpec("output__0", "FP32", (conversions.CLASS_COUNT,)),),
        max_batch_size=4,
    )

    def run(self, inputs):
        with torch.no_grad():
            return {"output__0": self.module(torch.tensor(inputs["input__0"])).numpy()}


def test_adding_ordinary_samples_never_turns_fail_into_pass(shapes):
    """Under 16 samples, a fault near its tolerance can fail on a few and pass on a few more."""
    names = ("int8_weights", "drifted_statistics", "clipped_features")
    candidates = [
        Candidate(conversions.build(name, shapes.model), Identity(name, timed=False))
        for name in names
    ]
    images = conversions.images(128, seed=5)[0].numpy()
    failed_before = set()
    for count in (16, 32, 64, 128):
        report = validate.compare(
            "pt", candidates, data=[images[:count]], location=Location(shapes.repo, "local")
        )
        failed_now = {each.name for each in report.candidates if each.verdict == "fail"}
        assert failed_now >= failed_before, f"at {count} samples"
        failed_before = failed_now
    assert failed_before, "nothing failed, so the property was not tested"
