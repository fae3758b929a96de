"""Small files that stand for a bucket's model files in a local mirror, and hold their hashes."""

from pathlib import Path

from triton_parity.core.repository import model_files

_PREFIX = b"triton-parity: this file stands for an object in a bucket, with the hash "


def write(path: Path, digest: str) -> None:
    path.write_bytes(_PREFIX + digest.encode())


def is_stand_in(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_PREFIX)) == _PREFIX


def sha256(path: Path) -> str:
    """Return the hash of a file and any external data, or of the object that it stands for."""
    if is_stand_in(path):
        return path.read_bytes().removeprefix(_PREFIX).decode()
    return model_files.sha256(path)
