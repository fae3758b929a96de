"""Giving a variant the real verdict against its parent, before it is published."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from triton_parity.convert import publishing
from triton_parity.core.datasets.readers import Data
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.precision import FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime import formats
from triton_parity.validate import DataOptions, Location, compare, data_flags
from triton_parity.validate.keep_fp32_search import open_unsaved
from triton_parity.validate.reports.report import Check

log = logging.getLogger(__name__)

_DATA_SAMPLES = 256
# Random samples come 16 of a size, so these cover the typical, the smallest and the largest size.
_RANDOM_SAMPLES = 48
_SHOWN_CHECKS = 6
# This check fails the reference, or the data, and says nothing against the variant.
_OF_THE_REFERENCE = "reference-varies"
_NO_ANSWER = "answers"
# These fail when the answers are lost, and not just less exact than the default tolerances ask.
_BROKEN = {"finite", "signal-error"}


def verify(
    parent: Artifact,
    file: Path,
    manifest: Manifest,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    *,
    simulate_fp16: bool = False,
) -> None:
    """Compare `file` with its parent in this process, and raise RefusedError if it fails.

    `compare` itself adds every batch size, the ends of each variable size, and padding. No verdict
    is saved, so the variant still has to pass `validate compare` to be promoted. `simulate_fp16`
    also judges the simulated FP16 model, for a file whose FP16 arithmetic a CPU does not carry out.
    """
    reference = open_unsaved(parent)
    try:
        candidates = [open_unsaved(_unpublished(parent, file, manifest))]
    except InputError as error:
        reason = error.message.partition("does not load: ")[2] or error.message
        raise RefusedError(
            f"Nothing was published: the converted model does not load. {reason}", error.hint
        ) from None
    if simulate_fp16:
        candidates.append(open_unsaved(_simulated(parent, file.parent, manifest)))
    options = data_options or DataOptions()
    advice = _advice_on_rounding(parent, data, options)
    if options.limit is None:
        options = replace(options, limit=_RANDOM_SAMPLES if data is None else _DATA_SAMPLES)
    log.info("Checking it against %s.", parent)
    location = Location(parent.repo.path, "local")
    report = compare(reference, candidates, data=data, data_options=options, location=location)
    for note in report.data.notes:
        log.info("%s", note)

    on_data = f"on {report.data.description}"
    failed, *of_simulation = (
        [check for check in each.failed_checks if check.name != _OF_THE_REFERENCE]
        for each in report.candidates
    )
    if failed:
        is_rounding = manifest.precision != FP32.name and failed[0].name != _NO_ANSWER
        raise RefusedError(
            f"Nothing was published: {on_data}, the converted model is not the same model as "
            f"{parent}.{_lines(failed)}",
            advice if is_rounding else "It can still be served as it is, or in another format.",
        )
    for checks in filter(None, of_simulation):
        problem = (
            f"{on_data}, {parent} fails in simulated FP16. A GPU would compute it that way, though "
            f"a CPU does not.{_lines(checks)}"
        )
        if any(check.name in _BROKEN for check in checks):
            raise RefusedError(f"Nothing was published: {problem}", advice)
        log.warning("Compare it on a GPU: %s\n%s", problem, advice)
    if report.candidates[0].failed_checks:
        log.warning(
            "%s gives one answer to all of these inputs, so this check proves little. "
            "Pass --data with inputs that it responds to.",
            parent,
        )


def _unpublished(parent: Artifact, file: Path, manifest: Manifest) -> Artifact:
    config = publishing.build_config(parent.name, manifest, 1, None, parent)
    formats.for_filename(manifest.file).adapt_config(config, file)
    return Artifact(file.name, 1, file.parent, config, manifest)


def _simulated(parent: Artifact, folder: Path, manifest: Manifest) -> Artifact:
    """Return the model that `convert fp16` would publish, with the same modules kept in FP32."""
    from triton_parity.runtime.jit import script_io
    from triton_parity.runtime.simulation import simulate

    simulated = replace(manifest, kind="twin", file="model.pt")
    file = folder / simulated.file
    script_io.save(simulate.build(parent.path, manifest.keep_fp32), file)
    return _unpublished(parent, file, simulated)


def _lines(checks: Sequence[Check]) -> str:
    return "".join(f"\n  {_describe(check)}" for check in checks[:_SHOWN_CHECKS])


def _describe(check: Check) -> str:
    what = f"{check.name} of {check.output}" if check.output else check.name
    figures = f"{check.value_text}, tolerance {check.limit_text}" if check.limit_text else ""
    return f"{what}: {'; '.join(filter(None, (figures, check.detail)))}"


def _advice_on_rounding(parent: Artifact, data: Data | None, options: DataOptions) -> str:
    words = ["validate", "diagnose", parent.name]
    if data_flags.path_of(data):
        words += data_flags.words(data, options)
    words += store.repo_flag(parent.repo.path)
    advice = f"To find the modules for this command's --keep-fp32, run: {shlex.join(words)}"
    if data is None:
        advice += "\nIf random inputs mean nothing to this model, pass --data."
    return advice
