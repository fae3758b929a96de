"""Reading a list of dicts as a table, such as pandas' `to_dict("records")` gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from triton_parity.core.datasets import to_inputs
from triton_parity.core.datasets.audio.front_end import takes_audio
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows.row_file import Row, RowFile
from triton_parity.core.errors import InputError


def as_rows(data: object, data_spec: DataSpec) -> RowFile | None:
    """Return the rows, or None unless the data are dicts of single numbers that need gathering."""
    if not (isinstance(data, Sequence) and data and isinstance(data[0], Mapping)):
        return None
    first: Mapping[Any, Any] = data[0]
    specs = data_spec.signature.inputs
    is_flat = all(value is None or isinstance(value, Number | str) for value in first.values())
    if not is_flat or takes_audio(data_spec) or not any(spec.is_float for spec in specs):
        return None
    try:
        keys = to_inputs.choose_keys(list(map(str, first)), data_spec, "")
    except InputError:
        pass
    else:
        too_few = (
            isinstance(first.get(keys[spec.name]), Number) and math.prod(spec.shape) != 1
            for spec in specs
        )
        if not any(too_few):
            return None  # Each input has its value under one key.

    def read() -> Iterator[Row]:
        for number, item in enumerate(data):
            if not isinstance(item, Mapping):
                raise InputError(f"data[{number}] is not a dict, as the first item is.")
            yield Row(number, [item.get(key) for key in first])

    return RowFile(Path("the data"), tuple(map(str, first)), read, unit="Item")
