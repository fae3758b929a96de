"""Rendering a Report as JSON, JUnit XML, Markdown or one HTML page."""

import json
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any, Literal

from triton_parity.core.errors import InputError
from triton_parity.validate.reports import html_figures, sample_names
from triton_parity.validate.reports.report import CandidateResult, Check, ModelInfo, Report

ReportFormat = Literal["json", "junit", "markdown", "html"]
# From U+2028 on: line separators, and the marks that reverse the text that follows them.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u2028-\u202e\u2066-\u2069]"
)
# Markdown's own syntax, and the character without which `http://` and `www.` make no link.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$!#@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
# GitHub finds @user and #12 after it has removed the backslashes. A word joiner stops it.
_MENTION = re.compile(r"(?<!\w)\\@(?=\w)|\\#(?=[0-9])")


def render(report: Report, format: ReportFormat) -> str:
    """Return a report as the text of a file.

    Args:
        report: What `compare` returned.
        format: json, junit, markdown or html. The HTML page embeds its plots and images.
    """
    if format == "json":
        return json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n"
    if format == "junit":
        return junit_document(junit_suites(report))
    if format == "markdown":
        return _fill_report("report.md.jinja", report)
    if format == "html":
        return _fill_report("report.html.jinja", report)
    raise InputError(f"A report is json, junit, markdown or html, not '{format}'.")


def printable(text: str) -> str:
    """Escape control characters, which a sample can hold and XML or a terminal cannot take."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def fill_template(package: str, name: str, **values: Any) -> str:
    """Fill a template in a package's `templates`. Values are escaped as its name's format needs."""
    import jinja2

    is_html = name.endswith(".html.jinja")
    environment = jinja2.Environment(
        autoescape=is_html,
        finalize=_printable_if_text if is_html else _escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = resources.files(package) / "templates" / name
    return environment.from_string(template.read_text("utf-8")).render(percent=percent, **values)


def _fill_report(name: str, report: Report) -> str:
    return fill_template(
        "triton_parity.validate.reports",
        name,
        report=report,
        facts=_provenance(report),
        figures=html_figures.figures,
        pictures=html_figures.pictures,
        data_url=html_figures.data_url,
        split_name=sample_names.split,
    )


def _printable_if_text(value: object) -> object:
    # Jinja's Markup is a subclass of str, and must keep its type.
    return printable(value) if type(value) is str else value


def _escape_markdown(value: object) -> str:
    one_line = " ".join(printable(str(value)).split())
    return _MENTION.sub(r"\g<0>&#8288;", _MARKDOWN.sub(r"\\\g<0>", one_line))


def _provenance(report: Report) -> dict[str, str]:
    """Return the data, models and libraries behind a result, which every format records."""
    data = report.data
    facts = {"data": f"{data.description}, {report.samples} samples, sha256 {data.sha256}"}
    facts[f"reference {report.reference.title}"] = _describe(report.reference)
    for candidate in report.candidates:
        facts[f"candidate {candidate.title}"] = _describe(candidate)
    facts["libraries"] = ", ".join(f"{name} {each}" for name, each in report.libraries.items())
    if report.tolerances:
        given = (f"{name}={value:g}" for name, value in report.tolerances.items())
        facts["tolerances"] = ", ".join(given)
    facts["created"] = report.created
    return facts


def _describe(model: ModelInfo) -> str:
    sha256 = model.sha256 or "unknown"
    text = f"{model.description}, {model.location}, device {model.device}, sha256 {sha256}"
    made_with = [
        f"{name} {version}"
        for name, version in model.libraries.items()
        if "torch" in name or "tensorrt" in name
    ]
    return f"{text}, made with {', '.join(made_with)}" if made_with else text


def junit_suites(report: Report) -> list[Any]:
    """Make a suite of each candidate, and a test case of each check."""
    import junitparser as junit

    suites = []
    for candidate in report.candidates:
        suite = junit.TestSuite(printable(f"{candidate.title} against {report.reference.title}"))
        for name, value in _provenance(report).items():
            suite.add_property(printable(name), printable(value))
        for warning in (*report.warnings, *candidate.warnings):
            suite.add_property("warning", printable(warning))
        for note in (*report.data.notes, *candidate.notes):
            suite.add_property("note", printable(note))
        for check in candidate.checks:
            suite.add_testcase(_junit_case(candidate, check))
        suites.append(suite)
    return suites


def junit_document(suites: Iterable[Any]) -> str:
    import junitparser as junit

    document = junit.JUnitXml("triton-parity")
    for suite in suites:
        document.add_testsuite(suite)
    document.update_statistics()
    without_declaration = document.tostring().decode().split("?>")[-1].strip()
    return f'<?xml version="1.0" encoding="utf-8"?>\n{without_declaration}\n'


def _junit_case(candidate: CandidateResult, check: Check) -> Any:
    import junitparser as junit

    name = f"{check.output} {check.name}" if check.output else check.name
    figures = f"{check.value_text}, tolerance {check.limit_text}" if check.value is not None else ""
    summary = printable("; ".join(filter(None, (figures, check.remark))))
    case = junit.TestCase(printable(name), printable(candidate.name))
    if check.failed:
        failure = junit.Failure(summary)
        stages = (f"{stage.step}: {stage.status}. {stage.detail}" for stage in candidate.hops)
        lines = [check.explanation, *check.quoted_samples, candidate.summary]
        lines += [*candidate.causes, *stages]
        failure.text = printable("\n".join(filter(None, lines)))
        case.result = [failure]
    elif check.status != "pass":
        case.result = [junit.Skipped(printable(check.detail))]
    case.system_out = summary
    return case
