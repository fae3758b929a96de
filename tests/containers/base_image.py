"""An image with a shell, Python, torch and NVIDIA's server binary, from this machine's files."""

import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from triton_parity.serve.embedded import install

NAME = "triton-parity-test-base"
PREFIX = "/opt/python"
CACHE = "/opt/cache"
# As in NVIDIA's PyTorch image, the tool and some of what it needs are left for pip to install.
LEFT_OUT = ("chardet", "junitparser", "msgspec", "tritonclient", "typer")
PROGRAMS = "bash cat curl env grep id ls mkdir mktemp mv rm sh tar uname"
# Wheels may count on the system for these.
LIBRARIES = "libstdc++.so.6 libgcc_s.so.1 libz.so.1 libdl.so.2 librt.so.1 libutil.so.1"


def ensure_base_image(engine):
    """Import the image unless the engine has one of the same contents, and return its name."""
    distributions = _distributions()
    versions = sorted(f"{each.name}=={each.version}" for each in distributions)
    contents = repr((Path(__file__).read_text(), sys.version, install.WHEEL, versions))
    image = f"{NAME}:{hashlib.sha256(contents.encode()).hexdigest()[:12]}"
    if engine.docker("images", "--quiet", image):
        return image
    engine.docker("image", "prune", "--all", "--force")
    setting = f"ENV PATH={PREFIX}/bin:/usr/bin:/bin LD_LIBRARY_PATH={PREFIX}/lib LANG=C.UTF-8"
    importing = engine.start(
        "docker", "import", "--change", setting, "-", image, stdin=subprocess.PIPE
    )
    with tarfile.open(
        fileobj=importing.stdin, mode="w|", dereference=True, bufsize=1 << 16, copybufsize=1 << 16
    ) as archive:
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        archive.addfile(scratch)
        for target, source in _files(distributions).items():
            archive.add(source, target, recursive=False, filter=_for_every_user)
    importing.stdin.close()
    assert importing.wait() == 0
    return image


def _for_every_user(entry):
    entry.uid = entry.gid = 0
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def _distributions():
    """Return pip, and all that the tool needs for a dry run, apart from LEFT_OUT."""
    distributions, seen = {}, set()
    waiting = [Requirement("triton-parity[trt-check]"), Requirement("pip")]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        distributions[name] = importlib.metadata.distribution(name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, distributions[name].requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return [
        each for name, each in distributions.items() if name not in (*LEFT_OUT, "triton-parity")
    ]


def _files(distributions):
    """Map each path in the image to the local file that is copied there."""
    python = Path(sys._base_executable).resolve()
    library = f"libpython{install.PYTHON}.so.1.0"
    files = {f"{PREFIX}/bin/{name}": python for name in ("python", "python3")}
    files[f"{PREFIX}/lib/{library}"] = install.libpython_folder() / library
    for name in PROGRAMS.split():
        files[f"/usr/bin/{name}"] = Path(shutil.which(name))
    files |= {f"/bin/{name}": files[f"/usr/bin/{name}"] for name in ("sh", "bash")}
    standard = Path(sysconfig.get_path("stdlib"))
    files |= _tree(standard, f"{PREFIX}/lib/python{install.PYTHON}", ("site-packages", "test"))
    files |= _tree(Path("/usr/lib/locale/C.utf8"), "/usr/lib/locale/C.utf8")
    server = install.ensure_installed()
    programs = [*(path for name, path in files.items() if "/bin/" in name), server.command[0]]
    files |= _system_libraries([*programs, *standard.glob("lib-dynload/*.so")])
    files |= _tree(server.packages, f"{CACHE}/{server.packages.name}")
    ask = f"import site; print(site.getsitepackages(['{PREFIX}'])[0])"
    packages = subprocess.check_output([python, "-c", ask], text=True).strip()
    for distribution in distributions:
        for each in distribution.files:
            if ".." not in each.parts and each.locate().is_file():
                files[f"{packages}/{each}"] = each.locate()
    return files


def _tree(folder, target, without=()):
    inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {f"{target}/{path}": folder / path for path in inside if path.parts[0] not in without}


def _system_libraries(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    paths = set(map(Path, re.findall(r"\s(/(?:usr/)?lib\S+) \(0x", listed)))
    folder = next(path.parent for path in paths if path.name == "libc.so.6")
    paths |= {folder / name for name in (*LIBRARIES.split(), "libpthread.so.0")}
    return {str(path): path for path in paths}
