"""Plots, as PNG: a comparison's errors and probabilities, a diagnosis, and profiles."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from triton_parity.core import thread_warnings
from triton_parity.core.precision import FP16
from triton_parity.core.signature import Array

if TYPE_CHECKING:
    from triton_parity.validate.diagnosis import Diagnosis
    from triton_parity.validate.profiling import ModelProfile

BLUE = "#3b6fb6"
ORANGE = "#e08a1e"
RED = "#c0392b"
# For users' names, in which matplotlib would read `$` as the start of a formula.
_PLAIN: dict[str, Any] = {"parse_math": False}
_NOTE = {"textcoords": "offset points", "fontsize": 8}


def _figure(width: float, height: float, rows: int = 1, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=110, layout="constrained")
    axes = figure.subplots(rows, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    with thread_warnings.ignored():  # It warns of each glyph that the font lacks.
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def errors(largest: Array, limit: float) -> bytes:
    """Plot a histogram of each sample's largest error, with the tolerance as a line."""
    figure, (axes,) = _figure(5.2, 3)
    # A logarithmic axis has no place for 0 or infinity, so those are counted in the title.
    shown = largest[np.isfinite(largest) & (largest > 0)]
    line = limit or 1e-9
    bins = np.geomspace(shown.min(initial=line) / 2, shown.max(initial=line) * 2, 50)
    axes.hist(shown, bins, color=BLUE, log=len(shown) > 0)
    axes.axvline(line, color=RED, label=f"tolerance {limit:.3g}")
    left_out = {"identical": (largest == 0).sum(), "not finite": (~np.isfinite(largest)).sum()}
    title = ", ".join(f"{count} {what}" for what, count in left_out.items() if count)
    axes.set_title(title, fontsize=9)
    axes.set(xscale="log", xlabel="largest error of a sample", ylabel="samples")
    axes.legend(frameon=False)
    return _png(figure)


def softmaxes(
    expected: Array, actual: Array, classes: Sequence[str], titles: tuple[str, str]
) -> bytes:
    """Plot both models' probabilities for one sample's eight likeliest classes."""
    figure, (axes,) = _figure(5.2, 3)
    both = np.nan_to_num(np.stack([expected, actual]))
    top = np.argsort(-both.max(0), kind="stable")[:8]
    positions = np.arange(len(top))
    bars = [
        axes.barh(positions - 0.2, both[0, top], 0.4, color=BLUE),
        axes.barh(positions + 0.2, both[1, top], 0.4, color=ORANGE),
    ]
    has_names = len(classes) == len(actual)
    names = [classes[index][:24] if has_names else str(index) for index in top]
    axes.set_yticks(positions, names, **_PLAIN)
    axes.invert_yaxis()
    is_finite = np.isfinite(actual).all()
    axes.set_xlabel("probability" if is_finite else "probability (the candidate's are NaN)")
    axes.legend(bars, titles, frameon=False, loc="lower right")
    return _png(figure)


def diagnosis(result: "Diagnosis") -> bytes:
    """Plot each module's largest value, underflow and error."""
    modules = result.modules
    width = max(8, min(len(modules) * 0.25, 24))
    figure, (peak_axes, underflow_axes, error_axes) = _figure(width, 7.5, rows=3, sharex=True)
    positions = np.arange(len(modules))
    kept = tuple(f"{name}." for name in result.keep_fp32 or ())
    colours = [RED if f"{each.module}.".startswith(kept) else BLUE for each in modules]

    peaks = [each.peak for each in modules]
    peak_axes.bar(positions, peaks, color=colours, log=True)
    peak_axes.axhline(FP16.max, color="black", linewidth=1)
    note = f"{FP16.max:.0f}, the largest FP16 number"
    left_edge = (0.01, FP16.max)
    peak_axes.annotate(note, left_edge, xycoords=("axes fraction", "data"), xytext=(0, 3), **_NOTE)
    peak_axes.set(ylabel="largest value", ylim=(None, max([FP16.max, *peaks]) * 8))

    underflows = [100 * each.underflow for each in modules]
    underflow_axes.bar(positions, underflows, color=colours)
    underflow_axes.set(ylabel="underflow, %", ylim=(0, max(1, 1.05 * max(underflows, default=0))))

    clipped_errors = np.clip([each.error for each in modules], 1e-6, 10)
    error_axes.bar(positions, clipped_errors, color=colours, log=True)
    error_axes.set(ylabel="relative error\n(NaN drawn as 10)", ylim=(1e-5, 20))
    step = len(modules) // 96 + 1
    names = [each.module[-40:] or "forward()" for each in modules[::step]]
    error_axes.set_xticks(positions[::step], names, rotation=90, fontsize=8, **_PLAIN)

    title = f"{result.model} in simulated FP16"
    figure.suptitle(f"{title}; red is kept in FP32" if RED in colours else title, **_PLAIN)
    return _png(figure)


def profiles(models: "Sequence[ModelProfile]") -> bytes:
    """Plot throughput against latency, with a line for each model and batch size."""
    figure, (axes,) = _figure(8, 4.8)
    for index, each in enumerate(models):
        note = " (simulated FP16, no engine)" if each.is_simulated else ""
        for number, size in enumerate(sorted({point.batch_size for point in each.points})):
            points = [point for point in each.points if point.batch_size == size]
            x, y = [p.p95_ms for p in points], [p.throughput for p in points]
            label = f"{each.model.title}{note}, batch {size}"
            axes.plot(x, y, marker="osD^v"[number % 5], color=f"C{index}", label=label)
            for point in points:
                position = (point.p95_ms, point.throughput)
                axes.annotate(str(point.concurrency), position, xytext=(4, 4), **_NOTE)
    axes.set(
        xscale="log",
        xlabel="p95 latency, ms (numbers are concurrent clients)",
        ylabel="samples a second",
        ylim=(0, None),
    )
    figure.legend(frameon=False, loc="outside right upper", fontsize=8)
    return _png(figure)
