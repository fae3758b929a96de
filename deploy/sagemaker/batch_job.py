"""Running a whole data set through a Runner, and writing the outputs to a file."""

import json
from dataclasses import replace
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import ModelError
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Runner
from triton_parity.validate.measure import data_pass, send_batches
from triton_parity.validate.model_data import DataOptions, data_spec_for


def as_lists(array: Array) -> Any:
    """Return an array as nested lists for JSON. Bytes that are not UTF-8 become lone surrogates."""

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value

    return decoded(array.tolist()) if array.dtype.hasobject else array.tolist()


def run_job(
    runner: Runner,
    data: Data,
    output: files.StrPath,
    *,
    data_options: DataOptions | None = None,
    progress: data_pass.Progress = data_pass.silent,
) -> int:
    """Run every sample through a model, write the outputs in order, and return the sample count.

    Args:
        runner: The model, such as an AsyncEndpoint.
        data: The samples, in any form that `compare` takes.
        output: The file for JSON lines of `sample` and `outputs`. It appears only when complete.
        data_options: How to read the data.
        progress: Called after each batch with the number of samples done, and the total.
    """
    data_spec = replace(data_spec_for([runner], data_options or DataOptions()), labelled=False)
    # A job compares nothing, so a sample with NaN is sent like any other.
    dataset = open_data(data, data_spec, allow_non_finite=True)
    done = 0
    with files.replacing(output) as temporary, temporary.open("w") as file:
        for batch, (get_answer,) in send_batches.answers(dataset, [runner]):
            answer = {name: as_lists(array) for name, array in get_answer().items()}
            if any(len(values) != len(batch) for values in answer.values()):
                raise ModelError(
                    f"{runner.identity} did not return one row for each of {len(batch)} samples."
                )
            for row, sample in enumerate(batch.names):
                outputs = {name: values[row] for name, values in answer.items()}
                file.write(json.dumps({"sample": sample, "outputs": outputs}) + "\n")
            done += len(batch)
            progress(done, dataset.size)
    dataset.log_notes()
    return done
