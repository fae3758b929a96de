"""The PyTriton adapter, and the checks of its config."""

import dataclasses
import importlib.util

import numpy as np
import pytest
import torch
from helpers import config, constant_model, put
from scenarios import check_in_real_pytriton

from triton_parity import convert, validate
from triton_parity.core import InputError, UnavailableError
from triton_parity.core.repository import results
from triton_parity.core.repository.store import Repository
from triton_parity.deploy import (
    DynamicBatcher,
    ModelConfig,
    Package,
    PyTritonAdapter,
    QueuePolicy,
    Tensor,
    TensorType,
    TimeoutAction,
)


@pytest.mark.acceptance
def test_real_pytriton_honours_every_field(real_server, repo, shapes):
    check_in_real_pytriton(repo, shapes.data)


def test_the_defaults():
    batcher = {
        "max_queue_delay_microseconds": 0,
        "preferred_batch_size": None,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "default_queue_policy": None,
        "priority_queue_policy": None,
    }
    assert dataclasses.asdict(ModelConfig()) == {
        "batching": True,
        "max_batch_size": 4,
        "batcher": batcher,
        "response_cache": False,
    }
    assert dataclasses.astuple(QueuePolicy()) == (TimeoutAction.REJECT, 0, False, 0)
    assert dataclasses.astuple(Tensor((1,), np.float32)) == ((1,), np.float32, None, False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ModelConfig(max_batch_size=0),
        lambda: ModelConfig(batcher=DynamicBatcher(preferred_batch_size=[8])),
        lambda: ModelConfig(batching=False, batcher=DynamicBatcher(max_queue_delay_microseconds=5)),
        lambda: DynamicBatcher(priority_levels=2),
        lambda: DynamicBatcher(priority_levels=2, default_priority_level=1, preserve_ordering=True),
        lambda: DynamicBatcher(priority_queue_policy={1: QueuePolicy()}),
        lambda: DynamicBatcher(
            priority_levels=1, default_priority_level=1, priority_queue_policy={0: QueuePolicy()}
        ),
        lambda: DynamicBatcher(
            preserve_ordering=True, default_queue_policy=QueuePolicy(TimeoutAction.DELAY, 9)
        ),
        lambda: DynamicBatcher(max_queue_delay_microseconds=-1),
        lambda: Tensor((0,), np.float32),
    ],
)
def test_what_triton_rejects_is_refused_early(make):
    with pytest.raises(InputError):
        make()


def test_the_adapter_takes_the_best_variant_that_passed(repo):
    store = Repository(repo)
    convert.freeze(name="frozen", repo=repo)
    for name, throughput in (("pt", 10), ("frozen", 20), ("fp16", 30)):
        point = results.Speed(1, 1, throughput, 1, 1, 1, 0, 0, 0, stable=True, client_bound=False)
        results.record(
            store, profiles=[results.Profile(results.VersionId.of(store.get(name)), (point,))]
        )
    assert PyTritonAdapter(Package.load(repo=repo)).runner.artifact.name == "pt"
    validate.compare("pt", ["frozen", "fp16"], location=validate.Location(repo, "local"))
    adapter = PyTritonAdapter(Package.load(repo=repo), runner_return_type=TensorType.TORCH)
    assert adapter.runner.artifact.name == "frozen"  # The simulated model is never chosen.
    assert adapter.batching
    assert adapter.config.max_batch_size == 16
    assert adapter.inputs == [Tensor((3, 32, 32), np.float32, "input__0")]
    assert adapter.outputs == [Tensor((6,), np.float32, "output__0")]
    with pytest.raises(InputError, match="activate"):
        adapter.runner.infer({})
    with adapter.runner as runner:
        answer = runner.infer({"input__0": torch.zeros(2, 3, 32, 32)})["output__0"]
    assert isinstance(answer, torch.Tensor)
    assert answer.shape == (2, 6)
    assert answer.is_cuda == torch.cuda.is_available()


def test_a_format_that_does_not_run_in_process_is_named(tmp_path):
    put(tmp_path, "plan", constant_model(1), config().replace("pytorch_libtorch", "tensorrt_plan"))
    adapter = PyTritonAdapter(Package.load("plan", repo=tmp_path))
    with pytest.raises(InputError, match=r"runs only a TorchScript file.* the tensorrt backend"):
        adapter.runner.activate()


def test_numpy_2_is_an_error_and_not_corruption(repo, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "pytriton")
    monkeypatch.setattr(np, "__version__", "2.1.0")
    with pytest.raises(UnavailableError, match="numpy<2"):
        PyTritonAdapter(Package.load(repo=repo))
