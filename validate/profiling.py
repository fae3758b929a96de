"""`validate profile`: throughput and latency of served models, by batch size and concurrency."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.readers import Data, open_data, require_data
from triton_parity.core.errors import InputError, RequestTooLargeError, UnavailableError
from triton_parity.core.repository import results
from triton_parity.core.repository.results import Speed
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Arrays
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.serve.clients.served_model import ServedModel
from triton_parity.validate import runners as models
from triton_parity.validate.checks import verdict
from triton_parity.validate.reports.report import ModelInfo
from triton_parity.validate.runners import DataOptions, Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# perf_analyzer's rule: the last three windows agree within 10%, in at most ten.
STABLE_WINDOWS, STABLE_SPREAD, MOST_WINDOWS = 3, 0.1, 10
MAX_CONCURRENCY = 256
_WARM_UP_REQUESTS, _LEAST_REQUESTS = 3, 2


@dataclass(frozen=True)
class ModelProfile:
    model: ModelInfo
    points: tuple[Speed, ...]
    is_simulated: bool = False


@dataclass(frozen=True)
class _Window:
    seconds: float
    latencies: list[float]
    client_seconds: float
    counters: dict[str, int] | None


def _counters(model: ServedModel) -> dict[str, int] | None:
    """Triton's own totals: samples, requests, and nanoseconds in all, queueing and computing."""
    try:
        stats = model.statistics()
    except UnavailableError:
        return None
    spent: dict[str, Any] = stats.get("inference_stats", {})

    def total(key: str, *names: str) -> int:
        return sum(int(spent.get(name, {}).get(key, 0)) for name in names)

    return {
        "samples": int(stats.get("inference_count", 0)),
        "requests": total("count", "success"),
        "all": total("ns", "success"),
        "queue": total("ns", "queue"),
        "compute": total("ns", "compute_input", "compute_infer", "compute_output"),
    }


def _window(
    model: ServedModel, inputs: Arrays, clients: int, seconds: float, least: int
) -> _Window:
    def client(_: int) -> list[float]:
        latencies: list[float] = []
        while len(latencies) < least or time.perf_counter() < started + seconds:
            sent = time.perf_counter()
            model.run(inputs)
            latencies.append(time.perf_counter() - sent)
        return latencies

    before = _counters(model)
    with request_pools(clients) as (pool,):
        started, busy = time.perf_counter(), time.process_time()
        latencies = [each for found in pool.map(client, range(clients)) for each in found]
        elapsed, busy = time.perf_counter() - started, time.process_time() - busy
    after = _counters(model)
    change = {key: after[key] - before[key] for key in after} if before and after else None
    return _Window(elapsed, latencies, busy, change)


def _is_stable(windows: Sequence[_Window]) -> bool:
    rates = [len(window.latencies) / window.seconds for window in windows]
    delays = [float(np.mean(window.latencies)) for window in windows]
    steady = (
        np.abs(np.array(each) / np.mean(each) - 1).max() <= STABLE_SPREAD
        for each in (rates, delays)
    )
    return len(windows) == STABLE_WINDOWS and all(steady)


