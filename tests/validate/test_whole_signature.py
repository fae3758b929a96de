"""Giving data must not weaken the verdict: sizes and padding that they lack are tried too."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import failed
from torch import nn

from triton_parity import convert, validate
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import Location

RNG = np.random.default_rng(0)
UNPADDED = {"ids": RNG.integers(20, size=(40, 10)), "mask": np.ones((40, 10), int)}
PADDED = UNPADDED | {"mask": (np.arange(10) < RNG.integers(2, 11, (40, 1))).astype(int)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids, mask):
        tokens, real = self.embed(ids), mask[..., None]
        return self.head(tokens + (tokens * real).sum(1, keepdim=True) / real.sum(1, keepdim=True))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Tagger().eval()
    repo = tmp_path_factory.mktemp("tagger")
    shapes = ["ids=2..64:int64:0..19", "mask=2..64:int64:0..1"]
    return model, convert.trace(model, input_shape=shapes, max_batch_size=4, repo=repo), repo


def judge(tagger, forward, data, reference=None, signature=None, **options):
    model, artifact, repo = tagger
    candidate = ModuleRunner(
        lambda ids, mask: forward(model, ids, mask).half().float(),
        signature or artifact.signature,
        "candidate",
    )
    candidate.identity = replace(candidate.identity, timed=False)
    reference = reference or open_runner(artifact)
    data = data and [data]
    report = validate.compare(reference, candidate, data=data, location=Location(repo), **options)
    return report.candidates[0]


def sound(model, ids, mask):
    return model(ids, mask)


def wrong_when(condition):
    return lambda model, ids, mask: model(ids, mask) + 0.1 * condition(ids.shape[1])


FAULTS = {
    "the largest size": wrong_when(lambda length: length > 32),
    "the smallest size": wrong_when(lambda length: length < 4),
    "a size next to the data's": wrong_when(lambda length: length % 2),
    "padding": lambda model, ids, mask: model(ids, torch.ones_like(mask)),
}


def test_the_report_says_what_was_covered(tagger):
    result = judge(tagger, sound, UNPADDED)
    assert failed(result) == set()
    assert all(edge in " ".join(result.notes) for edge in FAULTS)


@pytest.mark.parametrize("edge", FAULTS)
def test_a_fault_that_the_data_lack_is_found(tagger, edge):
    (check,) = judge(tagger, FAULTS[edge], UNPADDED).failed_checks
    assert check.name == "sizes" and check.detail.startswith(f"at {edge}")


@pytest.mark.parametrize("filler", [0, 1e4, np.nan])
def test_padded_positions_do_not_count(tagger, filler):
    def fills(model, ids, mask):
        return model(ids, mask).masked_fill(mask[..., None] == 0, filler)

    result = judge(tagger, fills, PADDED)
    assert failed(result) == set()
    assert f"{5 * (PADDED['mask'] == 0).sum():,} values" in " ".join(result.notes)


@pytest.mark.parametrize(("filler", "failures"), [(-1e4, set()), (0, {"masks"})])
def test_padding_that_the_reference_masks_must_stay_masked(tagger, filler, failures):
    def filled_with(value):
        return lambda model, ids, mask: model(ids, mask).masked_fill(mask[..., None] == 0, value)

    model, artifact, _ = tagger
    reference = ModuleRunner(partial(filled_with(-np.inf), model), artifact.signature, "reference")
    assert failed(judge(tagger, filled_with(filler), PADDED, reference)) - {"sizes"} == failures


def test_the_report_says_when_only_one_model_states_its_labels(tagger, tmp_path):
    shapes = ["ids=10:int64:0..19", "mask=10:int64:0..1"]
    artifact = convert.trace(tagger[0], input_shape=shapes, labels=list("abcde"), repo=tmp_path)
    result = judge((tagger[0], artifact, tmp_path), sound, None)
    assert "The class names could not be compared" in " ".join(result.notes)


def test_a_size_that_the_candidate_does_not_declare_is_left_out(tagger):
    signature = tagger[1].signature
    inputs = tuple(replace(spec, bounds=((2, 32),)) for spec in signature.inputs)
    result = judge(
        tagger, FAULTS["the largest size"], PADDED, None, replace(signature, inputs=inputs)
    )
    assert failed(result) == set()
    assert "It was not tried with the largest size" in " ".join(result.notes)


def test_golden_files_hold_the_other_sizes_too(tagger, tmp_path):
    recorded, worst = tmp_path / "all.golden", tmp_path / "worst.golden"
    assert validate.record(open_runner(tagger[1]), output=recorded, data=[UNPADDED]) == 40
    assert failed(judge(tagger, sound, None, recorded)) == set()
    fault = FAULTS["the largest size"]
    assert failed(judge(tagger, fault, None, recorded, save_worst=worst)) == {"sizes"}
    assert failed(judge(tagger, fault, None, worst)) == {"sizes"}
