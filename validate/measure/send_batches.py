"""Sending a data set through runners: how it is cut into requests, and how many are in flight."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat

from triton_parity.core.datasets.batches import Batch, Dataset, join_arrays
from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import IN_PROCESS, Runner, count_samples, rows
from triton_parity.serve.clients.request_pool import request_pools

Answer = dict[str, Array]

# Larger batches fall out of a CPU's cache. The batching checks try the model's largest.
BATCH = 32
_IN_FLIGHT_BYTES = 64 << 20
_EVERY_SIZE = 2.5


def batch_size(runners: Sequence[Runner]) -> int:
    """Unbatched models whose outputs vary in shape cannot have their answers joined."""
    signatures = [runner.signature for runner in runners]
    if any(-1 in spec.shape for s in signatures if not s.max_batch_size for spec in s.outputs):
        return 1
    limit = max(signature.batch_limit for signature in signatures)
    return min(limit, BATCH) if limit > 1 else BATCH


def affords_every_size(limit: int, count: int) -> bool:
    """Whether one batch of each size up to `limit` is little work beside `count` samples."""
    return limit * (limit + 1) / 2 <= _EVERY_SIZE * count


@dataclass(frozen=True)
class Sweep:
    """Lets the data's own samples try every batch size, which spares a run of their own.

    From batch number `start` on, batches hold `limit` samples. Candidates with that limit get
    each in two requests, cut one row further every time. The reference keeps its usual size, so a
    fault that both have at one size still shows. `answered` has the sizes by runner.
    """

    limit: int = 0
    start: int = 0
    answered: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def plan(cls, runners: Sequence[Runner], count: int | None, *, after: int) -> "Sweep":
        """For a reference and its candidates, once `after` samples have gone as usual."""
        limit = max(runner.signature.batch_limit for runner in runners[1:])
        specs = [spec for runner in runners for spec in runner.signature.outputs]
        # A rare change in an integer output would be lost among the rest of the data.
        plain = all(spec.is_float and -1 not in spec.shape for spec in specs)
        if not (plain and limit > 1 and affords_every_size(limit, count or 0)):
            return cls()
        return cls(limit, math.ceil(after / batch_size(runners)))

    @property
    def numbers(self) -> range:
        return range(self.start, self.start + self.limit // 2 + bool(self.limit))

    def batch_sizes(self, usual: int) -> Iterator[int]:
        swept = repeat(self.limit, len(self.numbers))
        return chain(repeat(usual, self.start), swept, repeat(usual))

    def ask(self, at: int, runner: Runner, inputs: Arrays, number: int) -> list[Answer] | None:
        """None if a request fails or comes back short. The batching checks then try its size."""
        count = count_samples(inputs)
        cut = max(count - (number - self.start), 0)
        parts = [rows(inputs, slice(a, b)) for a, b in ((0, cut), (cut, count)) if a < b]
        sizes = list(map(count_samples, parts))
        with suppress(ModelError, RequestTooLargeError):
            found = list(map(runner.run, parts))
            if all(
                array.shape[:1] == (size,)
                for size, answer in zip(sizes, found, strict=True)
                for array in answer.values()
            ):
                self.answered[at].update(sizes)
                return found
        return None


class _Lane:
    """One runner's requests."""

    def __init__(
        self, at: int, runner: Runner, pool: ThreadPoolExecutor, usual: int, sweep: Sweep
    ) -> None:
        self._at, self._runner, self._pool, self._sweep = at, runner, pool, sweep
        self._step = min(runner.signature.batch_limit, usual)
        self._swept = sweep.numbers if at and runner.signature.batch_limit == sweep.limit else ()
        self._last: list[Future[list[Answer]]] = []

    def ask(self, number: int, batch: Batch) -> Callable[[], Answer]:
        step = self._step  # The pool's threads may lower it meanwhile.
        parts = [rows(batch.inputs, slice(at, at + step)) for at in range(0, len(batch), step)]
        # A dynamic batcher would merge requests that are in flight together into other sizes.
        before = self._last if number in self._swept or number - 1 in self._swept else []

        def usual(*requests: Arrays) -> list[Answer]:
            wait(before)
            return [answer for request in requests for answer in self._send(request)]

        def swept() -> list[Answer]:
            wait(before)
            return self._sweep.ask(self._at, self._runner, batch.inputs, number) or usual(*parts)

        futures = self._last = (
            [self._pool.submit(swept)]
            if number in self._swept
            else [self._pool.submit(usual, part) for part in parts]
        )
        return lambda: _join([answer for future in futures for answer in future.result()])

    def _send(self, request: Arrays) -> list[Answer]:
        """Halve a request that is too large for the server, and keep later ones that small."""
        count = count_samples(request)
        try:
            return [self._runner.run(request)]
        except RequestTooLargeError:
            if count == 1:
                raise
        half = math.ceil(count / 2)
        self._step = min(self._step, half)
        first, second = rows(request, slice(half)), rows(request, slice(half, None))
        return self._send(first) + self._send(second)


def _join(parts: Sequence[Answer]) -> Answer:
    if len(parts) == 1:
        return parts[0]
    try:
        return join_arrays(parts)
    except (ValueError, KeyError):
        raise ModelError("Its outputs differ in shape between requests of one shape.") from None


def answers(
    dataset: Dataset,
    runners: Sequence[Runner],
    active: Callable[[int], bool] = lambda _: True,
    sweep: Sweep | None = None,
) -> Generator[tuple[Batch, list[Callable[[], Answer]]], None, None]:
    """Each batch in order, with a way to get each runner's answer. A few are asked ahead.

    Requests that are still in flight when the generator ends are aborted.
    """
    usual, sweep = batch_size(runners), sweep or Sweep()
    with request_pools(1, *(r.identity.concurrency for r in runners)) as (shared, *own):
        # Models in this process take turns: each can use every core.
        pools = [
            shared if runner.identity.location == IN_PROCESS else pool
            for runner, pool in zip(runners, own, strict=True)
        ]
        lanes = [_Lane(at, runner, pools[at], usual, sweep) for at, runner in enumerate(runners)]
        ahead = 8 + max(runner.identity.concurrency for runner in runners)
        waiting: deque[tuple[Batch, list[Callable[[], Answer]]]] = deque()
        for number, batch in enumerate(dataset.batches(sweep.batch_sizes(usual))):
            asked = [
                lane.ask(number, batch) if active(at) else dict for at, lane in enumerate(lanes)
            ]
            waiting.append((batch, asked))
            while len(waiting) > min(ahead, max(1, _IN_FLIGHT_BYTES // max(batch.nbytes, 1))):
                yield waiting.popleft()
        yield from waiting
