"""`validate diagnose`: where FP16 breaks a model, and which modules to keep in FP32."""

import logging
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from triton_parity.core import files, masks, output_diff
from triton_parity.core.datasets import batches as samples
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError
from triton_parity.core.precision import (
    FP16,
)
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.runtime.runner import Runner
from triton_parity.validate import runners
from triton_parity.validate.comparison import compare
from triton_parity.validate.measure import metrics
from triton_parity.validate.reports.report import plain
from triton_parity.validate.runners import DataOptions
from triton_parity.validate.tolerance import estimate

if TYPE_CHECKING:
    from triton_parity.runtime.simulation.per_op_errors import Reading

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CAVEAT = (
    "This is FP16 simulated as rounding. TensorRT fuses layers and may round differently, "
    "so compare the engine too."
)
_DEFAULT_SAMPLES, _DEFAULT_BYTES = 1000, 64 << 20
_WATCHED_ELEMENTS = 200_000
_MOST_ROUNDS = 24
# An operator whose result is this far off has broken; rounding gives about 0.1%.
_BROKEN = 0.02


@dataclass(frozen=True)
class ModuleReading:
    """A module's own operators. `module` is empty for the model's own forward().

    `headroom` is 65504 over the largest FP32 value, so below 1 it overflows. `underflow` is the
    share of values that round to zero. `error` is relative, and `growth` the most that one of its
    operators adds to it, as a factor.
    """

    module: str
    peak: float
    headroom: float
    underflow: float
    error: float
    growth: float


@dataclass(frozen=True)
class Diagnosis:
    """`keep_fp32` makes `compare` pass. It is empty if FP16 is sound, and None if no set was
    found."""

    model: str
    samples: int
    generated_data: bool
    modules: tuple[ModuleReading, ...]
    keep_fp32: tuple[str, ...] | None
    first_broken: str | None
    commands: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **plain(self), "caveat": CAVEAT}


