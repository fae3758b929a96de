"""Measuring a served model's throughput and latency at one batch size and concurrency."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triton_parity.core.errors import UnavailableError
from triton_parity.core.repository.results import Speed
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import count_samples
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.serve.clients.served_model import ServedModel

# As in perf_analyzer: measure until the last three windows agree within 10%, ten times at most.
_STABLE_WINDOWS = 3
_STABLE_SPREAD = 0.1
_MAX_WINDOWS = 10
# The fewest requests that each client sends.
_WARM_UP_REQUESTS = 3
_MIN_REQUESTS = 2
# Python runs one thread at a time, so a client that uses this much of a core can send no faster.
_SATURATED = 0.8


class _Counters(NamedTuple):
    """Triton's own totals for a model."""

    samples: int
    requests: int
    total_ns: int
    queue_ns: int
    compute_ns: int


@dataclass(frozen=True)
class _Window:
    """One period of load. `counters` is how much the server's totals grew, if it reports them."""

    seconds: float
    latencies: list[float]
    client_cpu_seconds: float
    counters: _Counters | None


def measure(model: ServedModel, inputs: Arrays, clients: int, window_seconds: float) -> Speed:
    """Send `inputs` from several clients without pause, until the figures are stable."""
    # The warm-up has as many clients, so that the batch sizes which the server forms are warm too.
    _run_window(model, inputs, clients, window_seconds / 2, _WARM_UP_REQUESTS)
    windows: list[_Window] = []
    while len(windows) < _MAX_WINDOWS and not _is_stable(windows[-_STABLE_WINDOWS:]):
        windows.append(_run_window(model, inputs, clients, window_seconds, _MIN_REQUESTS))
    return _summarise(windows[-_STABLE_WINDOWS:], count_samples(inputs), clients)


def _run_window(
    model: ServedModel, inputs: Arrays, clients: int, seconds: float, min_requests: int
) -> _Window:
    def client(_number: int) -> list[float]:
        latencies: list[float] = []
        while len(latencies) < min_requests or time.perf_counter() < started + seconds:
            sent = time.perf_counter()
            model.run(inputs)
            latencies.append(time.perf_counter() - sent)
        return latencies

    before = _read_counters(model)
    with request_pools(clients) as (pool,):
        started, cpu_started = time.perf_counter(), time.process_time()
        latencies = [each for own in pool.map(client, range(clients)) for each in own]
        elapsed, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    after = _read_counters(model)
    growth = _Counters(*np.subtract(after, before).tolist()) if before and after else None
    return _Window(elapsed, latencies, cpu_seconds, growth)


def _read_counters(model: ServedModel) -> _Counters | None:
    try:
        statistics = model.statistics()
    except UnavailableError:
        return None

    def total(key: str, *phases: str) -> int:
        by_phase = statistics.get("inference_stats", {})
        return sum(int(by_phase.get(phase, {}).get(key, 0)) for phase in phases)

    return _Counters(
        samples=int(statistics.get("inference_count", 0)),
        requests=total("count", "success"),
        total_ns=total("ns", "success"),
        queue_ns=total("ns", "queue"),
        compute_ns=total("ns", "compute_input", "compute_infer", "compute_output"),
    )


def _is_stable(windows: Sequence[_Window]) -> bool:
    if len(windows) < _STABLE_WINDOWS:
        return False
    rates = np.array([len(window.latencies) / window.seconds for window in windows])
    latencies = np.array([np.mean(window.latencies) for window in windows])
    return all(
        np.abs(each / each.mean() - 1).max() <= _STABLE_SPREAD for each in (rates, latencies)
    )


def _summarise(windows: Sequence[_Window], batch_size: int, clients: int) -> Speed:
    latencies = np.concatenate([window.latencies for window in windows])
    elapsed = sum(window.seconds for window in windows)
    counted = [each.counters for each in windows if each.counters and each.counters.requests > 0]
    server = _Counters(*np.sum(counted, axis=0).tolist()) if len(counted) == len(windows) else None
    client_bound = sum(window.client_cpu_seconds for window in windows) > _SATURATED * elapsed
    if server and server.total_ns / server.requests / 1e9 < latencies.mean() / 2:
        client_bound = True  # Most of a request's time is spent outside the server.
    p50, p95, p99 = (float(each) * 1000 for each in np.percentile(latencies, (50, 95, 99)))
    return Speed(
        batch_size=batch_size,
        concurrency=clients,
        throughput=batch_size * len(latencies) / elapsed,
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        queue_ms=server.queue_ns / server.requests / 1e6 if server else None,
        compute_ms=server.compute_ns / server.requests / 1e6 if server else None,
        server_throughput=server.samples / elapsed if server else None,
        stable=_is_stable(windows),
        client_bound=client_bound,
    )
