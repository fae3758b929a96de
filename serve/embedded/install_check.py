"""Checking that the files which pip installed into a folder are unchanged."""

import base64
import csv
import hashlib
from pathlib import Path


def first_damage(folder: Path, names: list[str], checked_at: float) -> str | None:
    """Compare the distributions `names` with their RECORD files. Describe the first difference.

    Every file's size is compared, and its hash too if it was written after the time `checked_at`.
    """
    for name in names:
        record = next(folder.glob(f"{name}-*.dist-info/RECORD"), None)
        if record is None:
            return f"the list of {name}'s files is missing"
        rows = list(csv.reader(record.read_text("utf-8", "replace").splitlines()))
        own_row = [record.relative_to(folder).as_posix(), "", ""]
        if own_row not in rows or any(len(row) != len(own_row) for row in rows):
            return f"the list of {name}'s files is damaged"
        for file, digest, size in rows:
            # pip records no hash for bytecode, and puts scripts elsewhere than it records.
            if not digest or file.startswith(".."):
                continue
            if not (folder / file).is_file():
                return f"{file} is missing"
            if _has_changed(folder / file, digest, size, checked_at):
                return f"{file} has changed"
    return None


def _has_changed(path: Path, digest: str, size: str, checked_at: float) -> bool:
    status = path.stat()
    if str(status.st_size) != size:
        return True
    if status.st_mtime <= checked_at:
        return False
    with path.open("rb") as file:
        actual = base64.urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest())
    return digest != f"sha256={actual.decode().rstrip('=')}"
