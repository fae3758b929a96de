"""The rough speed-up that `compare` reports. `validate profile` measures speed properly."""

import statistics
import time

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.runtime.runner import Runner, rows
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.validate.measure import send_batches

# Timing ends after this many rounds and the shorter time, or after the longer time regardless.
_MIN_ROUNDS = 3
_MIN_SECONDS = 0.25
_MAX_SECONDS = 2.0


def estimate(reference: Runner, candidate: Runner, batch: Batch) -> float | None:
    """Return the median ratio of the candidate's throughput to the reference's, if there is one."""
    if not (reference.identity.timed and candidate.identity.timed):
        return None
    answer_size = send_batches.AnswerSize([reference, candidate])
    answer_size.learn(batch)
    within_budget = send_batches.samples_within_budget(answer_size.per_sample)
    batch = batch.cycled(min(within_budget, send_batches.USUAL_BATCH_SIZE))
    ratios = []
    started = time.monotonic()
    while True:
        try:
            reference_rate = _throughput(reference, batch)
            ratios.append(_throughput(candidate, batch) / reference_rate)
        except (ModelError, RequestTooLargeError):
            return None  # The batching checks report both of these.
        enough = _MIN_SECONDS if len(ratios) >= _MIN_ROUNDS else _MAX_SECONDS
        if time.monotonic() - started >= enough:
            return statistics.median(ratios)


def _throughput(runner: Runner, batch: Batch) -> float:
    size = min(runner.signature.batch_limit, len(batch))
    inputs = rows(batch.inputs, slice(size))
    # One replica is timed, so that the ratio is that of the models and not of their fleets.
    clients = runner.identity.concurrency // runner.identity.replica_count
    calls = 1 if runner.signature.batch_limit > 1 else 2 * clients

    def send(_number: int) -> None:
        with runner.identity.pin_replica(0):
            runner.run(inputs)  # The answer may be large, and is not kept.

    with request_pools(clients) as (pool,):
        started = time.perf_counter()
        list(pool.map(send, range(calls)))
        return size * calls / (time.perf_counter() - started)
