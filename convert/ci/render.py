"""Rendering a CheckReport: an overview, and below it each comparison as `compare` renders it."""

import json
import re
from typing import Any

from triton_parity.convert.ci.report import CheckReport, Outcome
from triton_parity.core.errors import InputError
from triton_parity.validate.reports import render
from triton_parity.validate.reports.render import ReportFormat, printable

_PACKAGE = "triton_parity.convert.ci"


def render_check(report: CheckReport, format: ReportFormat) -> str:
    """Return the result of `check` as the text of one file.

    Args:
        report: What `check` returned.
        format: json, junit, markdown or html. The HTML page embeds its plots and images.
    """
    if format == "json":
        return json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n"
    if format == "junit":
        return render.junit_document(suite for each in report.outcomes for suite in _suites(each))
    if format == "markdown":
        return _markdown(report)
    if format == "html":
        # All comparisons have the same style sheet.
        style = next((_inside("style", each.page) for each in report.outcomes if each.page), "")
        values = {"report": report, "style": style, "comparison": _html_comparison}
        return render.fill_template(_PACKAGE, "check.html.jinja", **values)
    raise InputError(f"A report is json, junit, markdown or html, not '{format}'.")


def _suites(outcome: Outcome) -> list[Any]:
    """Return the comparison's suite. A problem is a suite with one case, named after its step."""
    import junitparser as junit

    suites = render.junit_suites(outcome.report) if outcome.report else []
    if problem := outcome.problem:
        kind = junit.Failure if outcome.status == "refused" else junit.Error
        result = kind(printable(outcome.summary))
        result.text = printable(f"{problem.message}\n{problem.hint}".strip())
        case = junit.TestCase(problem.step, outcome.name)
        case.result = [result]
        suites.append(junit.TestSuite(outcome.title))
        suites[-1].add_testcase(case)
    for suite in suites:
        suite.add_property("conversion", printable(outcome.conversion))
    return suites


def _markdown(report: CheckReport) -> str:
    parts = [render.fill_template(_PACKAGE, "check.md.jinja", report=report)]
    for outcome in sorted(report.outcomes, key=lambda each: each.exit_code == 0):
        if outcome.report is None:
            continue
        # Users' text has its # escaped, so only headings match.
        text = re.sub(r"(?m)^#", "##", render.render(outcome.report, "markdown"))
        if outcome.exit_code == 0:  # A model's name holds nothing that HTML would interpret.
            text = f"<details><summary>{outcome.title} passed</summary>\n\n{text}\n\n</details>"
        parts.append(text)
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _inside(tag: str, page: str) -> str:
    return page.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]


def _html_comparison(outcome: Outcome) -> str:
    """Return the body of a comparison's page, with lower headings and ids of its own.

    Users' text in the page has its quotes and angle brackets escaped, so only markup matches.
    """
    body = _inside("body", outcome.page)
    body = re.sub(r"(</?h)([1-4])\b", lambda tag: f"{tag[1]}{int(tag[2]) + 2}", body)
    return re.sub(r' id="| href="#', lambda start: f"{start[0]}{outcome.name}/", body)
