"""NVIDIA's tritonserver binary, installed from the nvidia-pytriton wheel into the user's cache."""

import filecmp
import hashlib
import importlib.machinery
import logging
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from triton_parity.core import files
from triton_parity.core.errors import UnavailableError, last_line
from triton_parity.runtime.formats import FORMATS
from triton_parity.serve.embedded import install_check, stub_paths

log = logging.getLogger(__name__)

WHEEL = "nvidia-pytriton==0.7.0"
RELEASE = "24.10"
# Without the thresholds, page faults halve the speed of CPU inference. Huge pages add about 3%.
MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The stub corrupts arrays under numpy 2. numpy 1 has no build for Python 3.13.
_WHEELS = [WHEEL, "numpy==1.26.4"] if sys.version_info < (3, 13) else [WHEEL]
_MARKER = "complete"
_ALTERNATIVES = "Use `triton-parity serve --engine compose`, or `--local` to run without a server."


def unsupported_reason() -> str | None:
    """Return why the binary cannot run on this machine, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return f"it is built for Linux, and this is {platform.system()} on {platform.machine()}"
    name, version = platform.libc_ver()
    if name != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        return f"it needs glibc 2.35 or later, and this is {name or 'another libc'} {version}"
    if sys.version_info >= (3, 14):
        return f"it supports Python up to 3.13, and this is {PYTHON}"
    if libpython_folder() is None:
        return f"it needs libpython{PYTHON}.so.1.0 (Debian or Ubuntu package libpython{PYTHON})"
    return None


def libpython_folder() -> Path | None:
    """Return the folder of this Python's shared library. The stub may hang with any other."""
    library = Path(sysconfig.get_config_var("LIBDIR") or "")
    multiarch = library / (sysconfig.get_config_var("MULTIARCH") or "")
    folders = (Path(sys.base_prefix, "lib"), library, multiarch)
    return next((f for f in folders if (f / f"libpython{PYTHON}.so.1.0").exists()), None)


@dataclass(frozen=True)
class Installation:
    """The folder of the unpacked wheels, and the virtual environment that the stub runs in."""

    packages: Path
    environment: Path

    @property
    def home(self) -> Path:
        return self.packages / "pytriton" / "tritonserver"

    @property
    def command(self) -> list[str]:
        return [
            str(self.home / "bin" / "tritonserver"),
            f"--backend-directory={self.environment / 'backends'}",
            f"--cache-directory={self.home / 'caches'}",
        ]

    def variables(self) -> dict[str, str]:
        """Return the environment variables to run `command` with."""

        def prepend(name: str, *folders: Path | None) -> str:
            return os.pathsep.join(str(each) for each in (*folders, os.environ.get(name)) if each)

        return {
            **MALLOC,
            **os.environ,
            # The stub takes its packages from the first python3 on the PATH.
            "PATH": prepend("PATH", self.environment / "bin"),
            "LD_LIBRARY_PATH": prepend(
                "LD_LIBRARY_PATH", self.packages / "nvidia_pytriton.libs", libpython_folder()
            ),
            "PYTHONDONTWRITEBYTECODE": "1",
        }


def ensure_installed() -> Installation:
    """Install the server into the cache, or repair whatever is missing or damaged there."""
    if reason := unsupported_reason():
        raise UnavailableError(f"NVIDIA's server binary cannot run here: {reason}.", _ALTERNATIVES)
    cache = files.cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    sites = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    key = hashlib.sha256(repr((WHEEL, sys.executable, sites, cache)).encode()).hexdigest()[:16]
    installation = Installation(
        cache / f"server-{RELEASE}-py{PYTHON}", cache / f"environment-{key}"
    )
    with FileLock(cache / "install.lock"):
        _ensure_packages(installation)
        _ensure_environment(installation, sites)
    return installation


def _ensure_packages(installation: Installation) -> None:
    """Download the wheels unless they are intact. The marker's date is that of the last check."""
    folder = installation.packages
    marker = folder / _MARKER
    names = [wheel.partition("==")[0].replace("-", "_") for wheel in _WHEELS]
    intact = marker.exists()  # An interrupted download has no marker.
    if intact and (damage := install_check.first_damage(folder, names, marker.stat().st_mtime)):
        log.warning("The server in %s is damaged: %s.", folder, damage)
        intact = False
    if not intact:
        _remove(folder)
        _download(folder)
    _make_executable(installation.home / "bin" / "tritonserver")
    with suppress(PermissionError):  # The cache may belong to another user.
        marker.touch()


