"""A model file, without running it: its kind, and whether the target release can load it."""

from collections.abc import Iterator
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.formats import detect, tensorrt_engine


def check_kind(file: Path, wanted: str) -> Iterator[Finding]:
    try:
        kind = detect.kind_of(file)
    except InputError as problem:
        yield error("model-file", problem.message.rstrip("."), problem.hint)
        return
    # A plan's magic number is undocumented, so an unknown one is given the benefit of the doubt.
    if kind != wanted and (wanted, kind) != ("plan", "unknown"):
        yield error(
            "model-file",
            f"{file.parent.name}/{file.name} is {detect.DESCRIPTIONS[kind]}, "
            f"not {detect.DESCRIPTIONS[wanted]}",
            "Make one with `convert trt --format plan`."
            if wanted == "plan"
            else "Run: convert trace file.py:Model --weights FILE",
        )


def check_release(config: Config, release: Release | None) -> Iterator[Finding]:
    if release and config.platform in ("torch_aoti", "libtorch") and release < Release("26.03"):
        yield error(
            "release",
            f"Triton {release} has no platform '{config.platform}'",
            "Use pytorch_libtorch.",
        )
    threads = (libtorch_rules.integer(config, "INTER_OP_THREAD_COUNT") or 0) > 0
    if threads and (release is None or release < Release("25.11")):
        yield (error if release else warning)(
            "inter-op-threads",
            "before 25.11, INTER_OP_THREAD_COUNT aborts the server at the second load: a reload, "
            "another version or another model",
            "Remove it, or serve with 25.11 or later.",
        )


def check_file(name: str, config: Config, file: Path, release: Release | None) -> Iterator[Finding]:
    manifest = None
    try:
        built = tensorrt_engine.engines_in(file)
        if file.with_name(manifests.FILE).exists():
            manifest = Manifest.read(file.with_name(manifests.FILE))
    except InputError as problem:
        yield warning("manifest", problem.message.rstrip("."), problem.hint)
        return
    rebuild = (
        "Run, with the server's NGC_TAG: "
        f"{manifest.rebuild_command(name) if manifest else 'convert trt'}"
    )
    if manifest and manifest.sha256 != files.sha256(file):
        message = f"{file.parent.name}/{file.name} has changed since it was published"
        yield warning("manifest", message, "Publish it again, as a new version.")
    if built and any(group.kind == group.KIND_CPU for group in config.instance_group):
        yield error(
            "instance-group",
            "the file holds a TensorRT engine, which cannot run on KIND_CPU",
            "Use KIND_GPU.",
        )
    for engine in built[:1]:
        if engine.rtx:
            yield error(
                "engine", "the engine is TensorRT-RTX's, which Triton does not load", rebuild
            )
        elif release and (clash := _clash(engine, manifest, release)):
            yield error(
                "engine", f"Triton {release} cannot load the engine ({engine}): {clash}", rebuild
            )
    version = manifest.libraries.get("torch", "").split(".")[:2] if manifest else []
    newest = release.newest_torch if release else None
    if (
        newest
        and not built
        and all(map(str.isdecimal, version))
        and tuple(map(int, version)) > newest
    ):
        yield warning(
            "release",
            f"torch {'.'.join(version)} saved the file, and Triton {release} has an older one, "
            "which may lack an operator",
            "Trace it in that release's PyTorch image, or serve it with a newer one.",
        )


def _clash(
    engine: tensorrt_engine.Engine, manifest: Manifest | None, release: Release
) -> str | None:
    tag = manifest.options.get("ngc_tag") if manifest else None
    if tag:
        return None if tag == release.tag else f"it was built in the image {tag}"
    if engine.abi and release.engine_abi not in (None, engine.abi):
        return f"that image has ABI {release.engine_abi}"
    if (
        engine.tensorrt
        and release.tensorrt
        and not engine.tensorrt.startswith(f"{release.tensorrt}.")
    ):
        return f"that image has TensorRT {release.tensorrt}"
    return None
