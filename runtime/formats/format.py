"""What a file format must provide to be published, inspected, linted, run and served."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding
from triton_parity.core.triton.releases import Release

if TYPE_CHECKING:
    from triton_parity.runtime.executor import Executor
    from triton_parity.runtime.formats.tensorrt_engine import EngineInfo


@dataclass(frozen=True)
class ModelFile:
    """A file to lint, and what is known of it. `release` is the Triton that will load it."""

    model: str
    path: Path
    config: Config
    manifest: Manifest | None
    release: Release | None


@dataclass(frozen=True)
class Contents:
    """What `convert inspect` shows of a file: its entry point, engines and other details."""

    forward: str | None = None
    engines: "tuple[EngineInfo, ...]" = ()
    details: Mapping[str, str] = field(default_factory=dict)  # Each is shown as a line.


def _torch_finds_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True)
class Format:
    """A kind of model file that Triton serves. Its functions import heavy libraries themselves."""

    name: str  # The `kind` that `convert inspect` reports.
    description: str  # The words that follow "it is" in a message.
    backend: str  # The Triton backend that loads it.
    platform: str  # The `platform` of a config that is written for it.
    filename: str  # The file's name in a version's folder.
    how_to_make: str  # The hint for someone who has another file in its place.
    matches: Callable[[Path], bool]  # Tells from a file's content whether it has this format.
    matches_all: bool = True  # False if `matches` can miss a file: lint then accepts unknown ones.
    # Tells whether a config means this format, for a backend that has several.
    fits_config: Callable[[Config], bool] = lambda _config: True
    # Loads a file on a device, for `--local`, lint and the embedded server. None if they cannot.
    load: "Callable[[Config, Path, str], Executor] | None" = None
    needs_torch: bool = True  # False if `load` and its executor never import torch.
    finds_gpu: Callable[[], bool] = _torch_finds_gpu  # Whether `load` can be given a GPU here.
    completes_config: bool = False  # Whether its executor adds the tensors that a config lacks.
    # Finds what would stop Triton from loading any file under a config.
    check_config: Callable[[Config], Iterable[Finding]] = lambda _config: ()
    # Finds what one release of Triton lacks for a config.
    check_release: Callable[[Config, Release], Iterable[Finding]] = lambda _config, _release: ()
    # Finds what would stop Triton from loading a file, without running the file.
    check: Callable[[ModelFile], Iterable[Finding]] = lambda _file: ()
    describe: Callable[[Path], Contents] = lambda _path: Contents()  # For `convert inspect`.
    weights_digest: Callable[[Path], str] | None = None  # For a file that has no manifest.
    parameters: tuple[str, ...] = ()  # The config parameters that the backend reads.
    default_parameters: Mapping[str, str] = field(default_factory=dict)  # For a new config.
    # Edits the config that is about to be published, to add what this file needs.
    adapt_config: Callable[[Config, Path], None] = lambda _config, _path: None

    @property
    def backend_title(self) -> str:
        """What messages call the code that loads it. The pytorch backend has several parts."""
        name = self.platform.removeprefix("pytorch_") if self.backend == "pytorch" else self.backend
        return f"{name} backend"
