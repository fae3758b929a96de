"""Which of a tokenizer's outputs feeds each input of a model, whatever the inputs are called."""

import re
from collections.abc import Sequence
from enum import StrEnum

from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import TensorSpec


class Role(StrEnum):
    """What an input holds. The first three have the names that a tokenizer gives them."""

    IDS = "input_ids"
    MASK = "attention_mask"
    TYPES = "token_type_ids"
    POSITIONS = "position_ids"
    LENGTH = "length"  # The number of tokens, as a recurrent model takes it.


_NAMES = {
    Role.MASK: r"mask|^att(n|ention)?$",
    Role.TYPES: r"type|segment|^segs?(_|$)|^tt",
    Role.POSITIONS: r"position|^pos(_|$)",
    Role.IDS: r"(^|_)ids?($|_)|token|word|text|^(x|src|inputs?)$",
}
_UNNAMED = r"(input|arg|in|x)s?[_.]*\d+"
_USUAL_ORDER = (Role.IDS, Role.MASK, Role.TYPES)
_HINT = (
    "Text can feed inputs named like input_ids, attention_mask, token_type_ids, position_ids and "
    "lengths. For any other, prepare the inputs yourself, and pass them as an .npz file."
)


def is_sequence(spec: TensorSpec) -> bool:
    return bool(spec.shape) and spec.shape[-1] != 1 and all(size == 1 for size in spec.shape[:-1])


def holds_tokens(spec: TensorSpec) -> bool:
    return is_sequence(spec) and "INT" in spec.dtype


def of(inputs: Sequence[TensorSpec]) -> dict[str, Role]:
    """Return each input's role, by its name. Inputs such as `input__1` take the usual order."""
    named = {spec.name: _by_name(spec) for spec in inputs}
    free = [role for role in _USUAL_ORDER if role not in named.values()]
    roles: dict[str, Role] = {}
    for spec in inputs:
        role = named[spec.name]
        if role is None and free and is_sequence(spec):
            is_unnamed = re.fullmatch(_UNNAMED, spec.name, re.IGNORECASE)
            if is_unnamed or (free[0] is Role.IDS and holds_tokens(spec)):
                role = free.pop(0)
        if role is None or role in roles.values() or (role is Role.IDS and not holds_tokens(spec)):
            raise InputError(f"A tokenizer gives nothing for the model's input {spec}.", _HINT)
        roles[spec.name] = role
    if Role.IDS not in roles.values():
        raise InputError(f"No input of the model takes token ids: {listing(inputs)}.", _HINT)
    return roles


def _by_name(spec: TensorSpec) -> Role | None:
    name = spec.name.lower()
    if spec.shape in ((), (1,)):
        return Role.LENGTH if re.search("len|count|n_tok|num_tok", name) else None
    if not is_sequence(spec):
        return None
    return next((role for role, pattern in _NAMES.items() if re.search(pattern, name)), None)
