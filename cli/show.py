"""Printing each command's result on the terminal."""

import math
from collections import Counter
from collections.abc import Sequence

from triton_parity.cli import console
from triton_parity.convert import Artifact, EngineOptions
from triton_parity.convert.tensorrt.job import ATTENTION_LAYER, MATH_LAYERS, Network
from triton_parity.core.precision import FP16
from triton_parity.validate import Diagnosis, Finding, Report
from triton_parity.validate.diagnosis import CAVEAT
from triton_parity.validate.profiling import ModelProfile
from triton_parity.validate.reports import sample_names
from triton_parity.validate.reports.render import percent
from triton_parity.validate.reports.report import CandidateResult, Check
from triton_parity.validate.reports.retrain_result import RetrainResult
from triton_parity.validate.selection import Selection

# How many of the worst modules `diagnose` shows, for each measure.
_SHOWN_BY_HEADROOM = 6
_SHOWN_BY_GROWTH = 4
_SHOWN_BY_UNDERFLOW = 3
_SHOWN_OF_RETRAIN = 5  # Classes, and samples.
_ROUTES = {
    "export": "the export that `convert trace` stored",
    "converter": "the TorchScript file, through torch's converter",
    "onnx": "the ONNX file, through TensorRT's parser",
}
_STATUS_TEXT = {"pass": "pass", "fail": "FAIL", "not applicable": "n/a"}


def published(artifact: Artifact) -> None:
    assert artifact.manifest is not None
    description, limit = artifact.manifest.description, artifact.signature.max_batch_size
    console.say(f"Published {artifact} in {artifact.folder.parent}: {description}")
    console.say(f"  {artifact.signature},", f"batches of up to {limit}" if limit else "unbatched")
    if route := artifact.manifest.options.get("route"):
        console.say(f"  {route_text(route)}")


def route_text(route: str) -> str:
    return f"Made from {_ROUTES.get(route, route)}."


def layer_counts(counts: dict[str, int]) -> str:
    *others, last = (f"{count} {name.upper()}" for name, count in counts.items())
    return f"{', '.join(others)} and {last}"


def dry_run(network: Network, options: EngineOptions) -> None:
    """Print the layers that `convert trt` would build, and the operators that it would refuse."""
    layers = Counter(
        (layer.module or "forward()", layer.kind.removesuffix("_output"), layer.precision.upper())
        for layer in network.layers
        if layer.kind in (*MATH_LAYERS, ATTENTION_LAYER)
    )
    if layers:
        rows = ((*layer, f"x{count}" if count > 1 else "") for layer, count in layers.items())
        console.table(("Module", "Layer", "Precision", ""), rows)
        console.say()
    if network.engines:
        console.say(f"Convolutions and matrix products: {layer_counts(network.math_layers)}")
        if any(network.attention_layers.values()):
            console.say(f"Fused attention: {layer_counts(network.attention_layers)}")
        for each in network.inputs:
            shapes = f"from {each['min']} to {each['max']}, tuned for {each['opt']}"
            console.say(f"Input: {each['precision'].upper()}, {shapes}")
        console.say(f"Output: {', '.join(each['precision'].upper() for each in network.outputs)}")
    console.say("Batch: min {}, opt {}, max {}".format(*network.batch))
    if network.route:
        console.say(route_text(network.route))
    problem = "TensorRT does not support" if network.exported else "Could not export"
    for operator in network.unsupported:
        console.say(f"{problem} {operator}")
    if network.is_refused(options):
        console.say(network.advice(options))
    elif network.unsupported:
        console.say("These operators would run in PyTorch.")
    console.say("This was a dry run: no engine was run, and nothing was published.")


