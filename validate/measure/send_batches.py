"""Sending a data set through runners: how it is cut into requests, and how many are in flight."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, repeat

from triton_parity.core.datasets.batches import Batch, Dataset, join_arrays, rebatch
from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.core.signature import NUMPY_TYPES, Array, Arrays, Signature
from triton_parity.runtime.runner import IN_PROCESS, Runner, count_samples, require_arrays, rows
from triton_parity.serve.clients.request_pool import request_pools

Answer = dict[str, Array]
# Waits for a runner's answer to one batch, and returns it or raises the runner's error.
PendingAnswer = Callable[[], Answer]

# Larger batches fall out of a CPU's cache. The batching checks try the model's largest.
USUAL_BATCH_SIZE = 32
# Comparing two answers takes several temporary arrays of their size.
_MAX_ANSWER_BYTES = 32 << 20
_MAX_BYTES_IN_FLIGHT = 64 << 20  # Of the inputs and all their answers.
_BATCHES_AHEAD = 8
# Every batch size is tried if that takes at most this many times the data's samples.
_EVERY_SIZE_BUDGET = 2.5


def samples_within_budget(bytes_per_sample: int) -> int:
    """Return the most samples for one request, given the size of the answer to one. At least 1."""
    return max(1, _MAX_ANSWER_BYTES // max(bytes_per_sample, 1))


def _declared_bytes(signature: Signature) -> int:
    """Return the least size of the answer to one sample: a variable dimension counts as 1."""
    total = 0
    for spec in signature.outputs:
        dtype = NUMPY_TYPES.get(spec.dtype, NUMPY_TYPES["FP32"])  # BF16 arrives as FP32.
        total += dtype.itemsize * math.prod(size for size in spec.shape if size != -1)
    return total


class AnswerSize:
    """The bytes of the answer to one sample: as declared, or else the most that have been seen."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._reference = runners[0]
        self._varies = any(-1 in spec.shape for spec in self._reference.signature.outputs)
        self._largest_input = -1  # The bytes of the largest sample that has been tried.
        self.per_sample = max(_declared_bytes(runner.signature) for runner in runners)

    def learn(self, batch: Batch) -> None:
        """If the size is not declared, send one sample, unless one as large was sent before."""
        input_bytes = batch.nbytes // len(batch)
        if not self._varies or input_bytes <= self._largest_input:
            return
        self._largest_input = input_bytes
        with suppress(ModelError):  # The batch's own request will report it.
            self._note(self._reference.run(rows(batch.inputs, slice(1))), 1)

    def noting(self, pending: PendingAnswer, sample_count: int) -> PendingAnswer:
        """Wrap an answer of the reference, since its size may depend on the inputs' values too."""
        return lambda: self._note(pending(), sample_count)

    def _note(self, answer: Answer, sample_count: int) -> Answer:
        if self._varies:
            require_arrays(self._reference, answer)
            names = (spec.name for spec in self._reference.signature.outputs)
            total = sum(answer[name].nbytes for name in names if name in answer)
            self.per_sample = max(self.per_sample, total // sample_count)
        return answer

    def split(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Split the batches whose answers would be too large."""
        for batch in batches:
            self.learn(batch)
            yield from rebatch([batch], samples_within_budget(self.per_sample))


def batch_size(runners: Sequence[Runner]) -> int:
    """Return the number of samples to read at a time."""
    signatures = [runner.signature for runner in runners]
    # An unbatched model gets a request for each sample. Answers of varying shape cannot be joined.
    unbatched = [signature for signature in signatures if not signature.max_batch_size]
    if any(-1 in spec.shape for signature in unbatched for spec in signature.outputs):
        return 1
    limit = max(signature.batch_limit for signature in signatures)
    usual = min(limit, USUAL_BATCH_SIZE) if limit > 1 else USUAL_BATCH_SIZE
    return min(usual, samples_within_budget(AnswerSize(runners).per_sample))


def affords_every_size(limit: int, sample_count: int) -> bool:
    """Return whether one batch of each size up to `limit` is cheap compared with the data."""
    return limit * (limit + 1) / 2 <= _EVERY_SIZE_BUDGET * sample_count


class SizeSweep:
    """Tries every batch size during the pass over the data, which saves sending them afterwards.

    From batch number `start` on, batches hold `limit` samples, and a candidate with that limit gets
    each as two requests: limit + 0, then (limit - 1) + 1, and so on. The reference keeps its usual
    size, so a fault that both models have at one size still shows.
    """

    def __init__(self, limit: int = 0, start: int = 0) -> None:
        self.limit = limit
        self.numbers = range(start, start + limit // 2 + 1) if limit else range(0)  # Of batches.
        self.sizes_answered: dict[int, set[int]] = defaultdict(set)  # By a runner's index.

    @classmethod
    def plan(cls, runners: Sequence[Runner], count: int | None, *, after: int) -> "SizeSweep":
        """Plan for a reference and its candidates, starting after the first `after` samples."""
        limit = max(runner.signature.batch_limit for runner in runners[1:])
        specs = [spec for runner in runners for spec in runner.signature.outputs]
        # Integer outputs are judged by the fraction that changes, where one bad size would be lost.
        all_fixed_floats = all(spec.is_float and -1 not in spec.shape for spec in specs)
        largest = samples_within_budget(AnswerSize(runners).per_sample)
        if all_fixed_floats and 1 < limit <= largest and affords_every_size(limit, count or 0):
            return cls(limit, start=math.ceil(after / batch_size(runners)))
        return cls()

    def batch_sizes(self, usual: int) -> Iterator[int]:
        swept = repeat(self.limit, len(self.numbers))
        return chain(repeat(usual, self.numbers.start), swept, repeat(usual))

    def send(self, index: int, runner: Runner, inputs: Arrays, number: int) -> list[Answer] | None:
        """Send two requests. If one fails or lacks rows, return None: `resend` tries its size."""
        count = count_samples(inputs)
        cut = max(count - (number - self.numbers.start), 0)
        spans = [(start, stop) for start, stop in ((0, cut), (cut, count)) if start < stop]
        try:
            answers = [runner.run(rows(inputs, slice(*span))) for span in spans]
        except (ModelError, RequestTooLargeError):
            return None
        sizes = [stop - start for start, stop in spans]
        for size, answer in zip(sizes, answers, strict=True):
            if any(array.shape[:1] != (size,) for array in answer.values()):
                return None
        self.sizes_answered[index].update(sizes)
        return answers


class _Sender:
    """Submits one runner's requests. The runner at index 0 is the reference."""

    def __init__(
        self, index: int, runner: Runner, pool: ThreadPoolExecutor, usual: int, sweep: SizeSweep
    ) -> None:
        self._index = index
        self._runner = runner
        self._pool = pool
        self._sweep = sweep
        self._request_size = min(runner.signature.batch_limit, usual)
        takes_part = index > 0 and runner.signature.batch_limit == sweep.limit
        self._swept = sweep.numbers if takes_part else range(0)
        # The requests of the latest batches, by their numbers. There is a batch for each replica.
        self._latest: deque[tuple[int, list[Future[list[Answer]]]]] = deque(
            maxlen=runner.identity.replica_count
        )

    def submit(self, number: int, batch: Batch) -> PendingAnswer:
        size = self._request_size  # Read once, since the pool's threads may lower it.
        requests = [rows(batch.inputs, slice(i, i + size)) for i in range(0, len(batch), size)]
        wait_for = self._must_finish_before(number)

        def send_usual(*parts: Arrays) -> list[Answer]:
            wait(wait_for)
            return [answer for part in parts for answer in self._send(part)]

        def send_swept() -> list[Answer]:
            wait(wait_for)
            answers = self._sweep.send(self._index, self._runner, batch.inputs, number)
            return answers or send_usual(*requests)

        if number in self._swept:
            futures = [self._pool.submit(send_swept)]
        else:
            futures = [self._pool.submit(send_usual, request) for request in requests]
        self._latest.append((number, futures))
        return lambda: _join([answer for future in futures for answer in future.result()])

    def _must_finish_before(self, number: int) -> list[Future[list[Answer]]]:
        """Keep a swept request alone on its replica, or a dynamic batcher would merge it.

        One swept batch for each replica may be in flight, since a request goes to an idle replica.
        """
        is_swept = number in self._swept
        earlier = []
        for other, futures in self._latest:
            is_in_same_turn = other == number - self._runner.identity.replica_count
            if is_swept != (other in self._swept) or (is_swept and is_in_same_turn):
                earlier += futures
        return earlier

    def _send(self, request: Arrays) -> list[Answer]:
        """Send a request. If it is too large for the server, halve it, and all later ones too."""
        count = count_samples(request)
        try:
            return [self._runner.run(request)]
        except RequestTooLargeError:
            if count == 1:
                raise
        half = math.ceil(count / 2)
        self._request_size = min(self._request_size, half)
        first, second = rows(request, slice(half)), rows(request, slice(half, None))
        return self._send(first) + self._send(second)


def _join(parts: Sequence[Answer]) -> Answer:
    if len(parts) == 1:
        return parts[0]
    try:
        return join_arrays(parts)
    except (ValueError, KeyError):
        raise ModelError("Its outputs differ in shape between requests of one shape.") from None


@contextmanager
def _pools_for(runners: Sequence[Runner]) -> Iterator[list[ThreadPoolExecutor]]:
    """Yield each runner's pool.

    Models in this process run at once on a share of the cores each, if all of them allow it, since
    small operators do not keep every core busy. Otherwise they take turns on one thread.
    """
    identities = [runner.identity for runner in runners]
    offers = [each.sharing_cores for each in identities if each.location == IN_PROCESS]
    sharing_cores = offers[0] if len(offers) > 1 and all(offers) else None
    with (
        sharing_cores(len(offers)) if sharing_cores else nullcontext(),
        request_pools(1, *(each.concurrency for each in identities)) as (common_pool, *own_pools),
    ):
        yield [
            common_pool if identity.location == IN_PROCESS and not sharing_cores else own_pool
            for identity, own_pool in zip(identities, own_pools, strict=True)
        ]


def answers(
    dataset: Dataset,
    runners: Sequence[Runner],
    is_active: Callable[[int], bool] = lambda _index: True,
    sweep: SizeSweep | None = None,
) -> Generator[tuple[Batch, list[PendingAnswer]], None, None]:
    """Yield each batch in order, with each runner's pending answer. A few batches are sent ahead.

    A runner for whose index `is_active` is false is sent nothing, and its answer is empty. Requests
    that are still in flight when the generator is closed are aborted.
    """
    usual = batch_size(runners)
    sweep = sweep or SizeSweep()
    answer_size = AnswerSize(runners)
    most_ahead = _BATCHES_AHEAD + max(runner.identity.concurrency for runner in runners)
    with _pools_for(runners) as pools:
        senders = [
            _Sender(index, runner, pools[index], usual, sweep)
            for index, runner in enumerate(runners)
        ]
        waiting: deque[tuple[Batch, list[PendingAnswer]]] = deque()
        batches = answer_size.split(dataset.batches(sweep.batch_sizes(usual)))
        for number, batch in enumerate(batches):
            pending = [
                sender.submit(number, batch) if is_active(index) else lambda: {}
                for index, sender in enumerate(senders)
            ]
            pending[0] = answer_size.noting(pending[0], len(batch))
            waiting.append((batch, pending))
            batch_bytes = batch.nbytes + len(runners) * len(batch) * answer_size.per_sample
            fit_in_memory = max(1, _MAX_BYTES_IN_FLIGHT // max(batch_bytes, 1))
            while len(waiting) > min(most_ahead, fit_in_memory):
                yield waiting.popleft()
        yield from waiting
