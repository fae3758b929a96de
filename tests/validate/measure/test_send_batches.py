import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from helpers import config, constant_model, put

from triton_parity.core import ModelError, Signature, TensorSpec
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.validate import Identity
from triton_parity.validate.measure import send_batches, speedup

MIB = 1 << 20
FLOATS_PER_MIB = MIB // 4


@dataclass
class Widener:
    """Answers a sample with as many MiB as its values add up to, and notes each request's size."""

    declared_mib: int | None
    limit: int = 64
    sizes: list = field(default_factory=list)
    identity = Identity("widener", "1", "elsewhere", concurrency=2)

    @property
    def signature(self):
        width = -1 if self.declared_mib is None else self.declared_mib * FLOATS_PER_MIB
        return Signature(
            (TensorSpec("x", "FP32", (-1,)),), (TensorSpec("y", "FP32", (width,)),), self.limit
        )

    def run(self, inputs):
        x = inputs["x"]
        self.sizes.append(len(x))
        width = int(x.sum(1).max()) * FLOATS_PER_MIB
        return {"y": np.broadcast_to(np.float32(0), (len(x), width))}  # Takes no memory.


def batch_of(count, *values):
    return Batch.unlabelled({"x": np.tile(np.float32(values), (count, 1))}, map(str, range(count)))


def dataset_of(*batches):
    return Dataset("data", sum(map(len, batches)), lambda: iter(batches))


def answered_mib(runners, *batches):
    """Return the size of each of the reference's answers, having checked that no sample is lost."""
    names, sizes = [], []
    for batch, pending in send_batches.answers(dataset_of(*batches), runners):
        names += batch.names
        sizes.append(pending[0]()["y"].nbytes // MIB)
    assert names == [name for batch in batches for name in batch.names]
    return sizes


@pytest.mark.parametrize(("mib", "samples"), [(1, 32), (10, 3), (32, 1), (500, 1)])
def test_a_request_holds_the_samples_whose_answers_fit_and_at_least_one(mib, samples):
    assert send_batches.samples_within_budget(mib * MIB) == samples


@pytest.mark.parametrize("declared", [8, None])
def test_large_answers_make_small_batches_whether_or_not_they_are_declared(declared):
    runners = [Widener(declared), Widener(declared)]
    assert answered_mib(runners, batch_of(40, 8)) == [32] * 10
    assert runners[0].sizes == ([4] * 10 if declared else [1] + [4] * 10)


def test_the_size_is_learnt_again_only_for_larger_inputs():
    runner = Widener(None)
    batches = batch_of(32, 1), batch_of(8, 4, 4), batch_of(4, 1)
    assert answered_mib([runner], *batches) == [32, 32, 32, 4]
    assert runner.sizes.count(1) == 2


def test_the_size_is_learnt_from_later_answers_too():
    assert answered_mib([Widener(None)], batch_of(32, 1), batch_of(160, 8))[-8:] == [32] * 8


def test_a_model_that_fails_on_the_first_sample_fails_in_its_answer():
    class Broken(Widener):
        def run(self, inputs):
            raise ModelError("broken")

    for _, (pending,) in send_batches.answers(dataset_of(batch_of(2, 1)), [Broken(None)]):
        with pytest.raises(ModelError, match="broken"):
            pending()


@pytest.mark.parametrize(("declared", "limit"), [(40, 64), (None, 64), (40, 0), (None, 0)])
def test_large_answers_are_sent_only_one_batch_ahead(declared, limit):
    submitted = []

    def is_active(index):
        submitted.append(index)
        return True

    runners = [Widener(declared, limit), Widener(declared, limit)]
    answers = send_batches.answers(dataset_of(batch_of(20, 40)), runners, is_active)
    ahead = [submitted.count(0) - done for done, _ in enumerate(answers, 1)]
    assert ahead == [1] * 19 + [0]


@pytest.mark.parametrize(("mib", "swept"), [(4, 8), (5, 0)])
def test_sizes_are_swept_only_if_the_largest_answer_fits(mib, swept):
    runners = [Widener(mib, 8), Widener(mib, 8)]
    assert send_batches.SizeSweep.plan(runners, 1000, after=0).limit == swept


@pytest.mark.parametrize("declared", [8, None])
def test_the_speed_up_is_timed_on_answers_that_fit(declared):
    reference, candidate = Widener(declared), Widener(declared)
    assert speedup.estimate(reference, candidate, batch_of(2, 8)) > 0
    assert max(reference.sizes) == max(candidate.sizes) == 4


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def watched_files(repo, count, watch):
    """Open a model file several times. Each request first calls `watch` with its inputs."""
    put(repo, "pt", constant_model(1), config())
    runners = [open_runner(Repository(repo).get("pt"), "cpu") for _ in range(count)]
    for runner in runners:
        runner.run = lambda inputs, run=runner.run: watch(inputs) or run(inputs)
    return runners


def run_through(runners):
    for batch, pending in send_batches.answers(dataset_of(batch_of(3, 1, 2, 3, 4)), runners):
        for get_answer in pending:
            assert get_answer()["y"].tolist() == [[2, 3, 4, 5]] * len(batch)


@pytest.mark.parametrize(("count", "threads"), [(1, 4), (2, 2), (5, 1)])
def test_local_files_run_at_once_on_their_share_of_the_cores(
    tmp_path, four_threads, count, threads
):
    everyone, seen = threading.Barrier(count), []

    def watch(inputs):
        everyone.wait(timeout=30)
        seen.append((len(inputs["x"]), torch.get_num_threads()))

    run_through(watched_files(tmp_path, count, watch))
    assert seen == [(1, threads)] * 3 * count
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4


def test_models_take_turns_if_one_does_not_offer_to_share(tmp_path, four_threads):
    seen = set()
    runners = watched_files(
        tmp_path, 2, lambda _: seen.add((threading.get_ident(), torch.get_num_threads()))
    )
    runners[1].identity = Identity("a user's runner")
    run_through(runners)
    assert [threads for _, threads in seen] == [4]
