"""Texts that are cut to their common first token are one sample, and its noise says little."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import failed
from torch import nn

from triton_parity import convert, validate
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import Location


class Classifier(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)) for _ in range(4)]
        self.body, self.head = nn.Sequential(*blocks), nn.Linear(32, outputs)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids).mean(1)))


def judge(repo, outputs, seed, make_candidate):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Classifier(outputs).eval()
    shape = "ids=1..16:int64:0..49"
    artifact = convert.trace(model, input_shape=shape, max_batch_size=16, repo=repo)
    candidate = ModuleRunner(make_candidate(model), artifact.signature, "candidate")
    candidate.identity = replace(candidate.identity, timed=False)
    ids = np.random.default_rng(seed).integers(1, 50, (64, 10))
    ids[:, 0] = 0
    report = validate.compare(
        open_runner(artifact), candidate, data=[{"ids": ids}], location=Location(repo)
    )
    return report.candidates[0]


def in_half(model):
    half = copy.deepcopy(model).half()
    return lambda ids: half(ids).float()


def wrong_on_one_token(model):
    return lambda ids: model(ids) + 0.05 * (ids.shape[1] == 1)


def wrong_on_a_batch_of_one_token(model):
    return lambda ids: model(ids) + 0.05 * (ids.shape[1] == 1 and len(ids) > 1)


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 60), marks=pytest.mark.acceptance)]
)
def test_sound_models_pass(tmp_path, seeds):
    failures = [failed(judge(tmp_path / str(seed), 1, seed, in_half)) for seed in seeds]
    assert not any(failures)


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("fault", [wrong_on_one_token, wrong_on_a_batch_of_one_token])
def test_a_fault_at_that_size_is_still_found(tmp_path, outputs, fault):
    (check,) = judge(tmp_path, outputs, 0, fault).failed_checks
    assert check.name == "sizes" and check.detail.startswith("at the smallest size")