def _has_pip() -> bool:
    # importlib.util.find_spec("pip") would run a hook of setuptools, after which setuptools, and
    # so AOTInductor, cannot be imported in this process.
    return importlib.machinery.PathFinder.find_spec("pip") is not None


def _download(folder: Path) -> None:
    log.info("Installing NVIDIA's tritonserver into %s (once, about 75 MB to download).", folder)
    with tempfile.TemporaryDirectory() as scratch:
        python = sys.executable
        if not _has_pip():
            subprocess.run([python, "-m", "venv", scratch], capture_output=True, check=False)
            python = str(Path(scratch, "bin", "python"))
        command = [python, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
        # A constraints file for the user's environment would forbid this numpy.
        done = subprocess.run(
            [*command, "--target", str(folder), *_WHEELS],
            capture_output=True,
            text=True,
            env={name: value for name, value in os.environ.items() if name != "PIP_CONSTRAINT"},
            check=False,
        )
    if done.returncode:
        raise UnavailableError(
            f"pip could not install {WHEEL}: {last_line(done.stderr)}", _ALTERNATIVES
        )


def _ensure_environment(installation: Installation, sites: list[str]) -> None:
    """Create or repair the environment. Intact files are kept: a server may be using them."""
    folder = installation.environment
    if not _has_interpreter(folder):
        _remove(folder)
        venv.create(folder, symlinks=True)
    # The stub aborts on a `home` that is not ASCII. Without one, it follows the link to Python.
    settings = (folder / "pyvenv.cfg").read_text("utf-8", "replace").splitlines(keepends=True)
    usable = (line for line in settings if line.isascii() or not line.startswith("home"))
    _ensure_text(folder / "pyvenv.cfg", "".join(usable))
    packages = folder / "lib" / f"python{PYTHON}" / "site-packages"
    # The server's numpy must come before the user's packages, which include editable installs.
    lines = [
        "import stub_paths; stub_paths.allow_utf8()",
        f"import sys; sys.path.append({str(installation.packages)!a})",
        *(f"import site; site.addsitedir({each!a})" for each in sites),
    ]
    _ensure_copy(Path(stub_paths.__file__), packages / "stub_paths.py")
    _ensure_text(packages / "user.pth", "\n".join(lines))
    _ensure_backends(installation)
    _ensure_text(folder / _MARKER, "")  # Without it, earlier releases rebuild the environment.


def _ensure_backends(installation: Installation) -> None:
    """Install NVIDIA's Python backend, and ours under the name of each backend that it replaces."""
    backends = installation.environment / "backends"
    source = "from triton_parity.serve.backend import TritonPythonModel\n"
    for each in FORMATS:
        if each.load:
            _ensure_text(backends / each.backend / "model.py", source)
    # Copy the files, because Triton refuses links that lead out of its backend folder.
    python = backends / "python"
    stub = installation.home / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
    originals = {each.name: each for each in (installation.home / "backends" / "python").iterdir()}
    for name, original in (originals | {stub.name: stub}).items():
        if original.is_file():
            _ensure_copy(original, python / name)
    _make_executable(python / stub.name)


def _has_interpreter(folder: Path) -> bool:
    try:
        # `command` is the last setting that venv writes.
        complete = b"\ncommand = " in (folder / "pyvenv.cfg").read_bytes()
        return complete and filecmp.cmp(folder / "bin" / "python3", sys.executable)
    except OSError:
        return False


def _ensure_text(path: Path, text: str) -> None:
    if not path.is_file() or path.read_bytes() != text.encode():
        files.write_text(path, text)


def _ensure_copy(original: Path, copy: Path) -> None:
    if not copy.is_file() or not filecmp.cmp(original, copy, shallow=False):
        with files.replacing(copy) as temporary:
            shutil.copy(original, temporary)


def _make_executable(path: Path) -> None:
    if not os.access(path, os.X_OK):
        path.chmod(0o755)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
