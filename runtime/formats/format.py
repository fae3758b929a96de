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
    """What `convert inspect` shows of a file: its entry point, and the engines that it holds."""

    forward: str | None = None
    engines: "tuple[EngineInfo, ...]" = ()


@dataclass(frozen=True)
class Format:
    """A kind of model file that Triton serves.

    A format's module must import quickly, so its functions import heavy libraries themselves.

    Attributes:
        name: The `kind` that `convert inspect` reports.
        description: The words that follow "it is" in a message.
        backend: The Triton backend that loads it.
        platform: The `platform` of a config that is written for it.
        filename: The file's name in a version's folder.
        how_to_make: The hint for someone who has another file in its place.
        matches: Tells from a file's content whether it has this format.
        matches_all: False if `matches` may miss a file, so that lint accepts an unknown one.
        fits_config: Tells whether a config for `backend` means this format, where the backend
            has several.
        load: Loads a file under a config, on a device. `--local`, lint and the embedded server
            all use it. None if only NVIDIA's image can run the format.
        check: Finds what would stop Triton from loading a file, without running the file.
        describe: Reads what `convert inspect` shows.
        weights_digest: Hashes the weights alone, for a file that has no manifest.
        parameters: The config parameters that the backend reads.
        default_parameters: The parameters that a new config gets.
    """

    name: str
    description: str
    backend: str
    platform: str
    filename: str
    how_to_make: str
    matches: Callable[[Path], bool]
    matches_all: bool = True
    fits_config: Callable[[Config], bool] = lambda _config: True
    load: "Callable[[Config, Path, str], Executor] | None" = None
    check: Callable[[ModelFile], Iterable[Finding]] = lambda _file: ()
    describe: Callable[[Path], Contents] = lambda _path: Contents()
    weights_digest: Callable[[Path], str] | None = None
    parameters: tuple[str, ...] = ()
    default_parameters: Mapping[str, str] = field(default_factory=dict)
