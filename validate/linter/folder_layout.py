"""Checks of a model's folder: its name, versions, model files, labels and packed environment."""

import codecs
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository import model_files, store
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import python_env
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.runtime import formats
from triton_parity.validate.linter import model_file

_NOT_VERSIONS = ("warmup", "initial_state", "configs")
_RENAME = "Rename the file, or set default_model_filename."
_MAX_VERSION = 2**63 - 1
_CLOCK_SKEW_SECONDS = 120


def served_files(config: Config, backend: str, folder: Path) -> list[Path]:
    name = configs.model_filename(config, backend)
    served = store.served_versions(config, store.versions(folder))
    if not name or config.cc_model_filenames:
        return []
    return [model_files.main_file(folder / str(version) / name) for version in served]


def check(config: Config, backend: str, folder: Path, python: str | None) -> Iterator[Finding]:
    """`python` is the server's Python version, if known, which a packed environment must have."""
    if config.name and config.name != folder.name:
        message = f"the config's name is '{config.name}', but its folder's is '{folder.name}'"
        yield error("name", message, "Make them the same, or remove `name`.")
    # Triton can also read the backend from a folder named MODEL.BACKEND.
    if not backend and not config.platform and "." not in folder.name[1:]:
        message = "neither the config nor the model file's name identifies the backend"
        fix = 'Add platform: "pytorch_libtorch", or set `backend`.'
        yield error("platform", message, _fix_for_other_format(folder.glob("*/*"), "") or fix)
    yield from _check_versions(config, folder)
    for file in served_files(config, backend, folder):
        if file.parent.is_dir() and not file.exists():
            contents = listing(sorted(path.name for path in file.parent.iterdir())) or "nothing"
            message = f"{file.parent.name}/{file.name} does not exist; that folder holds {contents}"
            fix = _fix_for_other_format(file.parent.iterdir(), config.platform)
            yield error("model-file", message, fix or _RENAME)
    yield from _check_labels(config, folder)
    yield from _check_warmup_files(config, folder)
    yield from _check_dates(folder)
    try:
        python_env.check_model(config, folder, python)
    except InputError as problem:
        yield error("execution-env", problem.message.rstrip("."), problem.hint)


def _fix_for_other_format(present: Iterable[Path], platform: str) -> str:
    """Return the fix if a file has the name that another platform loads, and otherwise nothing."""
    names = {path.name for path in present}
    others = (each for each in formats.FORMATS if each.platform != platform)
    return next((model_file.how_to_serve(each) for each in others if each.filename in names), "")


def _check_warmup_files(config: Config, folder: Path) -> Iterator[Finding]:
    for sample in config.model_warmup:
        for data in sample.inputs.values():
            if data.input_data_file and not (folder / "warmup" / data.input_data_file).is_file():
                message = f"warmup/{data.input_data_file} does not exist"
                yield error("warmup", message, "Add it, or use zero_data: true.")


def _check_dates(folder: Path) -> Iterator[Finding]:
    cutoff = time.time() + _CLOCK_SKEW_SECONDS
    late = [path for path in folder.rglob("*") if path.exists() and path.stat().st_mtime > cutoff]
    if late:
        yield warning(
            "future-date",
            f"{late[0].relative_to(folder)} is dated in the future, "
            "so a polling server will ignore later changes",
            "Touch it, then move the model out of the repository and back.",
        )


def _check_versions(config: Config, folder: Path) -> Iterator[Finding]:
    present = store.versions(folder)
    served = store.served_versions(config, present)
    for child in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        number = store.version_number(child)
        if number is None:
            if child not in _NOT_VERSIONS and any(letter.isdigit() for letter in child):
                message = f"the folder '{child}' is not a version number, so Triton ignores it"
                yield warning("version-folder", message, "Use a plain number, such as 2.")
        elif abs(number) > _MAX_VERSION:
            message = f"the folder '{child}' aborts the server at start-up"
            yield error("version-folder", message, "Use a smaller number.")
        elif child != str(number):
            report = error if number in served and not (folder / str(number)).is_dir() else warning
            message = f"Triton reads the folder '{child}' as version {number}"
            yield report("version-folder", message, "Move it out of the model's folder.")
    missing = sorted(set(config.version_policy.specific.versions) - set(present))
    if not served:
        cause = "version_policy selects no version" if present else "there is no version folder"
        fix = "Put the model file in a folder such as 1/."
        yield error("no-version", f"nothing can be served: {cause}", fix)
    elif missing:
        message = f"version_policy names versions that do not exist: {listing(missing)}"
        yield warning("no-version", message, "Remove them from version_policy.")


def _check_labels(config: Config, folder: Path) -> Iterator[Finding]:
    for output in (each for each in config.output if each.label_filename):
        name, path = output.label_filename, folder / output.label_filename
        if "\0" in name or not path.is_file():
            message = f"the label file {name} does not exist"
            yield error("labels", message, "Put it beside config.pbtxt.")
            continue
        try:
            files.refuse_lfs_pointer(path, "label file")
        except files.LfsPointerError as problem:
            yield error("labels", f"the label file {name} is a Git LFS pointer", problem.hint)
            continue
        with path.open("rb") as file:
            raw = file.read(store.MAX_LABEL_BYTES)
        if b"\r" in raw or raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
            message = f"{name} has CRLF line ends or a BOM, which Triton leaves in the labels"
            yield warning("labels", message, "Save it as plain UTF-8 with LF.")
        count = len(raw.rstrip().splitlines())
        if count not in output.dims and -1 not in output.dims:
            message = f"{name} has {count} lines, but '{output.name}' has dims {list(output.dims)}"
            yield warning("labels", message, "Give one line for each class.")
