"""The inputs of a module or a function that is known only to take what a tokenizer gives."""

from typing import Any

from triton_parity.core.datasets.batches import Batch, DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.datasets.text import encoding
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.sources.flatten_io import Parameters
from triton_parity.runtime.sources.hugging_face import tokenizers

# Two batches of different lengths show which of an output's sizes vary.
_EXAMPLES = ("a b c d e f g h i", "a b", "a b c", "a")


def inputs_for(parameters: Parameters, tokenizer: Any) -> tuple[TensorSpec, ...]:
    longest = encoding.length_limit(tokenizer, ())
    return tokenizers.inputs_for(tokenizer, parameters, longest, len(tokenizer))


def examples(inputs: tuple[TensorSpec, ...], tokenizer: Any) -> list[Batch]:
    data_spec = DataSpec(Signature(inputs, (), max_batch_size=2), tokenizer=tokenizer)
    return list(open_data(_EXAMPLES, data_spec).batches(2))
