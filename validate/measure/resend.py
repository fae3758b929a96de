"""Step 3 of `compare`, resend: send kept samples again in other batches, and measure the change.

Each answer is compared with the candidate's own first answer, so this finds faults that the
reference shares.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from triton_parity.core.datasets import batches
from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import Runner, rows
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.validate.measure import metrics, send_batches
from triton_parity.validate.measure.output_stats import OutputStats
from triton_parity.validate.reports.report import SampleResult

_CLIENTS = 4
_SHORTEST_RUN = 3  # The fewest requests of one pattern that go to one replica.
# A batch's answer may be this many times as large as those of the pass over the data.
_LARGEST_ANSWER = 8
Request = list[int]  # Rows of the kept samples.
# By output, each row's change and where it was seen.
RowChanges = dict[str, list[tuple[float, str]]]


class Pattern(StrEnum):
    """A way of sending samples again. Each is reported as the check of that name."""

    ALONE = "alone"
    BATCH_SIZES = "batch-sizes"
    POSITIONS = "positions"
    REPEATED = "repeated"
    CONCURRENT = "concurrent"


@dataclass(frozen=True)
class Change:
    """How much one output changed under one pattern."""

    pattern: Pattern
    output: str
    is_float: bool
    value: float  # A float output's largest change. For any other, the mean fraction that changed.
    value_count: int  # The number of values that were compared.
    where: str  # The request and row of the largest change.
    worst_samples: tuple[str, ...]


@dataclass(frozen=True)
class Resent:
    changes: tuple[Change, ...]
    batch_limit: int  # The largest batch that the model declares.
    largest_tried: int
    refusal: str | None = None  # The reason, if `largest_tried` is lower.


def resend(
    candidate: Runner,
    first_samples: Sequence[SampleResult],
    stats: OutputStats,
    *,
    sample_count: int,
    sizes_covered: frozenset[int],
) -> Resent:
    """Send every pattern, in batches up to the model's limit, or the server's if that is lower.

    `sizes_covered` are skipped, since the candidate has agreed with the reference at those.
    """
    sender = _Resender(candidate, stats.ordinary(first_samples), stats)
    declared = candidate.signature.batch_limit
    limit = min(declared, _LARGEST_ANSWER * sender.samples_at_a_time)
    refusal = "Their answers would take too much memory." if limit < declared else None
    while True:
        try:
            sizes = _sizes_to_try(limit, sample_count, sizes_covered)
            return Resent(tuple(_send_patterns(sender, sizes, limit)), declared, limit, refusal)
        except RequestTooLargeError as error:
            if limit == 1:
                raise
            limit = sender.largest_accepted(refused=limit)
            refusal = f"{error.message} {error.hint}"


def _sizes_to_try(limit: int, sample_count: int, covered: frozenset[int]) -> list[int]:
    """Return the sizes near powers of two, where kernels change, or all sizes if that is cheap."""
    sizes = {2**power + step for power in range(1, limit.bit_length()) for step in (0, 1)}
    sizes |= {7, limit - 1, limit}
    if send_batches.affords_every_size(limit, sample_count):
        sizes |= set(range(limit)) - covered
    return sorted(size for size in sizes if 1 < size <= limit)


def _send_patterns(sender: "_Resender", sizes: list[int], limit: int) -> Iterator[Change]:
    singles = sender.pick(min(8, sender.sample_count))
    in_turn = {Pattern.ALONE: [[row] for row in singles]}
    if limit > 1:
        # Large and small sizes alternate, so that a buffer left over from one shows in the next.
        alternating = [size for pair in zip(sizes[::-1], sizes, strict=True) for size in pair]
        in_turn[Pattern.BATCH_SIZES] = [sender.pick(n) for n in (*alternating[: len(sizes)], 1)]
        full = sender.pick(limit)
        in_turn[Pattern.POSITIONS] = [full[::-1], full[1:] + full[:1], full[2:] + full[:2]]
    in_turn[Pattern.REPEATED] = [sender.pick(min(limit, 5))] * 3
    yield from sender.send(in_turn)
    requests = [sender.pick(min(limit, 1 + index % 3)) for index in range(4 * _CLIENTS)]
    yield from sender.send({Pattern.CONCURRENT: requests}, _CLIENTS)


class _Resender:
    """Holds the kept samples of the commonest shape, which can be batched in any way."""

    def __init__(
        self, candidate: Runner, first_samples: Sequence[SampleResult], stats: OutputStats
    ) -> None:
        shapes = [
            (each.sample.form, [array.shape for array in each.actual.values()])
            for each in first_samples
        ]
        commonest = max(shapes, key=shapes.count)
        pool = [each for each, own in zip(first_samples, shapes, strict=True) if own == commonest]
        self._candidate = candidate
        self._samples = batches.join([each.sample for each in pool])
        self._first_answer = batches.join_arrays([each.actual for each in pool])
        self._rng = np.random.default_rng(0)
        self._stats = stats
        self.sample_count = len(pool)
        answer_bytes = sum(array.nbytes for array in pool[0].actual.values())
        self.samples_at_a_time = send_batches.samples_within_budget(answer_bytes)

    def pick(self, size: int) -> Request:
        """Choose rows at random, repeating them if there are too few."""
        return list(np.resize(self._rng.permutation(self.sample_count), size))

    def largest_accepted(self, refused: int) -> int:
        """Find the largest batch below `refused` that is not too large for the server."""
        accepted = 1
        while refused - accepted > 1:
            size = (accepted + refused) // 2
            try:
                self._run(self.pick(size))
                accepted = size
            except RequestTooLargeError:
                refused = size
        return accepted

    def send(self, patterns: Mapping[Pattern, Sequence[Request]], clients: int = 1) -> list[Change]:
        """Give each replica runs of consecutive requests, so that these can affect each other."""
        identity = self._candidate.identity
        loads = [0] * identity.replica_count

        def run_on(replica: int, request: Request) -> RowChanges:
            with identity.pin_replica(replica):
                return self._run(request)

        with request_pools(*[clients] * len(loads)) as pools:
            futures = defaultdict(list)
            for pattern, requests in patterns.items():
                length = max(math.ceil(len(requests) / len(loads)), clients, _SHORTEST_RUN)
                for index, request in enumerate(requests):
                    if index % length == 0:
                        replica = loads.index(min(loads))
                    loads[replica] += 1
                    futures[pattern].append(pools[replica].submit(run_on, replica, request))
            changes = {pattern: [each.result() for each in futures[pattern]] for pattern in futures}
        return [
            self._change(pattern, name, requests, changes[pattern])
            for pattern, requests in patterns.items()
            for name in self._stats.names
        ]

    def _run(self, request: Request) -> RowChanges:
        """Send a request, and keep only how far each row changed, since answers can be large."""
        try:
            answer = self._candidate.run(rows(self._samples.inputs, request))
        except ModelError as error:
            return dict.fromkeys(self._stats.names, _all_rows(request, error.message))
        return {name: self._row_changes(name, request, answer) for name in self._stats.names}

    def _change(
        self,
        pattern: Pattern,
        output: str,
        requests: Sequence[Request],
        changes: Sequence[RowChanges],
    ) -> Change:
        # By sample: its largest change, and where that was seen.
        largest: dict[int, tuple[float, str]] = {}
        for request, by_output in zip(requests, changes, strict=True):
            for sample, change in zip(request, by_output[output], strict=True):
                largest[sample] = max(largest.get(sample, change), change)
        ranked = sorted(largest, key=largest.__getitem__, reverse=True)
        value, where = largest[ranked[0]]
        is_float = output in self._stats.values
        is_elementwise = is_float or output in self._stats.discrete
        values_per_sample = self._first_answer[output][0].size if is_elementwise else 1
        if not is_float:
            # A near-tie flips the same sample each time, while a fault reaches many samples.
            value = float(np.mean([change for change, _ in largest.values()]))
        changed = [sample for sample in ranked[: metrics.WORST] if largest[sample][0]]
        return Change(
            pattern,
            output,
            is_float,
            value,
            value_count=max(values_per_sample * len(largest), 1),
            where=where,
            worst_samples=tuple(self._samples.names[sample] for sample in changed),
        )

    def _row_changes(
        self, output: str, request: Request, answer: Arrays
    ) -> list[tuple[float, str]]:
        size, changes = len(request), []
        if not self._stats.is_comparable(output, self._first_answer, answer, size):
            return _all_rows(request, "the answer has another shape")
        for start in range(0, size, self.samples_at_a_time):
            part = slice(start, start + self.samples_at_a_time)
            inputs = rows(self._samples.inputs, request[part])
            first = rows(self._first_answer, request[part])
            again = {name: answer[name][part] for name in self._stats.outputs_of(output)}
            changes += self._stats.changes(output, inputs, first, again).tolist()
        return [(change, f"row {row} of a batch of {size}") for row, change in enumerate(changes)]


def _all_rows(request: Request, fault: str) -> list[tuple[float, str]]:
    return [(np.inf, f"in a batch of {len(request)}, {fault}")] * len(request)
