"""Refusing NaN and infinity in the data, which most models pass on to their outputs.

Both sides of a comparison then return NaN, and that would be blamed on the candidate.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, rebatch
from triton_parity.core.errors import InputError, ModelError
from triton_parity.core.signature import Arrays

HINT = "Remove those samples, or fill in their missing values."


def refuse(dataset: Dataset) -> Dataset:
    """Return the data set, raising InputError at the first sample with NaN or infinity.

    Minus infinity is allowed in an input that is named as a mask, where it means "ignore".
    """

    def read() -> Iterator[Batch]:
        for batch in dataset.read():
            for name, array in batch.inputs.items():
                if "mask" in name.lower() and array.dtype.kind == "f":
                    array = np.where(np.isneginf(array), 0, array)
                if rows := _non_finite_rows({name: array}):
                    raise InputError(f"{_describe(dataset, batch, rows[0], [name])}.", HINT)
            yield batch

    return replace(dataset, read=read)


def refuse_unless_handled(
    dataset: Dataset, run: Callable[[Arrays], Arrays], batch_limit: int
) -> Dataset:
    """Return the data set, raising InputError at NaN or infinity that a model does not handle.

    Some models take NaN for a missing value. Samples that have any are therefore given to `run`,
    `batch_limit` at a time, and are accepted if its floating-point outputs are finite.
    """

    def check(batch: Batch) -> None:
        row, outcome = 0, "so the model's answer cannot be checked"
        try:
            outputs = run(batch.inputs)
        except ModelError:
            outcome = "and the model fails on it"
        else:
            if rows := _non_finite_rows(outputs):
                row, outcome = min(rows[0], len(batch) - 1), "and so has the model's answer"
            elif any(array.dtype.kind == "f" for array in outputs.values()):
                return
        raise InputError(f"{_describe(dataset, batch, row, list(batch.inputs))}, {outcome}.", HINT)

    def read() -> Iterator[Batch]:
        for batch in dataset.read():
            if rows := _non_finite_rows(batch.inputs):
                for part in rebatch([batch.take(rows)], batch_limit):
                    check(part)
            yield batch

    return replace(dataset, read=read)


def _non_finite_rows(arrays: Arrays) -> list[int]:
    rows: set[int] = set()
    for array in map(np.atleast_1d, arrays.values()):
        if array.dtype.kind == "f":
            finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
            rows.update(np.flatnonzero(~finite).tolist())
    return sorted(rows)


def _describe(dataset: Dataset, batch: Batch, row: int, names: list[str]) -> str:
    samples = {name: batch.inputs[name][row : row + 1] for name in names}
    name = next(name for name in names if _non_finite_rows({name: samples[name]}))
    what = "NaN" if np.isnan(samples[name]).any() else "infinity"
    return f"In the data {dataset.description}, {batch.names[row]} has {what} in '{name}'"