def _measure(model: ServedModel, pool: Batch, size: int, clients: int, seconds: float) -> Speed:
    inputs = pool.cycled(size).inputs
    # With the same clients, so that the batches which the server forms are warm too.
    _window(model, inputs, clients, seconds / 2, _WARM_UP_REQUESTS)
    windows: list[_Window] = []
    while len(windows) < MOST_WINDOWS and not _is_stable(windows[-STABLE_WINDOWS:]):
        windows.append(_window(model, inputs, clients, seconds, _LEAST_REQUESTS))
    last = windows[-STABLE_WINDOWS:]
    latencies = np.concatenate([window.latencies for window in last])
    elapsed = sum(window.seconds for window in last)
    counted = [
        window.counters for window in last if window.counters and window.counters["requests"] > 0
    ]
    server = (
        {key: sum(each[key] for each in counted) for key in counted[0]}
        if len(counted) == len(last)
        else None
    )
    # Python runs one thread at a time, so a client that fills a core can send no faster.
    saturated = sum(window.client_seconds for window in last) > 0.8 * elapsed
    mostly_outside = (
        server is not None and server["all"] / server["requests"] / 1e9 < latencies.mean() / 2
    )
    p50, p95, p99 = (float(each) * 1000 for each in np.percentile(latencies, (50, 95, 99)))
    return Speed(
        size,
        clients,
        size * len(latencies) / elapsed,
        p50,
        p95,
        p99,
        server["queue"] / server["requests"] / 1e6 if server else None,
        server["compute"] / server["requests"] / 1e6 if server else None,
        server["samples"] / elapsed if server else None,
        stable=_is_stable(last),
        client_bound=bool(saturated or mostly_outside),
    )


def profile(
    names: Sequence[str] = (),
    *,
    batch_sizes: Sequence[int] = (),
    concurrency: Sequence[int] = (1, 4),
    window_seconds: float = 1.0,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
) -> list[ModelProfile]:
    """Measure each model in turn; by default all of the repository's, at batch 1 and the largest.

    The results are noted in the repository for `select`.
    """
    location = location or Location()
    require_data(data)
    if location.mode == "local":
        raise InputError("A profile measures a server.", "Use --url or --start-server.")
    if not 0 < window_seconds <= 3600 or not all(1 <= c <= MAX_CONCURRENCY for c in concurrency):
        raise InputError(
            f"--window lies in 0..3600 seconds, and --concurrency in 1..{MAX_CONCURRENCY}."
        )
    names = [names] if isinstance(names, str) else names
    names = names or [each.name for each in Repository(location.repo).require().current()]
    if not names:
        raise InputError(f"{location.repo} holds no model.", "Name the models to measure.")
    found = []
    with models.open_models(names, location) as runners:
        for runner in runners:
            if not isinstance(runner, ServedModel):
                raise InputError(f"{runner.identity.location} is no served model.")
            if min(batch_sizes, default=1) > runner.signature.batch_limit:
                raise InputError(
                    f"{runner.identity} takes batches of up to {runner.signature.batch_limit}."
                )
        for model in (runner for runner in runners if isinstance(runner, ServedModel)):
            points = _points(model, batch_sizes, concurrency, window_seconds, data, data_options)
            manifest = model.identity.manifest
            is_simulated = manifest is not None and manifest.kind == "twin"
            found.append(ModelProfile(verdict.describe(model, None), points, is_simulated))
            subject = models.subject_of(model, location)
            if subject and model.identity.artifact:
                results.note(Repository(location.repo), profiles=[results.Profile(subject, points)])
    return found


def _points(
    model: ServedModel,
    batch_sizes: Sequence[int],
    concurrency: Sequence[int],
    seconds: float,
    data: Data | None,
    options: DataOptions | None,
) -> tuple[Speed, ...]:
    limit = model.signature.batch_limit
    wanted = replace(models.wanted_by([model], options or DataOptions()), labelled=False)
    pool = next(open_data(data, wanted, allow_non_finite=True).batches(min(limit, 64)))
    if model.config.response_cache.enable:
        log.warning("%s caches its responses, so this measures the cache.", model.identity)
    points: list[Speed] = []
    for size in sorted(set(batch_sizes or (1, limit))):
        if size > limit:
            log.warning(
                "%s takes batches of up to %d, so %d is left out.", model.identity, limit, size
            )
            continue
        try:
            for clients in concurrency:
                log.info(
                    "Measuring %s at batch %d with %d client(s).", model.identity, size, clients
                )
                points.append(_measure(model, pool, size, clients, seconds))
        except RequestTooLargeError as error:
            if not points:
                raise
            log.warning(
                "Batches of %d and more are left out. %s %s", size, error.message, error.hint
            )
            break
    model.confirm()
    return tuple(points)
