"""Loading the tokenizer of a hub model, or the one that `--tokenizer` names."""

from collections.abc import Mapping
from typing import Any

from triton_parity.core.errors import InputError, first_line, missing_extra

_HINT = "Give a hub model's id, or a folder that a tokenizer's save_pretrained() wrote."


def load(name: str, options: Mapping[str, Any]) -> Any:
    """Return a tokenizer that later commands can load without the network or remote code."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, **{**options, "trust_remote_code": False}
        )
    except Exception as error:  # Each HTTP library has its own tree of errors.
        problem = first_line(error).rstrip(".")
        raise InputError(f"Cannot load a tokenizer from {name}: {problem}.", _HINT) from None
    # Given only a config, transformers makes a tokenizer that knows no words.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) <= 1:
        raise InputError(f"{name} has no tokenizer files.", _HINT)
    return tokenizer
