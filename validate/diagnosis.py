"""`validate diagnose`: where FP16 breaks a model, and which modules to keep in FP32."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError
from triton_parity.core.precision import FP16, FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import KINDS
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.validate import keep_fp32_search
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.reports.report import plain

if TYPE_CHECKING:
    from triton_parity.runtime.simulation.per_op_errors import OperatorError

FORMAT_VERSION = 1
CAVEAT = (
    "These results come from the simulated FP16 model. TensorRT fuses layers and may round "
    "differently, so compare the engine too."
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
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
        model: The `NAME:VERSION` that was diagnosed.
        samples: How many samples were run.
        generated_data: Whether they were random inputs.
        modules: One reading for each module, in the order of execution.
        keep_fp32: The modules to keep in FP32 so that `compare` passes. Empty if FP16 is sound as
            it is, and None if no such set was found.
        first_broken: The first operator that FP16 breaks, if any.
        commands: The `convert` commands to run next.
    """

    model: str
    samples: int
    generated_data: bool
    modules: tuple[ModuleReading, ...]
    keep_fp32: tuple[str, ...] | None
    first_broken: str | None
    commands: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **plain(self), "caveat": CAVEAT}


def diagnose(
    model: str = "pt",
    *,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    repo: files.StrPath = store.DEFAULT,
) -> Diagnosis:
    """Find the modules that must stay in FP32, by simulating FP16 in this process.

    Args:
        model: `NAME` or `NAME:VERSION`. For a variant, the model that it was made from is used.
        data: A path, or an iterable of samples or batches. By default, random inputs.
        data_options: How to read the data. Without a limit, 1,000 samples or 64 MiB are used.
        repo: The model repository.
    """
    repository = Repository(repo)
    artifact = repository.get(model)
    while artifact.manifest and (parent := artifact.manifest.parent):
        artifact = repository.get(f"{parent.name}:{parent.version}")
    from triton_parity.runtime.local import open_runner

    reference = open_runner(artifact, "cpu", optimize=False)
    data_spec = replace(data_spec_for([reference], data_options or DataOptions()), labelled=False)
    limit = data_spec.limit or (None if data is None else _DEFAULT_SAMPLES)
    dataset = open_data(data, replace(data_spec, limit=limit))
    batch_size = min(reference.signature.batch_limit, _MAX_BATCH_SIZE)
    max_bytes = _DEFAULT_BYTES if data_spec.limit is None else math.inf
    batches = _read_batches(dataset, batch_size, max_bytes)

    trials = keep_fp32_search.Trials(artifact, reference, batches)
    operators = trials.operator_errors(keep=())
    keep = keep_fp32_search.search(trials, operators)
    return Diagnosis(
        model=str(artifact),
        samples=sum(map(len, batches)),
        generated_data=dataset.generated,
        modules=_by_module(operators),
        keep_fp32=keep,
        first_broken=None if keep == () else _first_broken(operators),
        commands=_commands(artifact, keep, str(repo)),
    )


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


def _commands(original: Artifact, keep: Sequence[str] | None, repo: str) -> tuple[str, ...]:
    if keep is None:
        verbs, options = ["trt"], ["--precision", FP32.name]
    else:
        verbs = ["trt", "fp16"]
        options = [word for module in keep for word in ("--keep-fp32", module)]
    if original.name != "pt":
        options += ["--from", original.name]
    if repo != store.DEFAULT:
        options += ["--repo", repo]
    return tuple(
        shlex.join(["convert", verb, *options, *_name_option(original, verb)]) for verb in verbs
    )


def _name_option(original: Artifact, verb: str) -> list[str]:
    """Name the variant to make. The default names belong to the variants of `pt`."""
    if original.name == "pt":
        return []
    for variant in original.repo.variants_of(original.name):
        if variant.manifest and KINDS[variant.manifest.kind].command == verb:
            return ["--name", variant.name]
    return ["--name", f"{original.name}_{verb}"]
