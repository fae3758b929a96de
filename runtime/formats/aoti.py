"""An AOTInductor package: what `convert aoti` publishes, for Triton's `torch_aoti` platform."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from triton_parity.core.errors import InputError
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.formats import aoti_package, aoti_rules
from triton_parity.runtime.formats.aoti_package import Package
from triton_parity.runtime.formats.format import Contents, Format, ModelFile

if TYPE_CHECKING:
    from triton_parity.runtime.executor import Executor

_KINDS = {"cpu": "KIND_CPU", "cuda": "KIND_GPU"}


def _load(config: Config, path: Path, device: str) -> "Executor":
    from triton_parity.runtime.formats.aoti_executor import AotiExecutor

    return AotiExecutor(config, path, device)


def _check(file: ModelFile) -> Iterator[Finding]:
    try:
        package = aoti_package.read(file.path)
    except InputError as problem:
        yield error("model-file", problem.message.rstrip("."), problem.hint)
        return
    yield from _check_device(file.config, package)
    if reason := aoti_package.why_not_here(package):
        fix = "Make sure that the server has it, or compile the package there."
        yield warning("aoti-machine", f"the package cannot run on this machine: {reason}", fix)
    if package.compiled is None:
        yield warning(
            "aoti-signature",
            "the package does not say what types and shapes it was compiled for, so the config "
            "was not held against them",
            "Other inputs give wrong numbers with no error. `convert aoti` records them.",
        )
        return
    signature = package.compiled.signature
    if not any(aoti_rules.config_problems(file.config)):
        yield from aoti_rules.binding_problems(file.config, *aoti_rules.paths_of(signature))
    yield from aoti_rules.signature_problems(file.config, signature)
    if file.release:
        yield from _check_torch(package.compiled.torch, file.release)


def _check_device(config: Config, package: Package) -> Iterator[Finding]:
    needed = _KINDS.get(package.device)
    if needed is None:
        return
    kinds = {group.Kind.Name(group.kind) for group in config.instance_group} or {"KIND_AUTO"}
    cause = f"the package was compiled for {package.device}"
    fix = f"Set instance_group's kind to {needed}, or compile it again with another --device."
    if wrong := (kinds & set(_KINDS.values())) - {needed}:
        yield error("instance-group", f"{cause}, so it cannot run on {min(wrong)}", fix)
    elif "KIND_AUTO" in kinds and package.device == "cpu":
        yield warning("instance-group", f"{cause}, and a server with a GPU would use that", fix)


def _check_torch(version: str, release: Release) -> Iterator[Finding]:
    numbers, newest = version.split(".")[:2], release.newest_torch
    if newest and all(map(str.isdecimal, numbers)) and tuple(map(int, numbers)) > newest:
        yield warning(
            "release",
            f"torch {'.'.join(numbers)} compiled the package, and Triton {release} has an older "
            "one, which may lack a function that it calls",
            "Compile it in that release's PyTorch image, or serve it with a newer one.",
        )


def _adapt_config(config: Config, path: Path) -> None:
    device = aoti_package.read(path).device
    for group in config.instance_group or [config.instance_group.add()]:
        group.kind = _KINDS[device]
        if device == "cpu":
            del group.gpus[:]


def _describe(path: Path) -> Contents:
    package = aoti_package.read(path)
    details = {
        "device": package.device,
        "system": package.system,
        "instruction set": " ".join(package.instructions),
        "compute capability": package.compute_capability,
    }
    if compiled := package.compiled:
        limit = compiled.signature.batch_limit
        details["compiled for"] = f"{compiled.signature}, batches of up to {limit}"
        details["compiled by"] = f"torch {compiled.torch}"
    return Contents(details={name: text for name, text in details.items() if text})


AOTI = Format(
    name="aoti",
    description="an AOTInductor package",
    backend="pytorch",
    platform=configs.AOTI,
    filename="model.pt2",
    how_to_make="Make one with `convert aoti`.",
    matches=aoti_package.is_package,
    fits_config=lambda config: bool(config.platform == configs.AOTI),
    load=_load,
    check_config=aoti_rules.config_problems,
    check_release=aoti_rules.release_problems,
    check=_check,
    describe=_describe,
    adapt_config=_adapt_config,
)
