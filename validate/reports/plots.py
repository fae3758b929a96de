"""Figures, as PNG. Names come from users, so matplotlib may not read them as mathematics."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from triton_parity.core import thread_warnings
from triton_parity.core.signature import Array

if TYPE_CHECKING:
    from triton_parity.validate.diagnosis import Diagnosis
    from triton_parity.validate.profiling import ModelProfile

BLUE, ORANGE, RED = "#3b6fb6", "#e08a1e", "#c0392b"
_PLAIN: dict[str, Any] = {"parse_math": False}


def _figure(
    width: float, height: float, rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=110, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    with thread_warnings.ignored():  # Of glyphs that the font lacks.
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def errors(largest: Array, limit: float) -> bytes:
    figure, (axes,) = _figure(5.2, 3)
    shown = largest[np.isfinite(largest) & (largest > 0)]
    ends = [*([shown.min(), shown.max()] if len(shown) else []), limit or 1e-9]
    axes.hist(
        shown, np.geomspace(min(ends) / 2, max(ends) * 2, 50), color=BLUE, log=bool(len(shown))
    )
    axes.axvline(limit or 1e-9, color=RED, label=f"limit {limit:.3g}")
    apart = {"identical": (largest == 0).sum(), "not finite": (~np.isfinite(largest)).sum()}
    axes.set_title(
        ", ".join(f"{count} {what}" for what, count in apart.items() if count), fontsize=9
    )
    axes.set(xscale="log", xlabel="largest error of a sample", ylabel="samples")
    axes.legend(frameon=False)
    return _png(figure)


def softmaxes(
    expected: Array, found: Array, classes: Sequence[str], names: tuple[str, str]
) -> bytes:
    figure, (axes,) = _figure(5.2, 3)
    both = np.nan_to_num(np.stack([expected, found]))
    top = np.argsort(-both.max(0), kind="stable")[:8]
    places = np.arange(len(top))
    bars = [
        axes.barh(places + shift, row[top], 0.4, color=colour)
        for row, shift, colour in zip(both, (-0.2, 0.2), (BLUE, ORANGE), strict=True)
    ]
    axes.set_yticks(
        places,
        [classes[at][:24] if len(classes) == len(found) else str(at) for at in top],
        **_PLAIN,
    )
    axes.invert_yaxis()
    axes.set_xlabel(
        "probability" if np.isfinite(found).all() else "probability (the candidate's are NaN)"
    )
    axes.legend(bars, names, frameon=False, loc="lower right")
    return _png(figure)


def diagnosis(found: "Diagnosis") -> bytes:
    modules = found.modules
    figure, axes = _figure(max(8, min(len(modules) * 0.25, 24)), 7.5, rows=3, sharex=True)
    places = np.arange(len(modules))
    kept = [any(f"{m.module}.".startswith(f"{k}.") for k in found.keep_fp32 or ()) for m in modules]
    colours = [RED if each else BLUE for each in kept]
    axes[0].bar(places, [m.peak for m in modules], color=colours, log=True)
    axes[0].axhline(65504, color="black", linewidth=1)
    axes[0].annotate(
        "65504, the largest FP16 number",
        (0.01, 65504),
        xycoords=("axes fraction", "data"),
        xytext=(0, 3),
        textcoords="offset points",
        fontsize=8,
    )
    axes[0].set(ylabel="largest value", ylim=(None, max([65504, *(m.peak for m in modules)]) * 8))
    axes[1].bar(places, [100 * m.underflow for m in modules], color=colours)
    axes[1].set(ylabel="underflow, %", ylim=(0, max([1, *(105 * m.underflow for m in modules)])))
    axes[2].bar(places, [min(max(m.error, 1e-6), 10) for m in modules], color=colours, log=True)
    axes[2].set(ylabel="relative error\n(NaN drawn as 10)", ylim=(1e-5, 20))
    step = len(modules) // 96 + 1
    axes[2].set_xticks(
        places[::step],
        [m.module[-40:] or "forward()" for m in modules[::step]],
        rotation=90,
        fontsize=8,
        **_PLAIN,
    )
    figure.suptitle(
        f"{found.model} in simulated FP16" + "; red is kept in FP32" * any(kept), **_PLAIN
    )
    return _png(figure)


def profiles(found: "Sequence[ModelProfile]") -> bytes:
    figure, (axes,) = _figure(8, 4.8)
    for at, each in enumerate(found):
        note = " (simulated FP16, no engine)" if each.is_simulated else ""
        for number, size in enumerate(sorted({point.batch_size for point in each.points})):
            points = [point for point in each.points if point.batch_size == size]
            x, y = [p.p95_ms for p in points], [p.throughput for p in points]
            axes.plot(
                x,
                y,
                marker="osD^v"[number % 5],
                color=f"C{at}",
                label=f"{each.model.title}{note}, batch {size}",
            )
            for point in points:
                axes.annotate(
                    str(point.concurrency),
                    (point.p95_ms, point.throughput),
                    xytext=(4, 4),
                    textcoords="offset points",
                    fontsize=8,
                )
    axes.set(
        xscale="log",
        xlabel="p95 latency, ms (numbers are concurrent clients)",
        ylabel="samples a second",
        ylim=(0, None),
    )
    figure.legend(frameon=False, loc="outside right upper", fontsize=8)
    return _png(figure)