class _Bench:
    """One model and its data, on which sets of kept modules are tried."""

    def __init__(self, artifact: Artifact, reference: Runner, batches: list[Batch]) -> None:
        self.artifact, self.reference, self.batches = artifact, reference, batches
        answers = [reference.run(batch.inputs) for batch in batches]
        twin = self.twin(())
        worst = metrics.Worst[Batch]()
        self._peaks = {
            name: max(masks.peak(a[name]) for a in answers)
            for name, v in answers[0].items()
            if v.dtype.kind == "f"
        }
        if not all(np.isfinite(each[name]).all() for each in answers for name in self._peaks):
            raise InputError(
                f"{artifact} gives NaN or infinity in FP32 already.",
                "Check the data and its weights.",
            )
        for batch, expected in zip(batches, answers, strict=True):
            found = twin.run(batch.inputs)
            for name, peak in self._peaks.items():
                if found[name].shape == expected[name].shape:
                    gaps = metrics.largest(output_diff.errors(expected[name], found[name]))
                    worst.offer(gaps / (peak or 1), lambda row, batch=batch: batch.take([row]))  # type: ignore[misc]
        # Watching keeps every operator's result, so it takes the worst samples and a few more.
        elements = sum(array[0].size for array in batches[0].inputs.values())
        size = max(1, min(reference.signature.batch_limit, _WATCHED_ELEMENTS // 4 // elements))
        usual = list(samples.rebatch(batches[: 64 // len(batches[0]) + 1], size))
        self.watched = [
            *samples.rebatch(worst.items, size),
            *usual[: max(4, _WATCHED_ELEMENTS // elements // size)],
        ]
        self._expected = [reference.run(batch.inputs) for batch in self.watched]

    def twin(self, keep: Sequence[str]) -> Runner:
        from triton_parity.runtime.local import open_runner
        from triton_parity.runtime.simulation import simulate

        manifest = Manifest("twin", self.artifact.signature, "fp16", keep_fp32=tuple(keep))
        return open_runner(
            replace(self.artifact, manifest=manifest),
            "cpu",
            instead=simulate.build(self.artifact.path, keep),
            optimize=False,
        )

    def watch(self, keep: Sequence[str]) -> "list[Reading]":
        from triton_parity.core.triton import libtorch_rules
        from triton_parity.runtime.jit import script_io
        from triton_parity.runtime.simulation import per_op_errors

        probe, specs = (
            per_op_errors.Probe(self.artifact.path, keep),
            self.reference.signature.inputs,
        )
        order = libtorch_rules.input_positions(
            self.artifact.config, script_io.arguments(script_io.load(self.artifact.path))
        )
        ordered = [specs[order.index(at)] for at in range(len(specs))]
        for batch in self.watched:
            arrays = (
                batch.inputs[s.name] if s.batch_axis else batch.inputs[s.name][0] for s in ordered
            )
            probe.add([script_io.to_torch(array) for array in arrays])
        return [reading for reading in probe.readings if reading.values or reading.error]

    def looks_sound(self, keep: Sequence[str]) -> bool:
        """The ceilings of `compare`, on the watched samples alone."""
        twin = self.twin(keep)
        found = [twin.run(batch.inputs) for batch in self.watched]
        for name, peak in self._peaks.items():
            pairs = [
                (one[name], other[name]) for one, other in zip(self._expected, found, strict=True)
            ]
            if any(one.shape != other.shape for one, other in pairs):
                return False
            errors = [output_diff.errors(*pair) for pair in pairs]
            if max(metrics.largest(each).max() for each in errors) > estimate.SAMPLE_CEILING * peak:
                return False
            scale = sum(metrics.mean_square(masks.unmasked(one)).sum() for one, _ in pairs)
            if (
                sum(metrics.mean_square(each).sum() for each in errors)
                > estimate.CEILING**2 * scale
            ):
                return False
        return True

    def passes(self, keep: Sequence[str]) -> bool:
        """The real `compare`, on all the data. Its worst samples are watched from then on."""
        options = DataOptions(preprocessed=True)
        report = compare(
            self.reference,
            [self.twin(keep)],
            data=[b.inputs for b in self.batches],
            data_options=options,
        )
        for each in () if report.passed else report.candidates[0].evidence.worst:
            self.watched.append(each.sample)
            self._expected.append(each.expected)
        return report.passed


def _growths(readings: "Sequence[Reading]") -> list[float]:
    found, before = [], estimate.ONE_ROUNDING / 2
    for reading in readings:
        found.append(reading.error / before if math.isfinite(before) else 1)
        before = max(reading.error, estimate.ONE_ROUNDING / 2)
    return found


def _suspects(readings: "Sequence[Reading]") -> "list[Reading]":
    """The FP16 operators that break, in order; after them, those where the error grows the most."""
    ranked = sorted(zip(_growths(readings), readings, strict=True), key=lambda pair: -pair[0])
    ordered = [r for r in readings if r.error > _BROKEN] + [reading for _, reading in ranked]
    return [reading for reading in ordered if reading.precision == "fp16"]


def _merge(keep: Sequence[str]) -> list[str]:
    return [name for name in keep if not any(name.startswith(f"{other}.") for other in keep)]


def _shrink(bench: _Bench, keep: list[str], modules: Sequence[str]) -> list[str]:
    for name in keep[::-1]:
        if bench.looks_sound(rest := [other for other in keep if other != name]):
            keep = rest
    # Several layers of one block are named by the block.
    leaves = [name for name in keep if not any(other.startswith(f"{name}.") for other in modules)]
    blocks = Counter(name.rpartition(".")[0] for name in leaves)
    return _merge([*keep, *(block for block, count in blocks.items() if block and count > 1)])


def _search(bench: _Bench, readings: "list[Reading]") -> tuple[str, ...] | None:
    keep: list[str] = []
    modules = [reading.module for reading in readings]
    for _ in range(_MOST_ROUNDS):
        if bench.looks_sound(keep):
            for chosen in dict.fromkeys((tuple(_shrink(bench, keep, modules)), tuple(keep))):
                if bench.passes(chosen):
                    return chosen
            readings = bench.watch(keep)
        suspect = next((each for each in _suspects(readings) if each.module), None)
        if suspect is None:
            return None
        keep = _merge([*keep, suspect.module])
        log.info("Trying with %s in FP32.", ", ".join(keep))
        readings = bench.watch(keep)
        # What breaks in the model's own forward() stays broken, whatever else is kept.
        if any(not r.module and r.peak > FP16.max and r.precision == "fp16" for r in readings):
            return None
    return None


def _by_module(readings: "Sequence[Reading]") -> tuple[ModuleReading, ...]:
    first = {reading.module: at for at, reading in reversed(list(enumerate(readings)))}
    pairs = sorted(zip(readings, _growths(readings), strict=True), key=lambda p: first[p[0].module])
    found = []
    for module, group in groupby(pairs, key=lambda pair: pair[0].module):
        own, growths = zip(*group, strict=True)
        peak = max(reading.peak for reading in own)
        underflow = max(reading.vanished / max(reading.values, 1) for reading in own)
        error = max(reading.error for reading in own)
        found.append(
            ModuleReading(
                module, peak, FP16.max / peak if peak else math.inf, underflow, error, max(growths)
            )
        )
    return tuple(found)


def diagnose(
    model: str = "pt",
    *,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    repo: files.StrPath = repository.DEFAULT,
) -> Diagnosis:
    """Run FP32 and FP16 side by side, in process. For a variant, its parent is diagnosed."""
    store = Repository(repo)
    artifact = store.get(model)
    while artifact.manifest and artifact.manifest.parent:
        artifact = store.get(f"{artifact.manifest.parent.name}:{artifact.manifest.parent.version}")
    from triton_parity.runtime.local import open_runner

    reference = open_runner(artifact, "cpu", optimize=False)
    wanted = replace(runners.wanted_by([reference], data_options or DataOptions()), labelled=False)
    limit = wanted.limit or (None if data is None else _DEFAULT_SAMPLES)
    dataset = open_data(data, replace(wanted, limit=limit))
    batches: list[Batch] = []
    held = 0
    for batch in dataset.batches(min(reference.signature.batch_limit, 64)):
        batches.append(batch)
        if (held := held + batch.nbytes) > _DEFAULT_BYTES and wanted.limit is None:
            break
    if not batches:
        raise InputError("The data hold no samples.")
    bench = _Bench(artifact, reference, batches)
    readings = bench.watch(())
    keep = _search(bench, readings)
    broken = next((r for r in readings if r.error > _BROKEN), None) if keep != () else None
    options = (
        ["--precision", "fp32"]
        if keep is None
        else [w for name in keep for w in ("--keep-fp32", name)]
    )
    options += ["--from", artifact.name] * (artifact.name != "pt")
    options += ["--repo", str(repo)] * (str(repo) != repository.DEFAULT)
    return Diagnosis(
        str(artifact),
        sum(map(len, batches)),
        dataset.generated,
        _by_module(readings),
        keep,
        f"{broken.operator} in {broken.module or 'forward()'}" if broken else None,
        tuple(
            shlex.join(["convert", verb, *options])
            for verb in ("trt", "fp16")[: 1 + (keep is not None)]
        ),
    )
