"""Giving a variant the real verdict against its parent, before it is published."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from triton_parity.convert import publishing
from triton_parity.core.datasets.readers import Data
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.precision import FP32
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime import formats
from triton_parity.runtime.runner import Runner
from triton_parity.validate import DataOptions, Location, compare
from triton_parity.validate.reports.report import CandidateResult, Check

log = logging.getLogger(__name__)

_DATA_SAMPLES = 256
# Random samples come 16 of a size, so these cover the typical, the smallest and the largest size.
_RANDOM_SAMPLES = 48
_SHOWN_CHECKS = 6


def verify(
    parent: Artifact,
    file: Path,
    manifest: Manifest,
    data: Data | None = None,
    data_options: DataOptions | None = None,
) -> None:
    """Compare `file` with its parent on the CPU, and raise RefusedError if it fails.

    `compare` itself adds every batch size, the ends of each variable size, and padding. No verdict
    is saved, so the variant still has to pass `validate compare` to be promoted.
    """
    config = publishing.build_config(parent.name, manifest, 1, None, parent)
    formats.for_filename(manifest.file).adapt_config(config, file)
    unpublished = Artifact(file.name, 1, file.parent, config, manifest)
    reference = _open(parent)
    try:
        candidate = _open(unpublished)
    except InputError as error:
        reason = error.message.removeprefix(f"{unpublished} ")
        raise RefusedError(f"Nothing was published: the converted model {reason}") from None
    options = data_options or DataOptions()
    if options.limit is None:
        options = replace(options, limit=_RANDOM_SAMPLES if data is None else _DATA_SAMPLES)
    log.info("Checking it against %s.", parent)
    location = Location(parent.repo.path, "local")
    report = compare(reference, [candidate], data=data, data_options=options, location=location)
    (result,) = report.candidates
    # This check fails the reference, or the data, and says nothing against the variant.
    failed = [check for check in result.failed_checks if check.name != "reference-varies"]
    if failed:
        lines = "".join(f"\n  {_describe(check)}" for check in failed[:_SHOWN_CHECKS])
        raise RefusedError(
            f"Nothing was published: on {report.data.description}, the converted model is not the "
            f"same model as {parent}.{lines}",
            "\n".join(_advice(result, parent, manifest, has_data=data is not None)),
        )
    if result.failed_checks:
        log.warning(
            "%s gives one answer to all of these inputs, so this check proves little. "
            "Pass --data with inputs that it responds to.",
            parent,
        )


def _open(artifact: Artifact) -> Runner:
    from triton_parity.runtime.local import open_runner

    runner = open_runner(artifact, "cpu", optimize=False)
    # Without the file's hash, `compare` saves no verdict. Nor is there a speed-up to measure.
    runner.identity = replace(runner.identity, sha256=None, timed=False)
    return runner


def _describe(check: Check) -> str:
    what = f"{check.name} of {check.output}" if check.output else check.name
    figures = f"{check.value_text}, tolerance {check.limit_text}" if check.limit_text else ""
    return f"{what}: {'; '.join(filter(None, (figures, check.detail)))}"


def _advice(
    result: CandidateResult, parent: Artifact, manifest: Manifest, *, has_data: bool
) -> Iterator[str]:
    yield from result.causes
    if manifest.precision != FP32.name:
        yield f"To find the modules for --keep-fp32, run: validate diagnose {parent.name}"
    if not has_data:
        yield "If random inputs mean nothing to this model, pass --data."
