"""`convert add`: publishing an ONNX file or a plan that was made elsewhere, as a variant."""

import logging
import mmap
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from triton_parity.convert import added_signature, publishing, variant_options, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.errors import InputError, listing
from triton_parity.core.precision import FP16, FP32, STORED_PRECISIONS, Precision, coarsest
from triton_parity.core.repository import model_files, store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton.onnx_rules import Interface
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime import local
from triton_parity.runtime.formats import detect
from triton_parity.runtime.formats.format import Format
from triton_parity.runtime.formats.onnx import ONNX
from triton_parity.runtime.formats.tensorrt_plan import PLAN
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import sessions
from triton_parity.runtime.onnx.graph import Graph
from triton_parity.validate import lint
from triton_parity.validate.measure import added_file, match_tensors

log = logging.getLogger(__name__)

# The kinds of file that `convert trace` takes instead.
_FOR_TRACE = ("torchscript", "export", "checkpoint", "safetensors")


def add(
    file: files.StrPath,
    *,
    name: str,
    parent: str = "pt",
    precision: str | None = None,
    tensors: Mapping[str, str] | None = None,
    max_batch_size: int | None = None,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Publish an ONNX file or a TensorRT plan as a variant, with a config written for it.

    The file is copied unchanged, and its answers are not checked: that is for `validate.compare`.

    Args:
        file: The ONNX file, with any external data beside it, or the plan.
        name: The name to publish under.
        parent: The model that it should match, as NAME or NAME:VERSION.
        precision: The precision to judge it by, if the file does not say. A plan does not, and
            counts as "fp16".
        tensors: The parent's name for a tensor, by the file's. By default they are paired by
            name, type, shape and order. A plan is taken to have the parent's names.
        max_batch_size: The batch limit, if it is not the parent's. 0 means no batching.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.
    """
    if max_batch_size is not None and max_batch_size < 0:
        raise InputError(f"--max-batch-size must be 0 or more, not {max_batch_size}.")
    path = model_files.main_file(files.as_path(file, "model file"))
    file_format = _format_of(path)
    target = Target.checked(repo, name, serving, edited_config)
    if file_format is ONNX and not target.repo.names():
        raise InputError(
            f"{target.repo.path} has no model for {path.name} to be a variant of.",
            "Publish the PyTorch model first, with: convert trace SOURCE\n"
            f"If there is none, copy the file to {target.folder / '1' / ONNX.filename}.",
        )
    original = variants.checked_parent(target, parent, allow_cpu_only=True, allow_onnx=True)
    original = local.as_served(original)
    theirs, tensors = variants.call_signature(original), dict(tensors or {})
    if file_format is PLAN:
        signature = added_signature.of_plan(theirs, tensors, max_batch_size)
        judged = _precision_of_plan(precision)
        _warn_of_absent_names(path, signature)
    else:
        graph = graphs.read(path)
        interface = _interface(path, graph)
        signature = added_signature.of_graph(theirs, interface, tensors, max_batch_size)
        judged = _precision_of_graph(graph, precision)
        served = {spec.name for spec in signature.outputs}
        if extra := [each.name for each in interface.outputs if each.name not in served]:
            log.info("It has more outputs than %s. Left out: %s.", original, listing(extra))
    flags = [] if precision is None else ["--precision", precision]
    flags += [word for own, theirs in tensors.items() for word in ("--tensor", f"{own}={theirs}")]
    flags += [] if max_batch_size is None else ["--max-batch-size", str(max_batch_size)]
    manifest = variants.derive_manifest(
        original,
        "added",
        signature,
        precision=judged.name,
        file=file_format.filename,
        options={"flags": flags, "added_from": path.name},
        libraries={},  # This machine's did not make it.
    )
    with publishing.workspace() as folder:
        for copy, source in (model_files.data_files(path) | {manifest.file: path}).items():
            (folder / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / copy)
        artifact = publishing.publish(target, folder / manifest.file, manifest, original)
    _report_differences(original, theirs, signature)
    _warn_of_release(artifact)
    return artifact


def _format_of(path: Path) -> Format:
    kind = detect.kind_of(path)
    for each in (ONNX, PLAN):
        if kind == each.name:
            return each
    hint = "For a PyTorch model, run: convert trace" if kind in _FOR_TRACE else ""
    if kind in ("unknown", "damaged-onnx") and path.suffix == ".onnx":
        hint = "If it is an ONNX file, it is cut short or damaged: copy or export it again."
    message = f"{path} is neither an ONNX file nor a plan: it is {detect.description(kind)}."
    raise InputError(message, hint)


def _interface(path: Path, graph: Graph) -> Interface:
    """Return the shapes that Triton goes by, or the declared ones if the graph needs a GPU."""
    try:
        return sessions.interface(sessions.open_session(path))
    except sessions.NoKernelError:
        return graph.interface


def _precision_of_graph(graph: Graph, given: str | None) -> Precision:
    known = {each.name: each for each in STORED_PRECISIONS}
    if graph.precision not in known:
        if given is None:
            raise InputError(
                f"The graph is in {graph.precision.upper()}, for which no limits can be derived.",
                f"Name the precision to judge it by: --precision {'|'.join(known)}",
            )
        return variant_options.checked_precision(given, STORED_PRECISIONS)
    rounds_inputs = any(each.dtype == "FP16" for each in graph.interface.inputs)
    found = coarsest(known[graph.precision], FP16 if rounds_inputs else FP32)
    if given not in (None, found.name):
        raise InputError(
            f"The graph is in {found}, and --precision says {given}.",
            "Drop --precision. To judge it by other limits, pass that to `validate compare`.",
        )
    log.info("The graph is in %s.", found)
    return found


def _precision_of_plan(given: str | None) -> Precision:
    if given is not None:
        return variant_options.checked_precision(given, STORED_PRECISIONS)
    log.warning(
        "A plan does not say what precision it computes in, so it will be judged as FP16. "
        "--precision names another."
    )
    return FP16


def _warn_of_release(artifact: Artifact) -> None:
    """A file can load here, and be too new for the image that will serve it."""
    release = variant_options.target_release()
    for finding in lint(artifact.folder.parent, run=False, release=release.tag):
        if finding.rule in ("release", "engine"):
            log.warning("%s: %s. NGC_TAG names the release.", artifact, finding.message)


def _warn_of_absent_names(plan: Path, signature: Signature) -> None:
    """A plan holds its tensors' names as plain text, though in no documented place."""
    names = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        absent = [name for name in names if raw.find(name.encode()) < 0]
    if absent:
        log.warning(
            "The plan does not seem to have %s, and Triton binds a plan's tensors by name. "
            "Give its own names with --tensor FILE_NAME=PARENT_NAME.",
            listing(f"'{name}'" for name in absent),
        )


def _parent_with(parent: Artifact, outputs: Sequence[tuple[TensorSpec, TensorSpec]]) -> str:
    """Say how to get a parent that has only the paired outputs."""
    manifest = parent.manifest
    if manifest is None or manifest.parent:
        return "trace a parent with an --output for each."
    names = [spec.name for spec in parent.signature.outputs]
    # --output goes by the source's names, and a pick of `output__N` is numbered anew.
    in_source = dict(zip(names, manifest.options.get("outputs", names), strict=False))
    flags = [word for spec, _ in outputs for word in ("--output", in_source[spec.name])]
    return f"run the `convert trace` of {parent.name} again with: {shlex.join(flags)}"


def _report_differences(parent: Artifact, theirs: Signature, own: Signature) -> None:
    """Say how the tensors were paired, and what clients or a comparison will run into."""
    inputs = match_tensors.pair(theirs.inputs, own.inputs)
    outputs = match_tensors.pair(theirs.outputs, own.outputs)
    pairs = (*inputs, *outputs)
    if renamed := [f"{ours.name}={spec.name}" for spec, ours in pairs if ours.name != spec.name]:
        log.info(
            "Its tensors stand for %s's as: %s. --tensor changes that.", parent, listing(renamed)
        )
    called = added_file.as_called(own, inputs, outputs)
    if problems := match_tensors.differences(theirs, called):
        fix = ""
        if len(outputs) < len(theirs.outputs):
            fix = f" To compare only its outputs, {_parent_with(parent, outputs)}"
        log.warning("It will fail `validate compare`: %s.%s", "; ".join(problems), fix)
        return
    if retyped := [
        f"{ours.name} is {ours.dtype}" for spec, ours in pairs if ours.dtype != spec.dtype
    ]:
        log.warning("Its clients need other types than %s's: %s.", parent, listing(retyped))
    if theirs.max_batch_size and not own.max_batch_size:
        log.warning("It is served unbatched: each request has a batch of %d.", called.batch_limit)
    for spec, ours in match_tensors.pair(theirs.inputs, called.inputs):
        if ours.shape.count(-1) < spec.shape.count(-1):
            log.warning("It takes only %s, so compare it on --data of that size.", ours)
