"""The tokenizer, feature extractor or image processor that is stored with a model's version."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.errors import InputError, first_line, missing_extra

# The folder in a version's folder. It holds what transformers' `save_pretrained` writes.
FOLDER = "processor"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_MAX_CONFIG_BYTES = 4 * files.MIB
_RESTORE = "Restore the folder, or run convert trace again."


@dataclass(frozen=True)
class Processor:
    """A folder that transformers' `save_pretrained` wrote. Reading it needs no network.

    Each part is loaded once, by transformers, and no code in the folder is run.
    """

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

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer is stored. That of a speech model only decodes its outputs."""
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @property
    def has_feature_extractor(self) -> bool:
        return bool(self.settings("feature_extractor"))

    @property
    def has_image_processor(self) -> bool:
        return bool(self.settings("image_processor"))

    def settings(self, part: str) -> dict[str, Any]:
        """Return the settings of the "feature_extractor" or "image_processor", or none."""
        nested = self._config("processor_config.json").get(part)
        if isinstance(nested, dict):
            return nested
        own = self._config("preprocessor_config.json")
        return own if f"{part}_type" in own else {}

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", "tokenizer")
        # Without its vocabulary, transformers builds one that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"The tokenizer in {self.folder} has no vocabulary.", _RESTORE)
        return tokenizer

    @cached_property
    def feature_extractor(self) -> Any:
        return self._load("AutoFeatureExtractor", "feature extractor")

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor", "image processor")

    def _config(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            config = json.loads(files.read_bytes(path, "processor's config", _MAX_CONFIG_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {first_line(error)}", _RESTORE) from None
        if not isinstance(config, dict):
            raise InputError(f"{path} does not hold a JSON object.", _RESTORE)
        return config

    def _load(self, auto_class: str, what: str) -> Any:
        try:
            import transformers
        except ImportError:
            raise missing_extra("transformers", "hf") from None
        if not self.folder.is_dir():  # transformers would take the path for a name on the hub.
            raise InputError(f"The {what}'s folder {self.folder} does not exist.", _RESTORE)
        for path in self.files.values():
            files.refuse_lfs_pointer(path, what)
        try:
            return getattr(transformers, auto_class).from_pretrained(
                str(self.folder), local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # tokenizers raises a bare Exception for a damaged file.
            message = f"The {what} in {self.folder} cannot be loaded: {first_line(error)}"
            if isinstance(error, ImportError):
                raise InputError(message, "Install the library that it needs.") from None
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"The {what} in {self.folder} needs code of its own, which is never run.",
                    "Prepare the inputs yourself, and pass them as an .npz file.",
                ) from None
            raise InputError(message, _RESTORE) from None
