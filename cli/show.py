"""Results, as the terminal shows them."""

import math
from collections.abc import Sequence

from triton_parity.cli import console
from triton_parity.validate import Diagnosis, Finding, Report
from triton_parity.validate.diagnosis import CAVEAT
from triton_parity.validate.profiling import ModelProfile
from triton_parity.validate.reports.render import percent
from triton_parity.validate.reports.report import CandidateResult
from triton_parity.validate.selection import Selection

_MODULES_SHOWN = 12


def report(found: Report, *, brief: bool = False) -> None:
    """`brief` leaves out the checks that passed."""
    for candidate in found.candidates:
        _candidate(found, candidate, brief)
    reference = found.reference
    rows = [(reference.title, reference.description, percent(reference.top1), "", "reference")]
    for each in found.candidates:
        speedup = f"{each.speedup:.2f}x" if each.speedup else "-"
        rows.append(
            (each.title, each.description, percent(each.top1), speedup, each.verdict.upper())
        )
    console.table(("Model", "What it is", "Top-1", "Speed-up", "Verdict"), rows)
    console.say()
    for warning in found.warnings:
        console.say("Warning:", warning)
    console.say(
        found.verdict.upper(),
        f"on {found.samples:,} sample{'s' * (found.samples > 1)} of {found.data.description}, "
        f"{found.candidates[0].location}, in {found.seconds:.1f} s",
    )


def _candidate(found: Report, candidate: CandidateResult, brief: bool) -> None:
    checks = [check for check in candidate.checks if check.failed or not brief]
    several = len({check.output for check in candidate.checks if check.output}) > 1
    console.say(
        f"{candidate.title} against {found.reference.title}, "
        f"judged as {candidate.precision.upper()}:",
        candidate.verdict.upper(),
    )
    if checks:
        console.table(
            ("Check", "Output", "Result", "Value", "Limit", "Detail"),
            (
                (
                    c.name,
                    several * (c.output or ""),
                    "FAIL" if c.failed else c.status.replace("not applicable", "n/a"),
                    c.value_text,
                    c.limit_text,
                    c.remark,
                )
                for c in checks
            ),
        )
    for output, source in candidate.limits.items():
        console.say(f"Limits{f' of {output}' * several} come from {source}.")
    for cause in candidate.causes:
        console.say("Likely cause:", cause)
    for hop in candidate.hops:
        console.say(f"  {hop.step}:", hop.status, *[f"({hop.detail})"] * bool(hop.detail))
    if candidate.would_pass:
        console.say("It would pass with:", candidate.would_pass_flags)
    for warning in candidate.warnings:
        console.say("Warning:", warning)
    console.say()


def findings(found: Sequence[Finding]) -> None:
    for each in found:
        console.say(f"{each.model}:", each.severity, f"[{each.rule}] {each.message}.")
        if each.fix:
            console.say(f"  {each.fix}")
    errors = sum(each.severity == "error" for each in found)
    console.say(f"{errors} error(s), {len(found) - errors} warning(s).")


def diagnosis(found: Diagnosis) -> None:
    """The modules that stand out in any respect, in the order in which they run."""
    modules = found.modules
    notable = {m for m in modules if m.module in (found.keep_fp32 or ())}
    notable |= {*sorted(modules, key=lambda m: m.headroom)[: _MODULES_SHOWN // 2]}
    notable |= {*sorted(modules, key=lambda m: -m.growth)[: _MODULES_SHOWN // 3]}
    notable |= {m for m in sorted(modules, key=lambda m: -m.underflow)[:3] if m.underflow}
    console.say(
        f"{found.model} in FP16, on {found.samples:,} samples; "
        f"{len(notable)} of {len(modules)} modules:"
    )
    console.table(
        ("Module", "Largest value", "Headroom to 65504", "Underflow", "Error", "Growth"),
        (
            (
                m.module or "forward()",
                f"{m.peak:.4g}",
                f"{m.headroom:,.0f}x"
                if m.headroom >= 10
                else f"{m.headroom:.2g}x" + " OVERFLOWS" * (m.headroom < 1),
                f"{m.underflow:.2%}",
                f"{m.error:.2%}" if math.isfinite(m.error) else "not finite",
                f"{m.growth:,.1f}x" if math.isfinite(m.growth) else "-",
            )
            for m in modules
            if m in notable
        ),
    )
    console.say()
    if found.first_broken:
        console.say(f"FP16 first breaks at {found.first_broken}.")
    if found.keep_fp32 is None:
        console.say(
            "No set of modules was found that makes `compare` pass. An operator of the model's own "
            "forward() cannot be kept: move it into a module, or put .float() before it. "
            "Or build in FP32:"
        )
    elif found.keep_fp32:
        console.say(f"With {', '.join(found.keep_fp32)} kept in FP32, `compare` passes:")
    else:
        console.say("FP16 is sound on these data, with nothing kept in FP32:")
    for command in found.commands:
        console.say(f"  {command}")
    if found.generated_data:
        console.say(
            "Warning:", "These were random inputs; real ones can overflow elsewhere. Pass --data."
        )
    console.say(CAVEAT)


def profiles(found: Sequence[ModelProfile]) -> None:
    def ms(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f}"

    console.table(
        ("Model", "Batch", "Clients", "Samples/s", "p50", "p95", "p99", "Queue", "Compute", "Note"),
        (
            (
                *(each.model.title, p.batch_size, p.concurrency, f"{p.throughput:,.0f}"),
                *map(ms, (p.p50_ms, p.p95_ms, p.p99_ms, p.queue_ms, p.compute_ms)),
                ", ".join(
                    ["not stable"] * (not p.stable)
                    + ["the client is the bottleneck"] * p.client_bound
                ),
            )
            for each in found
            for p in each.points
        ),
    )
    console.say(
        "Times are in ms. Queue and compute are means for a request, from Triton's statistics."
    )
    for each in found:
        console.say(f"{each.model.title}: {each.model.description}, device {each.model.device}")


def selection(found: Selection) -> None:
    console.table(
        ("Model", "What it is", "Best samples/s", "Least p50 ms", "Note"),
        (
            (
                each.artifact,
                each.artifact.manifest.description if each.artifact.manifest else "no manifest",
                "-" if each.throughput is None else f"{each.throughput:,.0f}",
                "-" if each.latency_ms is None else f"{each.latency_ms:.1f}",
                each.excluded or "",
            )
            for each in found.contenders
        ),
    )
    console.say(f"Selected {found.winner}, by {found.strategy}.")
