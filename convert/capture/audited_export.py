"""Exporting the model beside its trace. The export is kept only if it passes the same audit."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from triton_parity.convert.capture import audit, audit_inputs
from triton_parity.convert.capture.audit import EagerModel, Expectation
from triton_parity.convert.capture.audit_inputs import TestInput
from triton_parity.convert.capture.trace_or_script import Method
from triton_parity.convert.exporting import casting, from_model, guards, stored
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core.errors import first_line
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.signature import Signature
from triton_parity.runtime.sources import restore_model

log = logging.getLogger(__name__)

_MAX_REASON_CHARS = 120


def write(
    model: EagerModel, manifest: Manifest, expectations: list[Expectation], path: Path
) -> bool:
    """Write an export that equals the model to `path`, and return whether there is one.

    `manifest` describes the model's TorchScript file, and `expectations` are that file's audit.
    """
    signature = manifest.signature
    varies = signature.batch_limit > 1 or any(-1 in spec.shape for spec in signature.inputs)
    attempt = partial(_attempt, model, manifest, expectations, path)
    with casting.silenced():
        problem = attempt(sizes_of_one=False)
        if problem and varies and attempt(sizes_of_one=True) is None:
            problem = None
    if problem is None:
        return True
    path.unlink(missing_ok=True)
    if len(problem) > _MAX_REASON_CHARS:
        problem = problem[:_MAX_REASON_CHARS].rpartition(" ")[0] + " ..."
    log.info("No export is stored (%s). Variants will start from the TorchScript file.", problem)
    return False


def _attempt(
    model: EagerModel,
    manifest: Manifest,
    expectations: list[Expectation],
    path: Path,
    *,
    sizes_of_one: bool,
) -> str | None:
    """Export, save, reload and audit. Return what went wrong, if anything."""
    signature = manifest.signature
    try:
        with restore_model.restoring(model.module):
            program = from_model.export(
                model.module, model.call, signature, sizes_of_one=sizes_of_one
            )
        from_model.mark_modules(program, model.module, traced=manifest.kind == Method.TRACED)
        expectations = [*expectations, *_where_guards_fail(model, program, signature)]
        stored.save(program, path)
        difference = audit.file_difference(model, stored.load(path), expectations)
    except UnsupportedError as error:
        return error.operators[0].reason.partition(". ")[0]
    except Exception as error:  # Whatever fails here, the trace is sound and must be published.
        log.debug("The export failed.", exc_info=True)
        return first_line(error).rstrip(".")
    return f"it differs from the model: {difference}" if difference else None


def _where_guards_fail(model: EagerModel, program: Any, signature: Signature) -> list[Expectation]:
    expectations = []
    for shapes in guards.unguarded_shapes(program, signature):
        arrays = audit_inputs.of_shapes(signature.inputs, shapes)
        test = TestInput(audit_inputs.describe(each.shape for each in arrays.values()), arrays)
        with suppress(Exception):  # The user's code can reject these sizes.
            expectations.append(Expectation(test, model.run(arrays)))
    return expectations
