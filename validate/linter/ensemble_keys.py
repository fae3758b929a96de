"""Finding keys that an ensemble's step maps more than once. Parsers silently keep the last."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from triton_parity.core.errors import listing
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.findings import Finding, error, warning

_FIXES = {
    "input_map": "Keep one. The key is the model's input, and the value is the ensemble's tensor.",
    "output_map": "Keep one. Map an output to one tensor, which any number of steps can read.",
}


def check(text: str) -> Iterator[Finding]:
    """Find repeated keys in `input_map` and `output_map`. The text must be a config that parses."""
    config = text_format.Parse(text, _config_with_lists()())
    for step in config.ensemble_scheduling.step:
        for field, fix in _FIXES.items():
            values: dict[str, list[str]] = {}
            for entry in getattr(step, field):
                values.setdefault(entry.key, []).append(entry.value)
            for key, mapped in values.items():
                where = f"{field} of the step '{step.model_name}' repeats the key '{key}'"
                if len(set(mapped)) > 1:
                    names = listing(map(repr, mapped))
                    yield error("ensemble", f"{where}; of {names}, Triton keeps the last", fix)
                elif len(mapped) > 1:
                    yield warning("ensemble", f"{where}, with the same value", fix)


@functools.cache
def _config_with_lists() -> Any:
    """Return the config's message class, with a step's maps as lists, which keep every entry."""
    original = configs.new().DESCRIPTOR
    schema = descriptor_pb2.FileDescriptorProto()
    original.file.CopyToProto(schema)
    ensembling = next(each for each in schema.message_type if each.name == "ModelEnsembling")
    for step in ensembling.nested_type:
        for entry in step.nested_type:
            entry.options.map_entry = False
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(original.full_name))