def report(result: Report, *, all_checks: bool = False) -> None:
    """Print the result of `compare`. Without `all_checks`, passing checks are only counted."""
    for candidate in result.failures_first:
        _candidate(candidate, result, all_checks)
    reference = result.reference
    rows = [(reference.title, reference.description, percent(reference.top1), "", "reference")]
    for each in result.failures_first:
        speedup = f"{each.speedup:.2f}x" if each.speedup else "-"
        verdict = each.verdict.upper()
        rows.append((each.title, each.description, percent(each.top1), speedup, verdict))
    console.table(("Model", "Description", "Top-1", "Speed-up", "Verdict"), rows)
    console.say()
    for warning in result.warnings:
        console.say("Warning:", warning)
    for note in result.data.notes:
        console.say("Note:", note)
    samples = "samples" if result.samples > 1 else "sample"
    console.say(
        result.verdict.upper(),
        f"on {result.samples:,} {samples} of {result.data.description}, "
        f"{result.candidates[0].location}, in {result.seconds:.1f} s",
    )


def _candidate(candidate: CandidateResult, result: Report, all_checks: bool) -> None:
    heading = f"{candidate.title} against {result.reference.title}, {candidate.judged_as}:"
    console.say(heading, candidate.verdict.upper())
    if candidate.summary:
        console.say(candidate.summary)
    if hint := result.retrain_hint(candidate):
        console.say(hint)
    for cause in candidate.causes:
        console.say("Likely cause:", cause)
    for stage in candidate.hops:
        detail = [f"({stage.detail})"] if stage.detail else []
        console.say(f"  {stage.step}:", stage.status, *detail)
    several_outputs = len({check.output for check in candidate.checks if check.output}) > 1
    shown = candidate.failed_checks + (candidate.other_checks if all_checks else ())
    if shown:
        _checks(shown, several_outputs)
    if candidate.quoted_samples:
        console.say("The worst samples:")
        for name in candidate.quoted_samples:
            console.say(f"  {name}")
        console.say()
    if candidate.retrain and candidate.retrain.samples:
        _retrain(candidate.retrain)
    if candidate.other_checks and not all_checks:
        console.say(f"{candidate.other_checks_text}; `compare --all-checks` lists them.")
    for output, source in candidate.limits.items():
        subject = f"Tolerances for {output}" if several_outputs else "Tolerances"
        console.say(f"{subject} come from {source}.")
    if candidate.would_pass:
        console.say("It would pass with:", candidate.would_pass_flags)
    for note in candidate.notes:
        console.say("Note:", note)
    for warning in candidate.warnings:
        console.say("Warning:", warning)
    console.say()


def _retrain(retrain: RetrainResult) -> None:
    """Print the change in accuracy, the classes that lost most, and the first samples lost."""
    console.say(retrain.text)
    worse = [each for each in retrain.classes_by_drop if each.lost > each.gained]
    if worse:
        rows = [
            (each.name, f"{each.samples:,}", percent(each.old_top1), percent(each.new_top1))
            for each in worse[:_SHOWN_OF_RETRAIN]
        ]
        console.say()
        console.table(("Classes that lost most", "Samples", "Old top-1", "New top-1"), rows)
    if shown := retrain.regressions[:_SHOWN_OF_RETRAIN]:
        console.say()
        named = [(sample_names.split(each.sample), each) for each in shown]
        console.table(
            ("From right to wrong", "Label", "Now", "Sample"),
            [(place, each.label, each.predicted, content) for (place, content), each in named],
        )
        if retrain.lost > len(shown):
            console.say(f"These are {len(shown)} of {retrain.lost:,}; --json lists them all.")
        console.say()


def _checks(checks: Sequence[Check], several_outputs: bool) -> None:
    """Print a table of checks, and below it what each of them looks at."""
    rows = []
    for check in checks:
        output = check.output if several_outputs else None
        figures = (check.value_text, check.limit_text, check.remark)
        rows.append((check.name, output or "", _STATUS_TEXT[check.status], *figures))
    console.say()
    console.table(("Check", "Output", "Result", "Value", "Tolerance", "Detail"), rows)
    console.say()
    explained = {check.name: check.explanation for check in checks if check.explanation}
    for name, explanation in explained.items():
        console.say(f"  {name}: {explanation}")
    if explained:
        console.say()


