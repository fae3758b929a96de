"""A Report as `repr` and `str` show it, so that a failed assertion names the failed checks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton_parity.validate.reports.report import Check, Report

# pytest cuts the middle out of a longer repr, unless it is run with -v.
_MAX_LENGTH = 240


def one_line(report: "Report") -> str:
    """Name as many failed checks as fit, and give the figures of as many as then fit."""
    if report.passed:
        return f"<Report {_headline(report)}>"
    most = max(len(candidate.failed_checks) for candidate in report.candidates)
    lines = [_line(report, most, with_figures) for with_figures in range(most, -1, -1)]
    lines += [_line(report, named, 0) for named in range(most - 1, 0, -1)]
    cut_short = f"{lines[-1][: _MAX_LENGTH - 4]}...>"
    return next((line for line in lines if len(line) <= _MAX_LENGTH), cut_short)


def _line(report: "Report", named: int, with_figures: int) -> str:
    """Name each candidate's first `named` failed checks, and give figures for `with_figures`."""
    parts = []
    for candidate in report.candidates:
        # A check that failed for several outputs is named once.
        by_name: dict[str, Check] = {}
        for check in candidate.failed_checks:
            by_name.setdefault(check.name, check)
        checks = list(by_name.values())
        words = [_with_figures(check) for check in checks[:with_figures]]
        words += [check.name for check in checks[with_figures:named]]
        rest = f" and {len(checks) - named} more" if len(checks) > named else ""
        if checks:
            parts.append(f"{candidate.title} fails {', '.join(words)}{rest}")
    return f"<Report FAIL: {'; '.join(parts)}>"


def _with_figures(check: "Check") -> str:
    if check.value is not None:
        return f"{check.name} ({check.value_text}, needs {check.limit_text})"
    return f"{check.name} ({' '.join(check.detail.split())})" if check.detail else check.name


def _headline(report: "Report") -> str:
    titles = ", ".join(candidate.title for candidate in report.candidates)
    return (
        f"{report.verdict.upper()}: {titles} against {report.reference.title}, "
        f"on {report.samples:,} sample(s)"
    )


def in_full(report: "Report") -> str:
    lines = [_headline(report)]
    for candidate in report.candidates:
        if candidate.failed_checks:
            lines.append(f"{candidate.title}, {candidate.judged_as}: {candidate.summary}")
        for check in candidate.failed_checks:
            name = f"{check.name} of {check.output}" if check.output else check.name
            figures = f"{check.value_text}, needs {check.limit_text}" if check.limit_text else ""
            lines.append(f"  {name}: {'; '.join(filter(None, (figures, check.remark)))}")
        lines += (f"  Among the worst: {name}" for name in candidate.quoted_samples)
        lines += (f"  Likely cause: {cause}" for cause in candidate.causes)
    return "\n".join(lines)
