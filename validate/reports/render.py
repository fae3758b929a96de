"""A Report as JSON, JUnit XML, Markdown or one HTML page."""

import base64
import io
import json
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any, Literal

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets import preprocessing
from triton_parity.core.errors import InputError
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.reports import plots
from triton_parity.validate.reports.report import CandidateResult, Check, Exhibit, Report

Format = Literal["json", "junit", "markdown", "html"]
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def render(report: Report, format: Format) -> str:
    if format == "json":
        return json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n"
    if format == "junit":
        return _junit(report)
    if format not in ("markdown", "html"):
        raise InputError(f"A report is json, junit, markdown or html, not '{format}'.")
    import jinja2

    page = format == "html"
    environment = jinja2.Environment(
        autoescape=page,
        finalize=(lambda value: printable(value) if type(value) is str else value)
        if page
        else _markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = (
        resources.files("triton_parity.validate.reports")
        / "templates"
        / f"report.{'html' if page else 'md'}.jinja"
    )
    return environment.from_string(template.read_text("utf-8")).render(
        report=report, facts=facts(report), figures=_figures, pictures=_pictures, percent=percent
    )


def printable(text: str) -> str:
    """File names can hold what neither XML nor a terminal may be sent."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def _markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$!#@])", r"\\\1", " ".join(printable(str(value)).split()))


def facts(report: Report) -> dict[str, str]:
    """What every format records of where a result comes from."""
    found = {
        "data": f"{report.data.description}, {report.samples} samples, sha256 {report.data.sha256}"
    }
    for role, model in (
        ("reference", report.reference),
        *(("candidate", c) for c in report.candidates),
    ):
        made = ", ".join(
            f"{name} {v}"
            for name, v in model.libraries.items()
            if "torch" in name or "tensorrt" in name
        )
        parts = [
            model.description,
            model.location,
            f"device {model.device}",
            f"sha256 {model.sha256 or 'unknown'}",
        ]
        found[f"{role} {model.title}"] = ", ".join([*parts, f"made with {made}"] if made else parts)
    found["libraries"] = ", ".join(
        f"{name} {version}" for name, version in report.libraries.items()
    )
    if report.tolerances:
        found["tolerances"] = ", ".join(
            f"{name}={value:g}" for name, value in report.tolerances.items()
        )
    return found | {"created": report.created}


def _junit(report: Report) -> str:
    import junitparser as junit

    document = junit.JUnitXml("triton-parity")
    for candidate in report.candidates:
        suite = junit.TestSuite(printable(f"{candidate.title} against {report.reference.title}"))
        notes = [("warning", text) for text in (*report.warnings, *candidate.warnings)]
        for name, value in (*facts(report).items(), *notes):
            suite.add_property(printable(name), printable(value))
        for check in candidate.checks:
            case = junit.TestCase(
                printable(" ".join(filter(None, (check.output, check.name)))),
                printable(candidate.name),
            )
            if check.failed:
                failure = junit.Failure(printable(_summary(check)))
                hops = (f"{hop.step}: {hop.status} {hop.detail}" for hop in candidate.hops)
                failure.text = printable("\n".join([*candidate.causes, *hops]))
                case.result = [failure]
            elif check.status != "pass":
                case.result = [junit.Skipped(printable(check.detail))]
            case.system_out = printable(_summary(check))
            suite.add_testcase(case)
        document.add_testsuite(suite)
    document.update_statistics()
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        + str(document.tostring().decode().split("?>")[-1].strip())
        + "\n"
    )


def _summary(check: Check) -> str:
    figures = f"{check.value_text}, limit {check.limit_text}" if check.value is not None else ""
    return "; ".join(filter(None, (figures, check.remark)))


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _classified(candidate: CandidateResult, exhibit: Exhibit) -> tuple[Any, Any] | None:
    """Both models' probabilities for one sample."""
    for name, kind in candidate.evidence.kinds.items():
        if kind in output_kinds.CLASSES and name in exhibit.found:
            one, other = (
                output_kinds.probabilities(side[name], kind)[0]
                for side in (exhibit.expected, exhibit.found)
            )
            return one, other
    return None


def _figures(report: Report, candidate: CandidateResult) -> Iterator[tuple[str, str]]:
    for check in candidate.checks:
        if check.name == "worst-error" and check.output:
            png = plots.errors(candidate.evidence.errors[check.output], check.limit or 0)
            yield f"Errors of {check.output}", _embedded(png)
    exhibits = candidate.evidence.most_changed + candidate.evidence.worst
    pairs = [(e, pair) for e in exhibits if (pair := _classified(candidate, e))]
    if pairs:
        exhibit, pair = max(
            pairs, key=lambda item: np.nan_to_num(np.abs(item[1][0] - item[1][1]).max(), nan=2)
        )
        png = plots.softmaxes(*pair, report.classes, (report.reference.title, candidate.title))
        yield f"Both softmaxes on {exhibit.sample.names[0]}", _embedded(png)


def _pictures(report: Report, candidate: CandidateResult) -> Iterator[dict[str, Any]]:
    def guess(chances: Any) -> str:
        if not np.isfinite(chances).all():
            return "NaN"
        at = int(chances.argmax())
        return (
            f"{report.classes[at] if len(report.classes) == len(chances) else f'class {at}'} "
            f"{chances[at]:.1%}"
        )

    for exhibit in candidate.evidence.worst[: metrics.WORST]:
        image = preprocessing.restore(
            next(iter(exhibit.sample.inputs.values()))[0], report.preprocessing
        )
        buffer = io.BytesIO()
        if image:
            image.thumbnail((224, 224))
            image.save(buffer, "PNG")
        gaps = (
            metrics.largest(output_diff.errors(exhibit.expected[n], a))[0]
            for n, a in exhibit.found.items()
        )
        yield {
            "name": exhibit.sample.names[0],
            "image": image and _embedded(buffer.getvalue()),
            "error": f"{max(gaps, default=0):.3g}",
            "guesses": [guess(each) for each in _classified(candidate, exhibit) or ()],
        }
