"""TorchScript: what `convert trace` publishes, and what Triton's libtorch backend loads."""

import hashlib
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, warning
from triton_parity.runtime.formats import archives, tensorrt_engine
from triton_parity.runtime.formats.format import Contents, Format, ModelFile

if TYPE_CHECKING:
    from triton_parity.runtime.executor import Executor


def weights_digest(path: Path) -> str:
    """Hash the tensors alone, since saving the same model twice gives different files."""
    digests = []
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.split("/")[-2:-1] in (["data"], ["constants"]):
                with archive.open(name) as member:
                    digest = hashlib.file_digest(cast(zipfile.ZipExtFile, member), "sha256")
                digests.append(digest.digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _fits_config(config: Config) -> bool:
    """Rule out AOTInductor packages and Python files, which the pytorch backend also loads."""
    # The embedded server reports its own runtime beside a model.pt, so the file's name comes first.
    is_python = (config.default_model_filename or config.runtime).endswith(".py")
    return config.platform != configs.AOTI and not is_python


def _load(config: Config, path: Path, device: str) -> "Executor":
    from triton_parity.runtime.jit import executor, script_io

    return executor.TorchScriptExecutor(config, script_io.load(path, device), device)


def _check(file: ModelFile) -> Iterator[Finding]:
    if engines := tensorrt_engine.engines_in(file.path):
        yield from tensorrt_engine.check(file, engines)
        return
    if file.manifest is None or file.release is None or file.release.newest_torch is None:
        return
    version = file.manifest.libraries.get("torch", "").split(".")[:2]
    if all(map(str.isdecimal, version)) and tuple(map(int, version)) > file.release.newest_torch:
        yield warning(
            "release",
            f"torch {'.'.join(version)} saved the file, and Triton {file.release} has an older "
            "one, which may lack an operator",
            "Trace it in that release's PyTorch image, or serve it with a newer one.",
        )


def _describe(file: Path) -> Contents:
    """Read forward()'s signature from the code of the first class in the pickle, the model's."""
    raw = dict(archives.members(file, "/data.pkl")).get("data.pkl", b"")
    root = next((text for kind, text in archives.pickled_words(raw) if kind == "global"), "")
    module, _, name = root.rpartition(".")
    code = dict(archives.members(file, ".py")).get(f"code/{module.replace('.', '/')}.py", b"")
    body = code.decode(errors="replace").partition(f"class {name}(")[2].partition("\nclass ")[0]
    match = re.search(r"def forward\(self: [\w.]+,?(.*?):\n", body, re.DOTALL)
    forward = f"{name}.forward({' '.join(match[1].split())}" if match else None
    return Contents(forward, tuple(tensorrt_engine.engines_in(file)))


TORCHSCRIPT = Format(
    name="torchscript",
    description="a TorchScript file",
    backend="pytorch",
    platform=configs.LIBTORCH,
    filename="model.pt",
    how_to_make="Run: convert trace file.py:Model --weights FILE",
    matches=archives.is_torchscript,
    fits_config=_fits_config,
    load=_load,
    check_config=libtorch_rules.config_problems,
    check=_check,
    describe=_describe,
    weights_digest=weights_digest,
    parameters=(*libtorch_rules.BOOLEAN_PARAMETERS, *libtorch_rules.INTEGER_PARAMETERS),
    default_parameters={"INFERENCE_MODE": "true"},
)
