"""Does a sample get the same answer however it is batched? And how fast is the answer?"""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets import batches
from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner, rows
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.validate.checks import policy
from triton_parity.validate.measure import metrics, output_kinds, send_batches
from triton_parity.validate.measure.data_pass import Side
from triton_parity.validate.reports.report import Check

CLIENTS = 4
_TIMING_SECONDS = (2.0, 0.25)
Request = list[int]


@dataclass(frozen=True)
class Outcome:
    """The checks, and a warning if the server kept some batch sizes from being tried."""

    checks: list[Check]
    warnings: tuple[str, ...] = ()


def _sizes(side: Side, limits: Mapping[str, float], count: int, limit: int) -> list[int]:
    """Those where kernels and padding change, around the powers of two, and where the data afford
    it, every other size at which the candidate has not already agreed with the reference."""
    sizes = {2**power + step for power in range(1, limit.bit_length()) for step in (0, 1)}
    sizes |= {7, limit - 1, limit}
    if send_batches.affords_every_size(limit, count):
        agreed = all(
            tally.kind != output_kinds.DISCRETE and tally.series("worst").max() <= limits[name]
            for name, tally in side.tallies.items()
        )
        sizes |= set(range(limit)) - (side.swept if agreed else set())
    return sorted(size for size in sizes if 1 < size <= limit)


class _Probe:
    """Sends samples again, and holds the answers against the candidate's own first ones."""

    def __init__(self, side: Side, limits: Mapping[str, float]) -> None:
        self.model, self._limits = side.model, limits
        forms = [(each.sample.form, [a.shape for a in each.found.values()]) for each in side.first]
        usual = max(forms, key=forms.count)
        pool = [each for each, form in zip(side.first, forms, strict=True) if form == usual]
        self.batch = batches.join([each.sample for each in pool])
        self._first = batches.join_arrays([each.found for each in pool])
        self._rng = np.random.default_rng(0)

    def pick(self, size: int) -> Request:
        return list(np.resize(self._rng.permutation(len(self.batch)), size))

    def _ask(self, request: Request) -> dict[str, Array] | str:
        try:
            return self.model.run(rows(self.batch.inputs, request))
        except ModelError as error:
            return error.message

    def largest_accepted(self, refused: int) -> int:
        """The largest batch below `refused` that is not too large for the server."""
        accepted = 1
        while refused - accepted > 1:
            size = (accepted + refused) // 2
            try:
                self._ask(self.pick(size))
                accepted = size
            except RequestTooLargeError:
                refused = size
        return accepted

    def checks(self, name: str, requests: Sequence[Request], clients: int = 1) -> Iterator[Check]:
        with request_pools(clients) as (pool,):
            answers = list(pool.map(self._ask, requests))
        for output, first in self._first.items():
            # Each sample's largest change, and where it was seen.
            changes: dict[int, tuple[float, str]] = {}
            for request, answer in zip(requests, answers, strict=True):
                for sample, change in zip(
                    request, self._changes(output, request, answer), strict=True
                ):
                    changes[sample] = max(changes.get(sample, change), change)
            ranked = sorted(changes, key=changes.__getitem__, reverse=True)
            (value, where), limit = changes[ranked[0]], self._limits[output]
            if first.dtype.kind != "f":
                # A near-tie flips the same sample again; a fault reaches one after another.
                value = float(np.mean([change for change, _ in changes.values()]))
                values = max(first[0].size * len(changes), 1)
                limit = max(policy.changed_allowance(limit, values), min(0.5, 1 / values))
            names = [self.batch.names[at] for at in ranked[: metrics.WORST] if changes[at][0]]
            yield policy.bounded(name, output, value, limit, names, where if value > limit else "")

    def _changes(
        self, output: str, request: Request, answer: Arrays | str
    ) -> list[tuple[float, str]]:
        expected, size = self._first[output][request], len(request)
        if (
            isinstance(answer, str)
            or output not in answer
            or answer[output].shape != expected.shape
        ):
            problem = answer if isinstance(answer, str) else "the answer has another shape"
            return [(np.inf, f"in a batch of {size}, {problem}")] * size
        measure = metrics.largest if expected.dtype.kind == "f" else metrics.mean_square
        gaps = measure(output_diff.errors(expected, answer[output])).tolist()
        return [(gap, f"row {row} of a batch of {size}") for row, gap in enumerate(gaps)]


def run(side: Side, limits: Mapping[str, float], count: int) -> Outcome:
    """Run the checks at batch sizes up to the model's limit, or the server's if that is lower."""
    probe, declared = _Probe(side, limits), side.model.signature.batch_limit
    limit = declared
    warnings: tuple[str, ...] = ()
    while True:
        try:
            return Outcome(list(_checks(probe, side, limits, count, limit)), warnings)
        except RequestTooLargeError as error:
            if limit == 1:
                raise
            limit = probe.largest_accepted(limit)
            warnings = (
                f"Batches above {limit} were not tried, though the model takes {declared}. "
                f"{error.message} {error.hint}",
            )


def _checks(
    probe: _Probe, side: Side, limits: Mapping[str, float], count: int, limit: int
) -> Iterator[Check]:
    yield from probe.checks("alone", [[row] for row in probe.pick(min(8, len(probe.batch)))])
    if limit > 1:
        # Large and small in turn: a buffer kept from one size shows in the next.
        rising = _sizes(side, limits, count, limit)
        turns = [size for pair in zip(rising[::-1], rising, strict=True) for size in pair]
        yield from probe.checks(
            "batch-sizes", [*map(probe.pick, turns[: len(rising)]), probe.pick(1)]
        )
        full = probe.pick(limit)
        yield from probe.checks(
            "positions", [full[::-1], *(full[at:] + full[:at] for at in (1, 2))]
        )
    else:
        taker = "server" if side.model.signature.batch_limit > 1 else "model"
        for name in ("batch-sizes", "positions"):
            yield Check(name, "not applicable", detail=f"the {taker} takes one sample at a time")
    yield from probe.checks("repeated", [probe.pick(min(limit, 5))] * 3)
    requests = [probe.pick(min(limit, 1 + at % 3)) for at in range(4 * CLIENTS)]
    yield from probe.checks("concurrent", requests, CLIENTS)


def speedup(reference: Runner, candidate: Runner, batch: batches.Batch) -> float:
    """A quick figure, from a few requests to each in turn. `validate profile` measures properly."""

    def rate(runner: Runner) -> float:
        size = min(runner.signature.batch_limit, send_batches.BATCH)
        inputs = batch.cycled(size).inputs
        calls = 1 if size > 1 else 2 * runner.identity.concurrency
        with request_pools(runner.identity.concurrency) as (pool,):
            started = time.perf_counter()
            list(pool.map(runner.run, repeat(inputs, calls)))
            return size * calls / (time.perf_counter() - started)

    ratios: list[float] = []
    started = time.monotonic()
    # At least three rounds and a moment's worth, unless the model is very slow.
    while not ratios or time.monotonic() - started < _TIMING_SECONDS[len(ratios) >= 3]:
        ratios.append(1 / rate(reference) * rate(candidate))
    return statistics.median(ratios)
