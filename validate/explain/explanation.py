"""Adding to a result what helps to understand it. None of this can change or cost the verdict."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from triton_parity.core.datasets.readers import Data
from triton_parity.core.errors import first_line
from triton_parity.core.precision import INT8
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.runtime import formats
from triton_parity.runtime.runner import Runner
from triton_parity.validate import data_flags
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.verdict import Measured, Observations, edge_check
from triton_parity.validate.explain import causes, evidence, failing_stage, would_pass
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.reports.report import CandidateResult, Evidence

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """What the user gave `compare`, as far as explanations need it."""

    repo: Repository
    data: Data | None
    data_options: DataOptions


def explain(
    result: CandidateResult, reference: Runner, seen: Observations, policy: Policy, context: Context
) -> CandidateResult:
    """Add the arrays for the figures, and a failure's causes, stages and near misses."""
    checks = result.checks
    failed_edges = [
        edge.measured
        for edge in seen.edges
        if edge.measured and edge_check(edge, policy, seen.classes).failed
    ]
    found = _attempt("collect the worst samples", lambda: evidence.collect(seen, failed_edges))
    result = replace(result, evidence=found or Evidence())
    if result.verdict == "pass":
        return result

    stages = None
    if any(check.failed and check.output for check in checks):
        stages = _attempt(
            "find the stage that failed",
            lambda: failing_stage.locate(reference.signature, seen, checks, context.repo),
        )
    served = f"served {seen.candidate.identity}"
    differs = any(each.step.endswith(served) and each.status == "broken" for each in stages or ())
    diagnose = _diagnose_command(seen, context)
    likely = _attempt(
        "name a cause",
        lambda: list(causes.recognise(reference, seen, checks, diagnose, server_differs=differs)),
    )
    likely = likely or _attempt("name a cause", lambda: _causes_at_edges(reference, failed_edges))
    near = _attempt(
        "find near misses", lambda: would_pass.tolerances_that_pass(seen, checks, policy)
    )
    return replace(
        result, causes=tuple(likely or ()), hops=tuple(stages or ()), would_pass=near or {}
    )


def _causes_at_edges(reference: Runner, failed_edges: Sequence[Measured]) -> list[str]:
    runs = [edge.candidate for edge in failed_edges]
    found = (causes.of_text(reference, run, name) for run in runs for name in run.stats.values)
    return list(islice(filter(None, found), 1))


def _attempt(what: str, work: Callable[[], T]) -> T | None:
    try:
        return work()
    except Exception as error:  # These run users' models again, on unusual outputs.
        log.warning("Could not %s: %s", what, first_line(error))
        log.debug("The error in full:", exc_info=True)
        return None


def _diagnose_command(seen: Observations, context: Context) -> str:
    parent = seen.candidate.identity.provenance.parent
    words = ["validate", "diagnose", parent.name if parent else seen.reference.identity.name]
    candidate = seen.candidate.identity
    if candidate.artifact and formats.is_onnx(candidate.artifact):
        words.append(candidate.name)
    elif seen.tolerances.precision is INT8:
        words += ["--precision", INT8.name]
    if data_flags.path_of(context.data) or seen.tolerances.precision is INT8:
        words += data_flags.words(context.data, context.data_options)
    return shlex.join([*words, *store.repo_flag(context.repo.path)])
