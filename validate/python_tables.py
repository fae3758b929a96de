"""The inputs that a table of numbers might give to a module or a function."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.datasets.rows import formats
from triton_parity.core.datasets.tables import python_data
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.sources.flatten_io import Parameters
from triton_parity.validate.model_data import DataOptions

Inputs = tuple[TensorSpec, ...]
_ROWS_SEEN = 200


def readings(
    parameters: Parameters, data: Sequence[Any] | Path | str, options: DataOptions
) -> list[Inputs]:
    """Return the readings of a table, the likeliest first, or none for any other data."""
    names = parameters.required or parameters.names[:1] or ["input__0"]
    vectors = tuple(TensorSpec(name, "FP32", (-1,)) for name in names)
    data_spec = DataSpec(
        Signature(vectors, ()),
        limit=_ROWS_SEEN,
        labelled=False,
        columns=tuple(options.columns),
        label_column=options.label_column,
    )
    if isinstance(data, Path | str):
        if not Path(data).exists() or not formats.has_rows(Path(data)):
            return []
    elif python_data.as_rows(data, data_spec) is None:
        return []
    found = [vectors]
    with suppress(InputError):  # Trying the first reading reports it.
        arrays = next(open_data(data, data_spec).read()).inputs
        whole = {name for name, array in arrays.items() if (array == np.rint(array)).all()}
        found.append(tuple(replace(s, dtype="INT64") if s.name in whole else s for s in vectors))
        single = {name for name, array in arrays.items() if array.shape[1] == 1}
        found += [
            tuple(replace(spec, shape=()) if spec.name in single else spec for spec in inputs)
            for inputs in found
        ]
    return list(dict.fromkeys(found))
