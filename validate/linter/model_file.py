"""Checks that do not run the model file: its format, its manifest and the Triton release."""

from collections.abc import Iterator
from pathlib import Path

from triton_parity.core.errors import InputError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import model_files
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import parameter_values, releases
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime import formats
from triton_parity.runtime.formats import detect
from triton_parity.runtime.formats.format import Format, ModelFile


def check_format(path: Path, expected: Format) -> Iterator[Finding]:
    try:
        kind = detect.kind_of(path)
    except InputError as problem:
        yield error("model-file", problem.message.rstrip("."), problem.hint)
        return
    if kind == expected.name or (kind == "unknown" and not expected.matches_all):
        return
    actual = detect.description(kind)
    message = f"{path.parent.name}/{path.name} is {actual}, not {expected.description}"
    other = formats.named(kind)
    yield error("model-file", message, how_to_serve(other) if other else expected.how_to_make)


def how_to_serve(file_format: Format) -> str:
    """Return the fix for a model file of another format than its config calls for."""
    return (
        f'To serve {file_format.description}, write platform: "{file_format.platform}" and name '
        f"the file {file_format.filename}."
    )


def check_release(config: Config, release: Release | None) -> Iterator[Finding]:
    if release and config.platform in ("torch_aoti", "libtorch") and release < Release("26.03"):
        message = f"Triton {release} has no platform '{config.platform}'"
        yield error("release", message, "Use 26.03 or later, or TorchScript with pytorch_libtorch.")
    elif file_format := formats.for_config(config, configs.backend(config)):
        yield from file_format.check_release(config, release or Release(releases.DEFAULT))
    is_libtorch = configs.backend(config) in ("pytorch", "")
    sets_threads = (
        is_libtorch and (parameter_values.integer(config, "INTER_OP_THREAD_COUNT") or 0) > 0
    )
    if sets_threads and (release is None or release < Release("25.11")):
        report = error if release else warning
        yield report(
            "inter-op-threads",
            "before 25.11, INTER_OP_THREAD_COUNT aborts the server at the second load: a reload, "
            "another version or another model",
            "Remove it, or serve with 25.11 or later.",
        )


def check_file(
    name: str, config: Config, path: Path, file_format: Format, release: Release | None
) -> Iterator[Finding]:
    """Check a file against its manifest, and by its format's own rules."""
    manifest_path = path.with_name(manifests.FILE)
    try:
        manifest = Manifest.read(manifest_path) if manifest_path.exists() else None
        findings = list(file_format.check(ModelFile(name, path, config, manifest, release)))
    except InputError as problem:
        yield warning("manifest", problem.message.rstrip("."), problem.hint)
        return
    if manifest and manifest.sha256 != model_files.sha256(path):
        message = f"{path.parent.name}/{path.name} has changed since it was published"
        yield warning("manifest", message, "Publish it again, as a new version.")
    yield from findings
