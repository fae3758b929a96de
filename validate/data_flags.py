"""Writing data and their options as command-line words, for a command that is suggested."""

import os

from triton_parity.core.datasets.readers import Data
from triton_parity.validate.model_data import DataOptions


def path_of(data: Data | None) -> str | None:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def words(data: Data | None, options: DataOptions) -> list[str]:
    """Return the flags that read the same samples again. DATA stands for data with no path."""
    flags = ["--data", path_of(data) or "DATA"]
    if options.limit is not None:
        flags += ["--limit", str(options.limit)]
    for name, value in vars(options.preprocessing).items() if options.preprocessing else ():
        if isinstance(value, int):
            flags += [f"--{name.replace('_', '-')}", str(value)]
        elif value is not None:
            flags += [f"--{name}", value if isinstance(value, str) else ",".join(map(str, value))]
    for heading in options.columns:
        flags += ["--column", heading]
    if options.label_column is not None:
        flags += ["--label-column", options.label_column]
    if isinstance(options.tokenizer, str | os.PathLike):
        flags += ["--tokenizer", os.fspath(options.tokenizer)]
    return [*flags, "--preprocessed"] if options.preprocessed else flags
