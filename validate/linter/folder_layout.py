"""A model's folder: its name, versions, model files, label files and packed environment."""

import time
from collections.abc import Iterator
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository import store
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import python_env
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning

_NOT_VERSIONS = ("warmup", "initial_state", "configs")


def infer_backend(config: Config, folder: Path | None) -> str:
    """As Triton does: from the config, or else from the model file's name."""
    if config.platform or config.backend:
        return configs.backend(config)
    names = {config.default_model_filename}
    if folder and not config.default_model_filename:
        names = {path.name for path in folder.glob("[0-9]*/*")}
    known = {**configs.DEFAULT_FILES, "tensorflow": "model.savedmodel"}
    return next((backend for backend, file in known.items() if file in names), "")


def served_files(config: Config, backend: str, folder: Path) -> list[Path]:
    name = configs.model_filename(config, backend)
    served = store.served_versions(config, store.versions(folder))
    return (
        [folder / str(version) / name for version in served]
        if name and not config.cc_model_filenames
        else []
    )


def check(config: Config, backend: str, folder: Path) -> Iterator[Finding]:
    if config.name and config.name != folder.name:
        message = f"the config's name is '{config.name}', and its folder's is '{folder.name}'"
        yield error("name", message, "Make them the same, or remove `name`.")
    if not backend and not config.platform and "." not in folder.name[1:]:
        message = "neither the config nor the model file's name tells the backend"
        yield error(
            "platform", message, 'Add platform: "pytorch_libtorch", or the backend that is meant.'
        )
    yield from _versions(config, folder)
    for file in served_files(config, backend, folder):
        if file.parent.is_dir() and not file.exists():
            found = listing(sorted(path.name for path in file.parent.iterdir())) or "nothing"
            message = f"{file.parent.name}/{file.name} does not exist; that folder holds {found}"
            yield error("model-file", message, "Rename the file, or set default_model_filename.")
    yield from _labels(config, folder)
    for sample in config.model_warmup:
        for given in sample.inputs.values():
            if given.input_data_file and not (folder / "warmup" / given.input_data_file).is_file():
                message = f"warmup/{given.input_data_file} does not exist"
                yield error("warmup", message, "Add it, or use zero_data: true.")
    late = [
        path
        for path in folder.rglob("*")
        if path.exists() and path.stat().st_mtime > time.time() + 120
    ]
    if late:
        yield warning(
            "future-date",
            f"{late[0].relative_to(folder)} is dated in the future, "
            "so a polling server will ignore later changes",
            "Touch it, then move the model out of the repository and back.",
        )


def _versions(config: Config, folder: Path) -> Iterator[Finding]:
    present = store.versions(folder)
    served = store.served_versions(config, present)
    for child in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        number = store.version_number(child)
        if number is None:
            if child not in _NOT_VERSIONS and any(letter.isdigit() for letter in child):
                message = f"the folder '{child}' is no version, and is ignored"
                yield warning(
                    "version-folder", message, "Name a version with a plain number, such as 2."
                )
        elif abs(number) >= 2**63:
            yield error(
                "version-folder",
                f"the folder '{child}' aborts the server at start-up",
                "Use a smaller number.",
            )
        elif child != str(number):
            report = error if number in served and not (folder / str(number)).is_dir() else warning
            yield report(
                "version-folder",
                f"Triton takes the folder '{child}' for version {number}",
                "Move it out of the model.",
            )
    missing = sorted(set(config.version_policy.specific.versions) - set(present))
    if not served:
        cause = (
            "version_policy selects none of its versions" if present else "it has no version folder"
        )
        yield error(
            "no-version",
            f"there is nothing to serve: {cause}",
            "Put the model file in a folder such as 1/.",
        )
    elif missing:
        yield warning(
            "no-version",
            f"version_policy names {listing(missing)}, which do not exist",
            "Remove them from it.",
        )


def _labels(config: Config, folder: Path) -> Iterator[Finding]:
    for output in (each for each in config.output if each.label_filename):
        name, path = output.label_filename, folder / output.label_filename
        if "\0" in name or not path.is_file():
            yield error(
                "labels", f"the label file {name} does not exist", "Put it beside config.pbtxt."
            )
            continue
        try:
            files.refuse_lfs_pointer(path, "label file")
        except files.LfsPointerError as problem:
            yield error("labels", f"the label file {name} is a Git LFS pointer", problem.hint)
            continue
        with path.open("rb") as file:
            raw = file.read(store.MAX_LABEL_BYTES)
        if b"\r" in raw or raw.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
            message = f"{name} has CRLF line ends or a BOM, which Triton leaves in the labels"
            yield warning("labels", message, "Save it as plain UTF-8 with LF.")
        count = len(raw.rstrip().splitlines())
        if not {count, -1} & set(output.dims):
            message = f"{name} has {count} lines, and '{output.name}' has dims {list(output.dims)}"
            yield warning("labels", message, "Give one line for each class.")


def check_environment(config: Config, folder: Path, python: str | None) -> Iterator[Finding]:
    """`python` is the version of the target's stub, where it is known."""
    try:
        python_env.check_model(config, folder, python)
    except InputError as problem:
        yield error("execution-env", problem.message.rstrip("."), problem.hint)
