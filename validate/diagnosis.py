"""`validate diagnose`: where a variant parts from its model, and what to keep in FP32."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec, rebatch
from triton_parity.core.datasets.readers import Data, open_data, require_data
from triton_parity.core.errors import InputError, ParityError, listing
from triton_parity.core.precision import FP16, FP32, INT8
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.runtime import formats
from triton_parity.runtime.onnx import int8_plan, quantize
from triton_parity.runtime.onnx.layers import Parting
from triton_parity.runtime.runner import Provenance
from triton_parity.validate import (
    data_flags,
    first_layer,
    int8_search,
    keep_fp32_search,
    next_commands,
)
from triton_parity.validate.int8_search import LayerReading
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.reports.report import plain

if TYPE_CHECKING:
    from triton_parity.runtime.simulation.per_op_errors import OperatorError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PRECISIONS = (FP16.name, INT8.name)
CAVEAT = (
    "These results come from the simulated FP16 model. TensorRT fuses layers and may round "
    "differently, so compare the engine too."
)
_ONNX_CAVEAT = (
    "These results come from ONNX Runtime on this CPU, and from these samples. Compare the served "
    "model too, on other samples."
)
# The data are held in memory. Without --limit, reading stops at either of these.
_DEFAULT_SAMPLES = 1000
_DEFAULT_BYTES = 64 << 20
_MAX_BATCH_SIZE = 64


@dataclass(frozen=True)
class ModuleReading:
    """How one module's own operators fare in simulated FP16."""

    module: str  # Its path. Empty for the model's own forward().
    peak: float  # The largest value that it computes in FP32.
    headroom: float  # The largest FP16 number divided by `peak`. Below 1, it overflows.
    underflow: float  # The fraction of its values that round to zero.
    error: float  # Its largest error, relative to the FP32 result.
    growth: float  # The largest factor by which one of its operators increases the error.


