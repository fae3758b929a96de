"""Loading the tokenizer of a hub model, or the one that `--tokenizer` names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError, UnavailableError, first_line, missing_extra
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import hub_error

if TYPE_CHECKING:
    from triton_parity.runtime.sources.flatten_io import Parameters

NOTE = "tokenizer"  # The topic of the note that a hub model has none.
_HINT = "Give a hub model's id, or a folder that a tokenizer's save_pretrained() wrote."


def load(name: str, location: Mapping[str, Any]) -> Any:
    """Return a tokenizer that later commands can load without the network or remote code."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    if Path(name).is_file():
        raise InputError(f"The tokenizer {name} is a file.", _HINT)
    if not Path(name).is_dir() and (name.startswith((".", "/")) or name.count("/") > 1):
        raise InputError(f"The tokenizer's folder {name} does not exist.", _HINT)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, **location
        )
    except Exception as error:  # Each HTTP library has its own tree of errors.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The tokenizer of {name} needs remote code, which is never run."
            ) from None
        problem = hub_error(name, error)
        if isinstance(problem, UnavailableError) and not Path(name).is_dir():
            raise problem from None
        message = f"Cannot load a tokenizer from {name}: {first_line(error).rstrip('.: ')}."
        raise InputError(message, _HINT) from None
    # Given only a config, transformers makes a tokenizer that knows no words.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) <= 1:
        raise InputError(f"{name} has no tokenizer files.", _HINT)
    return tokenizer


def is_tokenizer(processor: Any) -> bool:
    return hasattr(processor, "get_vocab")


def inputs_for(
    tokenizer: Any, parameters: "Parameters", longest: int | None, rows: int
) -> tuple[TensorSpec, ...]:
    """Return an input for each parameter that is required, or that the tokenizer can feed.

    `longest` is the most tokens in a text, and `rows` the size of the model's embedding table.
    """
    given = [each.value for each in Role if each.value in tokenizer.model_input_names]
    first, *rest = [
        name
        for place, name in enumerate(parameters.names)
        if place == 0 or name in (*parameters.required, *given, "mask")
    ] or given
    bounds = ((1, longest),) if longest else ()
    ids = TensorSpec(first, "INT64", (-1,), bounds, (0, min(rows, len(tokenizer)) - 1))

    def other(name: str) -> TensorSpec:
        if "len" in name:
            return TensorSpec(name, "INT64", ())
        return replace(ids, name=name, dtype="BOOL" if "pad" in name else "INT64", values=(0, 1))

    return (ids, *map(other, rest))
