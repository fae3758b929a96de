"""Naming the first layer at which an ONNX file parts from its reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch, rebatch
from triton_parity.core.precision import FP32, INT8, Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime.local import FileRunner, as_served, open_runner
from triton_parity.runtime.onnx import editing, feeds, graph, layers, simulate, sketches
from triton_parity.runtime.onnx.editing import Value
from triton_parity.runtime.onnx.layers import Parting, Sketches
from triton_parity.runtime.simulation.twin import IntegerWeights
from triton_parity.validate import onnx_graph
from triton_parity.validate.measure import int8_file, match_tensors
from triton_parity.validate.tolerance.judged_precision import judged_precision
from triton_parity.validate.tolerance.noise import ceiling

_SAMPLES = 4
# A tensor may have this multiple of its error in the simulation. The same as for an output.
_FLOAT_MARGIN, _INT8_MARGIN = 3, 2
# A kernel may round where the simulation does not. This much is one rounding in FP16.
_LEAST_NOISE = 3e-4
# FP32 kernels that add in another order differ by up to 2e-5 after a deep network.
_FP32_LIMIT = 1e-4


def find(
    reference: Artifact,
    candidate: Artifact,
    worst: Sequence[Batch],
    ordinary: Sequence[Batch],
    named_as: Signature | None = None,
) -> Parting | None:
    """Run both files on the first few `worst` samples, and return where they part, if they do.

    The candidate is an ONNX file. The reference may also be TorchScript. `ordinary` samples give
    the ranges of an INT8 simulation. `named_as` is the samples' signature, if not the reference's.
    Raises ParityError if either cannot run here as a graph.
    """
    original, variant = (
        open_runner(each, "cpu", optimize=False) for each in (reference, candidate)
    )
    own = match_tensors.match(named_as or original.signature, original)
    recorder = _Recorder(as_served(candidate), variant)
    matched = match_tensors.match(original.signature, recorder)
    if not (own.runnable and matched.runnable):
        return None
    worst, ordinary = (_renamed(each, own.input_names) for each in (worst, ordinary))
    limit = min(original.signature.batch_limit, matched.signature.batch_limit)
    batch = next(rebatch(worst, min(limit, _SAMPLES)))
    matched.run(batch.inputs)
    if sum(each.size for each in recorder.feed.values()) > _size(batch):
        batch = batch.cycled(limit)  # The file has a fixed batch size, which was filled up.
        matched.run(batch.inputs)
    model = editing.load(candidate.path)
    actual = sketches.take(model, recorder.feed)

    with files.temporary_folder() as folder:
        source = onnx_graph.of(as_served(reference), batch.inputs, folder, candidate.folder)
        feed = feeds.of(source, batch.inputs)
        expected = sketches.take(editing.load(source.path), feed)
        precision = judged_precision(None, original.identity, variant.identity)
        noise = None
        if precision is not FP32 and graph.read(source.path).precision == FP32.name:
            calibration = [feeds.of(source, each.inputs) for each in rebatch(ordinary, limit)]
            simulated = _simulations(source.path, variant, precision, [feed, *calibration], folder)
            noise = _noise(expected, simulated, feed)
    outputs = [spec.name for spec in matched.outputs.values()]
    return layers.first_parting(model, outputs, actual, expected, _limits(precision, noise))


class _Recorder:
    """Stands in for a file, to learn which arrays its graph is fed for the reference's inputs."""

    def __init__(self, artifact: Artifact, runner: FileRunner) -> None:
        self._artifact = artifact
        self.signature, self.identity = runner.signature, runner.identity
        self.feed: Arrays = {}

    def run(self, inputs: Arrays) -> dict[str, Array]:
        self.feed = feeds.of(self._artifact, inputs)
        return {}


def _renamed(batches: Sequence[Batch], names: Mapping[str, str]) -> list[Batch]:
    return [replace(x, inputs={new: x.inputs[old] for old, new in names.items()}) for x in batches]


def _size(batch: Batch) -> int:
    return sum(each.size for each in batch.inputs.values())


def _simulations(
    source: Path, variant: FileRunner, precision: Precision, samples: list[Arrays], folder: Path
) -> list[Path]:
    """Write the simulations that `compare` also takes this candidate's tolerances from."""
    keep, own = variant.identity.provenance.keep_fp32, int8_file.find(variant.identity)
    weights = own.form.weights if own else IntegerWeights()
    written: list[Path] = []
    for for_cpu in (False, True) if precision is INT8 else (False,):
        file = folder / f"simulation_{len(written)}.onnx"
        simulate.write(source, file, precision, keep, samples, weights=weights, for_cpu=for_cpu)
        written.append(file)
    return written


def _noise(expected: Sketches, simulations: Sequence[Path], feed: Arrays) -> dict[Value, float]:
    errors = [
        layers.rounding_errors(expected, sketches.take(editing.load(file), feed))
        for file in simulations
    ]
    return {value: max(each[value] for each in errors) for value in expected}


def _limits(precision: Precision, noise: dict[Value, float] | None) -> Callable[[Value], float]:
    if precision is FP32:
        return lambda _value: _FP32_LIMIT
    least, most = _LEAST_NOISE * precision.noise_factor, ceiling(precision).rms
    if noise is None:
        return lambda _value: most
    margin = _INT8_MARGIN if precision is INT8 else _FLOAT_MARGIN
    # Inside a model, a tensor may be noisier than any output. But an overflow is never rounding.
    return lambda value: margin * min(max(noise[value], least), 2 * most)
