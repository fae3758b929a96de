"""Judging models: compare, record, predict, lint, diagnose, profile and select."""

from triton_parity.core.triton.findings import Finding
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.comparison import compare
from triton_parity.validate.diagnosis import Diagnosis, diagnose
from triton_parity.validate.linter.commands import lint, lint_server
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.prediction import predict
from triton_parity.validate.profiling import profile
from triton_parity.validate.record_golden import record
from triton_parity.validate.reports.render import render
from triton_parity.validate.reports.report import Report
from triton_parity.validate.runners import Location
from triton_parity.validate.selection import Strategy, select

__all__ = [
    "DataOptions",
    "Diagnosis",
    "Finding",
    "Identity",
    "Location",
    "Policy",
    "Report",
    "Runner",
    "Strategy",
    "compare",
    "diagnose",
    "lint",
    "lint_server",
    "predict",
    "profile",
    "record",
    "render",
    "select",
]
