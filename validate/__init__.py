"""Judging models: compare, record, predict, lint, diagnose, profile and select."""

from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate.comparison import compare, record
from triton_parity.validate.diagnosis import Diagnosis, diagnose
from triton_parity.validate.findings import Finding
from triton_parity.validate.linting import lint, lint_server
from triton_parity.validate.models import DataOptions, Location
from triton_parity.validate.policy import Policy
from triton_parity.validate.prediction import predict
from triton_parity.validate.profiling import profile
from triton_parity.validate.rendering import render
from triton_parity.validate.report import Report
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
