import json
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import config, put
from torch import nn

from triton_parity import convert, validate
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.runner import SimulatedErrors, rows
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.validate import Location, golden, golden_reader
from triton_parity.validate.tolerance.cache import CachedSimulation
from triton_parity.validate.tolerance.simulated_errors import build_simulation
from triton_parity.validate.tolerance.simulator import simulation_of

RELEASED_GOLDEN = Path(__file__).parents[2] / "stored/format-1/pt.golden"
INPUTS = {"x": np.arange(6, dtype="f4").reshape(3, 2)}


class Selects(nn.Module):
    """1.0001 is above the threshold in FP32, and equal to it in FP16."""

    def forward(self, x):
        y = x * 1.0
        return y[y > 1][None], (y > 1).long(), y.masked_fill(y < 0, float("-inf"))


def assert_same(left, right):
    np.testing.assert_equal(vars(left), vars(right))


def test_answers_hold_the_outputs_that_errors_do_not_determine(tmp_path):
    outputs = "kept__0:FP32:1,-1 flags__1:INT64:1,3 masked__2:FP32:1,3"
    put(tmp_path, "pt", torch.jit.script(Selects()), config("x:FP32:1,3", outputs))
    simulation = build_simulation(Repository(tmp_path).get("pt"), Twin(), beside_server=False)
    simulated = simulation({"x": np.array([[1.0001, 2, -1]], "f4")})
    (answers,), (errors,) = simulated.answers, simulated.errors
    assert {name: each.ravel().tolist() for name, each in answers.items()} == {
        "kept__0": [2],
        "flags__1": [0, 1, 0],
    }
    assert np.isinf(errors["kept__0"]).all()
    assert errors["masked__2"].ravel().tolist() == pytest.approx([-0.0001, 0, 0], abs=1e-7)


@pytest.fixture
def simulated():
    fp32 = {"boxes": np.ones((3, 2), "f4"), "ids": np.arange(3)}
    errors = [{name: np.full(v.shape, n, "f4") for name, v in fp32.items()} for n in range(3)]
    answers = [{"ids": np.arange(3) + n} for n in range(3)]
    answers[1]["boxes"] = np.zeros((3, 5), "f4")
    return SimulatedErrors(fp32, errors, answers, last_has_fp16_sums=True)


def write_golden(path, *batches):
    outputs = (TensorSpec("boxes", "FP32", (-1,)), TensorSpec("ids", "INT64", ()))
    signature = Signature((TensorSpec("x", "FP32", (2,)),), outputs, 8)
    recorded = [
        golden.RecordedBatch(
            Batch.unlabelled({"x": INPUTS["x"] + 10 * number}, "abc"), each.fp32_outputs, each
        )
        for number, each in enumerate(batches)
    ]
    golden.write(path, golden.Header(name="pt", signature=signature, generated=False), recorded)
    return path


def test_the_cache_returns_every_field(tmp_path, monkeypatch, simulated):
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path / "cache"))
    artifact = convert.trace(nn.Linear(2, 2), input_shape="2", repo=tmp_path / "repo")
    CachedSimulation(artifact, Twin(), lambda: lambda _: simulated)(INPUTS)
    assert_same(CachedSimulation(artifact, Twin(), pytest.fail)(INPUTS), simulated)


def test_a_golden_file_returns_every_field_and_counts_only_ordinary_twins(tmp_path, simulated):
    path = write_golden(tmp_path / "pt.golden", simulated)
    with golden_reader.opened(path) as recording:
        list(recording.dataset(None).read())
        assert_same(recording.simulated_errors(INPUTS), simulated)
        last = recording.simulated_errors(rows(INPUTS, [2]))
        assert [each["ids"].tolist() for each in last.answers] == [[2], [3], [4]]
    with zipfile.ZipFile(path) as archive:
        header = json.loads(archive.read(golden.HEADER))
    assert (header["format_version"], header["twins"]) == (1, 2)


def test_samples_from_batches_with_other_answers_can_be_asked_together(tmp_path, simulated):
    other = replace(simulated, answers=[{"ids": each["ids"]} for each in simulated.answers])
    with golden_reader.opened(write_golden(tmp_path / "pt.golden", simulated, other)) as recording:
        inputs = np.stack([batch.inputs["x"][0] for batch in recording.dataset(None).read()])
        assert list(recording.simulated_errors({"x": inputs}).answers[1]) == ["ids"]


def test_a_recording_keeps_only_the_batches_that_fit_its_budget(tmp_path, monkeypatch, simulated):
    monkeypatch.setattr(golden_reader, "_MAX_CACHED_BYTES", 1)
    with golden_reader.opened(write_golden(tmp_path / "pt.golden", *[simulated] * 3)) as recording:
        list(recording.dataset(None).read())
        assert_same(recording.simulated_errors(INPUTS), simulated)
        assert list(recording._cached) == [0]


def test_a_released_golden_file_has_no_answers_and_can_be_recorded_again(tmp_path):
    again = tmp_path / "again.golden"
    validate.record(RELEASED_GOLDEN, output=again, location=Location(tmp_path))
    for path in (RELEASED_GOLDEN, again):
        with golden_reader.opened(path) as recording:
            stored = recording.simulated_errors(next(recording.dataset(None).read()).inputs)
        assert (len(stored.errors), stored.answers, stored.last_has_fp16_sums) == (1, [], False)


def test_a_stored_golden_file_gives_its_other_sizes():
    with golden_reader.opened(RELEASED_GOLDEN.with_name("with-sizes.golden")) as recording:
        answers = [recording.simulated_errors(each.inputs) for each in recording.edges().values()]
    shapes = [each.errors[0]["output__0"].shape for each in answers]
    assert shapes == [(4, 2, 3), (4, 8, 3), (4, 5, 3)]


def test_a_file_that_is_already_open_is_loaded_only_once_more(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path / "cache"))
    artifact = convert.trace(nn.Linear(256, 2), input_shape="256", repo=tmp_path / "repo")
    reference, load = open_runner(artifact, "cpu"), Mock(wraps=script_io.load)
    monkeypatch.setattr(script_io, "load", load)
    simulated = simulation_of(reference, Twin())({"input__0": np.ones((1, 256), "f4")})
    assert (load.call_count, len(simulated.errors), simulated.last_has_fp16_sums) == (1, 2, True)
    identity = reference.identity
    del reference
    assert identity.loaded_file() is None
