"""Finding what a model's source depends on: the user's files, and the libraries that they import.

The files are noted as Python opens them, so an import inside `forward` counts, and so does a
settings or weights file that the source reads itself.
"""

import ast
import importlib.metadata
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from triton_parity.core import files

_HUB_MODULES = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc")


def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), *_SYSTEM_FOLDERS]
    # Hubs download to the user's cache, which a CI machine need not keep.
    folders += [platformdirs.user_cache_dir(), str(files.cache_folder())]
    for name, module in list(sys.modules.items()):
        if name.startswith("triton_parity."):
            folders += getattr(module, "__path__", ())
    resolved = {Path(folder).resolve() for folder in folders}
    # Some CI systems check the project out inside the user's cache.
    return [folder for folder in resolved if not Path.cwd().is_relative_to(folder)]


class _Recorder:
    """An audit hook that hashes each of the user's files when it is first opened for reading."""

    def __init__(self) -> None:
        self.hashes: dict[Path, str] = {}
        self.active = True
        self._seen: set[Path] = set()
        self._libraries = _library_folders()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self.active or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0])).absolute()
        if path in self._seen or not self._is_users(path):
            return
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._seen.add(path)  # The source's own output is no input.
        elif path.suffix == ".pyc" and path.parent.name == "__pycache__":
            # Python trusts cached bytecode by its source's size and time, which an edit can keep.
            # After this error it reads the source instead.
            raise FileNotFoundError(path)
        elif path.is_file() and (path.suffix == ".py" or self._is_read_by_users_code()):
            self._seen.add(path)  # First, because hashing opens the file again.
            self.hashes[path] = files.sha256(path)

    def _is_users(self, path: Path) -> bool:
        resolved = path.resolve()
        return not any(resolved.is_relative_to(folder) for folder in self._libraries)

    def _is_read_by_users_code(self) -> bool:
        """Return whether the user's code made this call, and not a library that it imports."""
        for frame, _ in traceback.walk_stack(None):
            file = frame.f_code.co_filename
            if Path(file).absolute() in self.hashes:
                return True
            if file.startswith("<frozen importlib"):
                break
        return False


@contextmanager
def recording() -> Iterator[dict[Path, str]]:
    """Yield a dict that fills with the hash of each of the user's files that the block reads."""
    recorder = _Recorder()
    sys.addaudithook(recorder)
    try:
        yield recorder.hashes
    finally:
        recorder.active = False  # Python cannot remove an audit hook.


def libraries_of(source: str, read: Iterable[Path]) -> list[str]:
    """Return the distributions that `source` names, or that the files in `read` import."""
    first_word = source.partition(":")[0]
    modules = {_HUB_MODULES.get(first_word, first_word.partition(".")[0])}
    code = [path for path in read if path.suffix == ".py"]
    for path in code:
        modules.update(_imports_in(path))
    # The user's own package counts by its files. Its version may change at every commit.
    modules -= {path.parent.name if path.stem == "__init__" else path.stem for path in code}
    owners = importlib.metadata.packages_distributions()
    return sorted({owner for module in modules for owner in owners.get(module, ())})


def _imports_in(path: Path) -> Iterator[str]:
    """Yield the top-level name of each absolute import. A file that does not parse has none."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
