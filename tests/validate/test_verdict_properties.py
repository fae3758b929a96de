"""Properties of the verdict, on seeded models and samples."""

from dataclasses import dataclass

import conversions
import numpy as np
import pytest
import torch
from helpers import config, put
from torch import nn

from triton_parity import validate
from triton_parity.core import Signature, TensorSpec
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
    """Two known exceptions are left out.

    Under 16 samples, a fault near its tolerance can fail on a few samples and pass on a few more.
    And one outlier row with huge outputs widens the tolerances for all the other rows.
    """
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
