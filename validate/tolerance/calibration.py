"""Running the reference's twins beside the comparison, to learn each output's noise."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from triton_parity.core import output_diff
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ParityError
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import IN_PROCESS, Identity, Runner
from triton_parity.validate import golden
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.data_pass import Measurements, Side
from triton_parity.validate.tolerance import estimate, simulated_errors
from triton_parity.validate.tolerance.cache import CachedRounding
from triton_parity.validate.tolerance.estimate import Noise
from triton_parity.validate.tolerance.simulated_errors import Rounded, Rounding

Keep = tuple[str, ...]


def kept_in_fp32(candidate: Identity) -> Keep:
    return candidate.manifest.keep_fp32 if candidate.manifest else ()


def rounding_of(reference: Runner, keep: Keep = ()) -> Rounding | str:
    """The reference's twins, or why there are none."""
    if isinstance(reference, golden.Recording):
        return reference.rounding if reference.twins else "the golden file holds no twin"
    artifact: Artifact | None = reference.identity.artifact
    if artifact is None:
        return "the reference's file is not at hand"
    manifest = artifact.manifest
    if manifest and manifest.kind == "tensorrt":
        return "the reference is an engine"
    if artifact.signature.inputs != reference.signature.inputs or (
        artifact.signature.outputs != reference.signature.outputs
    ):
        return "the reference's local file has another signature"
    if not artifact.path.is_file():
        return "the reference's file is not at hand"
    served = reference.identity.location != IN_PROCESS
    return CachedRounding(
        artifact, keep, lambda: simulated_errors.twins_of(artifact, keep, beside_server=served)
    )


class Calibration:
    """Works in one thread of its own, so that loading torch overlaps the server's work."""

    def __init__(self, reference: Runner, candidates: Iterable[Identity]) -> None:
        self._pool = ThreadPoolExecutor(1)
        keeps = dict.fromkeys(map(kept_in_fp32, candidates))
        self._twins = {keep: self._pool.submit(rounding_of, reference, keep) for keep in keeps}
        self._first: dict[Keep, Future[list[Rounded] | str]] = {}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, first: Sequence[Batch]) -> None:
        self._first = {keep: self._pool.submit(self.run, keep, first) for keep in self._twins}

    def run(self, keep: Keep, batches: Sequence[Batch]) -> list[Rounded] | str:
        twins = self._twins[keep].result()
        try:
            return twins if isinstance(twins, str) else [twins(batch.inputs) for batch in batches]
        except ParityError as error:
            return f"no twin can be made ({error.message})"

    def noises(self, side: Side, found: Measurements, precision: str) -> dict[str, Noise]:
        keep, worst = kept_in_fp32(side.model.identity), side.worst
        first = self._first[keep].result()
        hard = first if isinstance(first, str) else self.run(keep, [each.sample for each in worst])
        noises = {}
        for name, tally in side.tallies.items():
            if isinstance(first, str) or isinstance(hard, str):
                measured = estimate.by_rule(tally, str(hard))
            else:
                usual = estimate.twin_samples(
                    list(zip(found.first_answers, first, strict=True)), name
                )
                runs = list(zip((each.expected for each in worst), hard, strict=True))
                measured = estimate.estimate(
                    tally, usual, estimate.twin_samples(runs, name) or [[]] * len(usual)
                )
            # An output that is stored in FP16 has that rounding, whatever computed it.
            coarse = found.first_answers[0][name].dtype.name == "float16"
            factor = estimate.PRECISIONS[precision]
            noises[name] = measured.scaled(max(1, factor) if coarse else factor)
        return noises

    def entries(self, batches: Sequence[tuple[Batch, dict[str, Array]]]) -> list[golden.Entry]:
        """Batches with their answers, and the twins' errors where there are twins."""
        runs = self.run(next(iter(self._twins)), [batch for batch, _ in batches])
        if isinstance(runs, str) or not all(map(_same_model, batches, runs)):
            return [golden.Entry(batch, answer, []) for batch, answer in batches]
        errors = [run.errors for run in runs]
        return [golden.Entry(b, answer, e) for (b, answer), e in zip(batches, errors, strict=True)]


def _same_model(recorded: tuple[Batch, dict[str, Array]], run: Rounded) -> bool:
    """Whether the local file that the twins come from gives the recorded answers."""
    for name, values in recorded[1].items():
        if values.shape != run.base[name].shape:
            return False
        if values.dtype.kind == "f":
            drift = metrics.mean_square(output_diff.errors(values, run.base[name])).sum()
            if drift > estimate.CEILING**2 * metrics.mean_square(values).sum():
                return False
    return True
