"""A whole data set through a Runner, into a file: the nightly job."""

import json
from dataclasses import replace
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import ModelError
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Runner
from triton_parity.validate import runners
from triton_parity.validate.measure import data_pass, send_batches
from triton_parity.validate.runners import DataOptions


def as_lists(array: Array) -> Any:
    """For JSON. Bytes that are not UTF-8 survive as lone surrogates."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value

    return plain(array.tolist()) if array.dtype.hasobject else array.tolist()


def run_job(
    runner: Runner,
    data: Data,
    output: files.StrPath,
    *,
    data_options: DataOptions | None = None,
    progress: data_pass.Progress = data_pass.silent,
) -> int:
    """Write a JSON line of `sample` and `outputs` for each sample, in order, and return the count.

    The file appears only once it is whole.
    """
    wanted = replace(runners.wanted_by([runner], data_options or DataOptions()), labelled=False)
    # A job judges nothing: the answer to a sample with NaN is whatever the model says.
    dataset = open_data(data, wanted, allow_non_finite=True)
    done = 0
    with files.replacing(output) as temporary, temporary.open("w") as file:
        for batch, (get,) in send_batches.answers(dataset, [runner]):
            answer = {name: as_lists(array) for name, array in get().items()}
            if any(len(values) != len(batch) for values in answer.values()):
                raise ModelError(
                    f"{runner.identity} did not return one row for each of {len(batch)} samples."
                )
            for row, sample in enumerate(batch.names):
                outputs = {name: values[row] for name, values in answer.items()}
                file.write(json.dumps({"sample": sample, "outputs": outputs}) + "\n")
            progress(done := done + len(batch), dataset.size)
    return done