def findings(results: Sequence[Finding]) -> None:
    for each in results:
        console.say(f"{each.model}:", each.severity, f"[{each.rule}] {each.message}.")
        if each.fix:
            console.say(f"  {each.fix}")
    errors = sum(each.severity == "error" for each in results)
    console.say(f"{errors} error(s), {len(results) - errors} warning(s).")


def diagnosis(result: Diagnosis) -> None:
    _worst_modules(result)
    console.say()
    if result.first_broken:
        console.say(f"FP16 first breaks at {result.first_broken}.")
    if result.keep_fp32 is None:
        console.say(
            "Found no set of modules to keep in FP32 that makes `compare` pass. --keep-fp32 cannot "
            "select an operator in the top-level forward(): move the operator into a submodule, "
            "or call .float() before it. Or build in FP32:"
        )
    elif result.keep_fp32:
        console.say(f"With {', '.join(result.keep_fp32)} kept in FP32, `compare` passes:")
    else:
        console.say("FP16 passes on this data, with no module kept in FP32:")
    for command in result.commands:
        console.say(f"  {command}")
    if result.generated_data:
        console.say(
            "Warning:", "The inputs were random; real ones may overflow elsewhere. Pass --data."
        )
    console.say(CAVEAT)


def _worst_modules(result: Diagnosis) -> None:
    """Print the modules kept in FP32 and the worst by each measure, in execution order."""
    modules = result.modules
    shown = {m for m in modules if m.module in (result.keep_fp32 or ())}
    shown.update(sorted(modules, key=lambda m: m.headroom)[:_SHOWN_BY_HEADROOM])
    shown.update(sorted(modules, key=lambda m: -m.growth)[:_SHOWN_BY_GROWTH])
    underflowing = [m for m in modules if m.underflow]
    shown.update(sorted(underflowing, key=lambda m: -m.underflow)[:_SHOWN_BY_UNDERFLOW])
    count = f"{len(shown)} of {len(modules)} modules"
    console.say(f"{result.model} in FP16, on {result.samples:,} samples; showing {count}:")
    rows = [
        (
            m.module or "forward()",
            f"{m.peak:.4g}",
            _headroom_text(m.headroom),
            f"{m.underflow:.2%}",
            f"{m.error:.2%}" if math.isfinite(m.error) else "not finite",
            f"{m.growth:,.1f}x" if math.isfinite(m.growth) else "-",
        )
        for m in modules
        if m in shown
    ]
    headroom = f"Headroom to {FP16.max:g}"
    console.table(("Module", "Largest value", headroom, "Underflow", "Error", "Error growth"), rows)


def _headroom_text(headroom: float) -> str:
    if headroom < 1:
        return f"{headroom:.2g}x OVERFLOWS"
    return f"{headroom:,.0f}x" if headroom >= 10 else f"{headroom:.2g}x"


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def profiles(results: Sequence[ModelProfile]) -> None:
    rows = []
    for profile in results:
        for point in profile.points:
            notes = [] if point.stable else ["not stable"]
            if point.client_bound:
                notes.append("the client is the bottleneck")
            load = (point.batch_size, point.concurrency, f"{point.throughput:,.0f}")
            times = (point.p50_ms, point.p95_ms, point.p99_ms, point.queue_ms, point.compute_ms)
            rows.append((profile.model.title, *load, *map(_milliseconds, times), ", ".join(notes)))
    console.table(
        ("Model", "Batch", "Clients", "Samples/s", "p50", "p95", "p99", "Queue", "Compute", "Note"),
        rows,
    )
    console.say("Times are in ms. Queue and Compute are means per request, as Triton reports them.")
    for each in results:
        console.say(f"{each.model.title}: {each.model.description}, device {each.model.device}")


def selection(result: Selection) -> None:
    rows = [
        (
            each.artifact,
            each.artifact.manifest.description if each.artifact.manifest else "no manifest",
            "-" if each.throughput is None else f"{each.throughput:,.0f}",
            _milliseconds(each.latency_ms),
            each.excluded or "",
        )
        for each in result.contenders
    ]
    console.table(("Model", "Description", "Best samples/s", "Best p50 ms", "Note"), rows)
    console.say(f"Selected {result.winner} (strategy: {result.strategy}).")
