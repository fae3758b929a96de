"""The tokenizer, feature extractor or image processor that is stored with a model's version."""

from dataclasses import dataclass
from pathlib import Path

# The folder in a version's folder. It holds what transformers' `save_pretrained` writes.
FOLDER = "processor"


@dataclass(frozen=True)
class Processor:
    """A folder that transformers' `save_pretrained` wrote. Reading it needs no network."""

    folder: Path

    @classmethod
    def of_version(cls, version_folder: Path) -> "Processor | None":
        folder = version_folder / FOLDER
        return cls(folder) if folder.is_dir() else None

    @property
    def files(self) -> dict[str, Path]:
        """The files by their paths from a version's folder."""
        found = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return {f"{FOLDER}/{path.relative_to(self.folder).as_posix()}": path for path in found}
