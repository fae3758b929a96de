"""The inputs of a module or a function that is known only to take what a tokenizer gives."""

from dataclasses import replace
from typing import Any

from triton_parity.core.datasets.batches import Batch, DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.datasets.text import encoding
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.sources.flatten_io import Parameters

# Two batches of different lengths show which of an output's sizes vary.
_EXAMPLES = ("a b c d e f g h i", "a b", "a b c", "a")


def inputs_for(parameters: Parameters, tokenizer: Any) -> tuple[TensorSpec, ...]:
    """Return the parameters that are required, or that the tokenizer has something for."""
    offered = (*tokenizer.model_input_names, "mask")
    names = [
        name
        for place, name in enumerate(parameters.names)
        if place == 0 or name in parameters.required or name in offered
    ]
    limit = encoding.length_limit(tokenizer, ())
    sequence = TensorSpec("", "INT64", (-1,), bounds=((1, limit),) if limit else ())
    return tuple(
        TensorSpec(name, "INT64", ()) if "len" in name else replace(sequence, name=name)
        for name in names or tokenizer.model_input_names
    )


def examples(inputs: tuple[TensorSpec, ...], tokenizer: Any) -> list[Batch]:
    data_spec = DataSpec(Signature(inputs, (), max_batch_size=2), tokenizer=tokenizer)
    return list(open_data(_EXAMPLES, data_spec).batches(2))