@dataclass(frozen=True)
class FileComparison:
    """How an ONNX file fares against its reference.

    Attributes:
        reference: The trusted model's `NAME:VERSION`.
        candidate: The file's.
        failed_checks: The checks of `compare` that it fails. Empty if the two match.
        causes: The likely causes that `compare` names.
        parting: If it fails, the first layer at which they part, where one was found.
    """

    reference: str
    candidate: str
    failed_checks: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    parting: Parting | None = None


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
        model: The `NAME:VERSION` that was diagnosed.
        samples: How many samples were run.
        generated_data: Whether they were random inputs.
        modules: For FP16, one reading for each module, in the order of execution.
        keep_fp32: The modules to keep in FP32 so that `compare` passes. Empty if none has to be,
            and None if no such set was found.
        first_broken: The first operator that FP16 breaks, if any.
        commands: The `convert` commands to run next.
        precision: The precision that was searched: "fp16", "int8", or None for an FP32 file.
        layers: For INT8, one reading for each layer, in the order of execution.
        compared: For an ONNX variant, or two models, how the two files compare.
    """

    model: str
    samples: int
    generated_data: bool
    modules: tuple[ModuleReading, ...]
    keep_fp32: tuple[str, ...] | None
    first_broken: str | None
    commands: tuple[str, ...]
    precision: str | None = FP16.name
    layers: tuple[LayerReading, ...] = ()
    compared: FileComparison | None = None

    @property
    def caveat(self) -> str:
        """What these results do not show."""
        return CAVEAT if self.precision == FP16.name else _ONNX_CAVEAT

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **plain(self), "caveat": self.caveat}


def diagnose(
    model: str = "pt",
    candidate: str | None = None,
    *,
    precision: str | None = None,
    target: str | None = None,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    repo: files.StrPath = store.DEFAULT,
) -> Diagnosis:
    """Find the modules that must stay in FP32, and the layer at which an ONNX file goes wrong.

    Everything runs in this process, and no verdict is saved.

    Args:
        model: `NAME` or `NAME:VERSION`. For a variant, the model that it was made from is used.
        candidate: A model to hold against `model`, which is then the reference.
        precision: "fp16" or "int8". By default the variant's, or else "fp16"; for an ONNX file
            that was not made from a model here, "int8".
        target: For INT8, "cpu" or "tensorrt". By default the variant's, or else "cpu".
        data: A path, or an iterable of samples or batches. By default, random inputs. INT8 needs
            real ones.
        data_options: How to read the data. Without a limit, 1,000 samples or 64 MiB are used.
        repo: The model repository.
    """
    require_data(data)
    repository, options = Repository(repo), data_options or DataOptions()
    # The variant comes first, if there is one, and then each model that it was made from.
    lineage = _lineage(repository.get(model))
    if candidate is not None:
        lineage.insert(0, repository.get(candidate))
    precision = _searched_precision(precision, lineage)
    form = _int8_form(target, precision, lineage)
    if data is None and INT8.name in (precision, _precision_of(lineage[0])):
        raise InputError(
            "INT8 cannot be diagnosed on random inputs, whose ranges are not those of real ones.",
            "Pass --data.",
        )
    original = _original(lineage, precision)
    reference = keep_fp32_search.open_unsaved(original)
    data_spec = replace(data_spec_for([reference], options), labelled=False)
    limit = data_spec.limit or (None if data is None else _DEFAULT_SAMPLES)
    dataset = open_data(data, replace(data_spec, limit=limit))
    batch_size = min(reference.signature.batch_limit, _MAX_BATCH_SIZE)
    max_bytes = _DEFAULT_BYTES if data_spec.limit is None else math.inf
    batches = _read_batches(dataset, batch_size, max_bytes)
    dataset.log_notes()

    result = Diagnosis(
        str(original), sum(map(len, batches)), dataset.generated, (), (), None, (), precision
    )
    if len(lineage) > 1 and formats.is_onnx(lineage[0]):
        result = replace(result, compared=_compare_files(lineage[1], lineage[0], batches))
    commands = next_commands.Commands(original, lineage, str(repo))
    if precision == FP16.name:
        trials = keep_fp32_search.Trials(original, reference, batches)
        operators = trials.operator_errors(keep=())
        keep = keep_fp32_search.search(trials, operators)
        return replace(
            result,
            modules=_by_module(operators),
            keep_fp32=keep,
            first_broken=None if keep == () else _first_broken(operators),
            commands=commands.fp16(keep),
        )
    if precision == INT8.name:
        calibration = _calibration(data, data_spec, batches)
        layers, keep = int8_search.search(original, reference, form, calibration, batches)
        words = commands.int8(keep, form, data_flags.words(data, options))
        return replace(result, layers=layers, keep_fp32=keep, commands=words)
    return result


def _lineage(artifact: Artifact) -> list[Artifact]:
    found = [artifact]
    while (manifest := found[-1].manifest) and (parent := manifest.parent):
        made_from = artifact.repo.get(f"{parent.name}:{parent.version}")
        if made_from in found:
            raise InputError(f"The manifests say that {made_from} was made from itself.")
        found.append(made_from)
    return found


def _precision_of(artifact: Artifact) -> str | None:
    return Provenance.of(artifact).precision


def _searched_precision(given: str | None, lineage: Sequence[Artifact]) -> str | None:
    """Return None for an ONNX file that can only be held against its reference."""
    variant, root = lineage[0], lineage[-1]
    if given is not None and given not in PRECISIONS:
        raise InputError(f"--precision must be one of {listing(PRECISIONS)}, not '{given}'.")
    if given == FP16.name and formats.is_onnx(root):
        raise InputError(
            f"{root} is an ONNX file, and the search for FP16 needs the PyTorch model.",
            "Publish that model with `convert trace`, and diagnose it.",
        )
    if given:
        return given
    if len(lineage) == 1:
        return INT8.name if formats.is_onnx(root) else FP16.name
    own = _precision_of(variant)
    if own == INT8.name and _precision_of(root) in (FP32.name, None):
        return own
    if not formats.is_onnx(root):
        return FP16.name if own == FP16.name or not formats.is_onnx(variant) else None
    if not formats.is_onnx(variant):
        raise InputError(
            f"{variant} is not an ONNX file, so its layers cannot be held against those of {root}.",
            f"Run: validate compare {root.name} {variant.name}",
        )
    return None


def _int8_form(
    target: str | None, precision: str | None, lineage: Sequence[Artifact]
) -> int8_plan.Form:
    if target is None:
        stated = (each.manifest.options.get("target") for each in lineage if each.manifest)
        return next((int8_plan.TARGETS[x] for x in stated if x in int8_plan.TARGETS), int8_plan.CPU)
    if precision != INT8.name:
        raise InputError("--target applies only to INT8.", "Pass --precision int8, or drop it.")
    return int8_plan.form_named(target)


def _original(lineage: Sequence[Artifact], precision: str | None) -> Artifact:
    """Return the model that a better variant is made from. INT8 can start from an ONNX file."""
    if precision is None:
        return lineage[1]
    if precision == INT8.name:
        for each in lineage:
            if formats.is_onnx(each) and _precision_of(each) == FP32.name:
                return each
        if (own := _precision_of(lineage[-1])) not in (FP32.name, None):
            raise InputError(
                f"{lineage[-1]} is {str(own).upper()}, and INT8 is made from an FP32 model.",
                f"Name that model first: validate diagnose MODEL {lineage[-1].name}",
            )
    return lineage[-1]


def _calibration(data: Data | None, data_spec: DataSpec, batches: list[Batch]) -> list[Batch]:
    """Return the samples that `convert int8` takes. A limit may spread them over a folder."""
    limit = data_spec.limit or quantize.CALIBRATION_SAMPLES
    if data_spec.limit or data_flags.path_of(data) is None:
        return list(islice(rebatch(batches, 1), limit))
    return list(open_data(data, replace(data_spec, limit=limit)).read())


def _compare_files(original: Artifact, variant: Artifact, batches: list[Batch]) -> FileComparison:
    result = FileComparison(str(original), str(variant))
    reference = keep_fp32_search.open_unsaved(original)
    candidate = keep_fp32_search.open_unsaved(variant)
    (judged,) = keep_fp32_search.compare_unsaved(reference, candidate, batches).candidates
    if judged.verdict == "pass":
        return result
    worst = [each.sample for each in judged.evidence.worst] or batches
    try:
        parting = first_layer.find(original, variant, worst, batches)
    except ParityError as error:
        log.warning("Could not compare the layers: %s", error.message)
        parting = None
    failed = tuple(dict.fromkeys(check.name for check in judged.failed_checks))
    # A cause that only sends the user here says nothing new.
    causes = tuple(each for each in judged.causes if "validate diagnose" not in each)
    return replace(result, failed_checks=failed, causes=causes, parting=parting)


def _read_batches(dataset: Dataset, batch_size: int, max_bytes: float) -> list[Batch]:
    batches, total_bytes = [], 0
    for batch in dataset.batches(batch_size):
        batches.append(batch)
        total_bytes += batch.nbytes
        if total_bytes > max_bytes:
            break
    if not batches:
        raise InputError("The data hold no samples.")
    return batches


def _by_module(operators: "Sequence[OperatorError]") -> tuple[ModuleReading, ...]:
    groups: dict[str, list[tuple[OperatorError, float]]] = {}
    for operator, growth in zip(operators, keep_fp32_search.error_growths(operators), strict=True):
        groups.setdefault(operator.module, []).append((operator, growth))
    readings = []
    for module, group in groups.items():
        peak = max(each.peak for each, _ in group)
        readings.append(
            ModuleReading(
                module,
                peak,
                headroom=FP16.max / peak if peak else math.inf,
                underflow=max(each.vanished / max(each.values, 1) for each, _ in group),
                error=max(each.error for each, _ in group),
                growth=max(growth for _, growth in group),
            )
        )
    return tuple(readings)


def _first_broken(operators: "Sequence[OperatorError]") -> str | None:
    for each in operators:
        if each.error > keep_fp32_search.BROKEN:
            return f"{each.operator} in {each.module or 'forward()'}"
    return None
