"""Turning texts into a model's inputs: with its tokenizer, or as bytes if it tokenises itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.padding import Padding
from triton_parity.core.datasets.text import roles
from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array, Signature, TensorSpec

# One text, or a pair.
Texts = tuple[str, ...]

_NO_LIMIT = 1 << 24  # A tokenizer without a limit gives a huge number as its `model_max_length`.
GIVE_A_TOKENIZER = (
    "Pass --tokenizer with a hub id or a folder. Given to convert trace, it stays with the model."
)


def takes_raw_text(signature: Signature) -> bool:
    """Return whether a model takes one string, or two, as a text ensemble does."""
    return len(signature.inputs) in (1, 2) and all(
        spec.dtype == "BYTES" and spec.shape in ((), (1,)) and "image" not in spec.name.lower()
        for spec in signature.inputs
    )


def has_tokenizer(data_spec: DataSpec) -> bool:
    """Return whether a tokenizer makes the model's inputs. A speech model's only decodes."""
    stored = data_spec.processor is not None and data_spec.processor.has_tokenizer
    takes_tokens = any(map(roles.holds_tokens, data_spec.signature.inputs))
    is_for_audio = data_spec.processor is not None and data_spec.processor.has_feature_extractor
    return data_spec.tokenizer is not None or (stored and takes_tokens and not is_for_audio)


def takes_text(data_spec: DataSpec) -> bool:
    return takes_raw_text(data_spec.signature) or has_tokenizer(data_spec)


def length_limit(tokenizer: Any, inputs: Sequence[TensorSpec]) -> int | None:
    """Return the most tokens that both the tokenizer and the model's inputs allow."""
    limits = [
        spec.sizes[-1][-1]
        for spec in filter(roles.is_sequence, inputs)
        if spec.bounds or spec.shape[-1] != -1
    ]
    limit = min([*limits, int(tokenizer.model_max_length)])
    return limit if limit < _NO_LIMIT else None


@dataclass(frozen=True)
class Encoded:
    """One sample's inputs, without a batch dimension and without padding."""

    inputs: dict[str, Array]
    was_cut: bool = False


class Encoder:
    """A model's tokenizer, with its outputs matched to the model's inputs.

    Attributes:
        tokenizer: transformers' tokenizer.
        roles: What each input holds, by its name.
        max_length: The number of tokens that a text is cut to, if there is a limit.
        padding: How to pad each input.
        can_pad: False if the model could not tell padding from text, having no mask or pad token.
    """

    def __init__(self, data_spec: DataSpec) -> None:
        self._inputs = data_spec.signature.inputs
        self.roles = roles.of(self._inputs)
        self.tokenizer = tokenizer = _tokenizer_of(data_spec)
        self.max_length = length_limit(tokenizer, self._inputs)
        (self._ids,) = (spec for spec in self._inputs if self.roles[spec.name] is Role.IDS)
        marks_end = not {Role.MASK, Role.LENGTH}.isdisjoint(self.roles.values())
        self.can_pad = marks_end or tokenizer.pad_token_id is not None
        # Without a pad token, clients use the token that ends a text.
        known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        pad_id = next(each for each in known if each is not None)
        self._require_known(pad_id, "Padding")
        fills = {Role.IDS: pad_id, Role.TYPES: tokenizer.pad_token_type_id}
        self.padding = Padding(
            {
                spec.name: int(self._is_inverted(spec)) or fills.get(self.roles[spec.name], 0)
                for spec in self._inputs
            },
            left=tokenizer.padding_side == "left",
            by_batch=self.can_pad,
        )

    def encode(self, samples: Sequence[Texts], names: Sequence[str]) -> list[Encoded]:
        """Tokenise samples that are all single texts, or all pairs."""
        special = self.tokenizer.num_special_tokens_to_add(pair=len(samples[0]) == 2)
        if self.max_length is not None and self.max_length <= special:
            raise InputError(
                f"The model takes {self.max_length} token(s) at most, and the tokenizer adds "
                f"{special} of its own to each text.",
                "Convert the model with a longer --input-shape.",
            )
        encoded, samples = [], [self._shortened(texts) for texts in samples]
        outputs = self._tokenise(samples, self.max_length)
        for row, ids in enumerate(outputs[Role.IDS]):
            self._require_known(max(ids, default=0), names[row])
            # Where a tokenizer gives no types, transformers' models take them to be 0.
            types = outputs[Role.TYPES][row] if Role.TYPES in outputs else [0] * len(ids)
            inputs = {spec.name: self._array(spec, ids, types) for spec in self._inputs}
            was_cut = len(ids) == self.max_length and self._is_longer(samples[row], len(ids))
            encoded.append(Encoded(inputs, was_cut))
        return encoded

    def is_empty(self, encoded: Encoded) -> bool:
        return not encoded.inputs[self._ids.name].size

    def _shortened(self, texts: Texts) -> Texts:
        """Drop most of what would be cut from a pair of long texts anyway.

        The library pairs each piece that it cuts off one text with each that it cuts off the
        other, which takes gigabytes for two texts of 10,000 tokens.
        """
        limit, tokenizer = self.max_length, self.tokenizer
        if len(texts) == 1 or limit is None or not tokenizer.is_fast:
            return texts
        if min(map(len, texts)) <= 3 * limit:
            return texts
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        offsets = tokenizer(list(texts), **options)["offset_mapping"]
        if min(map(len, offsets)) <= 3 * limit:
            return texts
        # The longer text stays the longer, since it gets the odd token.
        is_first_longer = len(offsets[0]) > len(offsets[1])
        counts = (3 * limit, 2 * limit) if is_first_longer else (2 * limit, 3 * limit)
        parts = zip(texts, offsets, counts, strict=True)
        if tokenizer.truncation_side == "left":
            return tuple(text[spans[-count][0] :] for text, spans, count in parts)
        return tuple(text[: spans[count][1]] for text, spans, count in parts)

    def _tokenise(self, samples: Sequence[Texts], limit: int | None) -> Any:
        columns = map(list, zip(*samples, strict=True))
        try:
            return self.tokenizer(*columns, truncation=limit is not None, max_length=limit)
        except Exception as error:  # tokenizers raises a bare Exception.
            raise InputError(f"The tokenizer fails on the texts: {first_line(error)}") from None

    def _is_longer(self, texts: Texts, length: int) -> bool:
        return len(self._tokenise([texts], length + 1)[Role.IDS][0]) > length

    def _array(self, spec: TensorSpec, ids: list[int], types: list[int]) -> Array:
        values: dict[Role, Any] = {
            Role.IDS: ids,
            Role.MASK: [not self._is_inverted(spec)] * len(ids),
            Role.TYPES: types,
            Role.POSITIONS: range(len(ids)),
            Role.LENGTH: [len(ids)],
        }
        array = np.array(values[self.roles[spec.name]], spec.numpy_type)
        return array.reshape((*spec.shape[:-1], len(array)) if spec.shape else ())

    def _is_inverted(self, spec: TensorSpec) -> bool:
        return self.roles[spec.name] is Role.MASK and synthetic.marks_padding(spec)

    def _require_known(self, token_id: int, where: str) -> None:
        """An id beyond the embedding table would crash a model on a GPU."""
        spec = self._ids
        highest = spec.values[1] if spec.values else np.iinfo(spec.numpy_type).max
        if token_id > highest:
            raise InputError(
                f"{where} has the token id {token_id}, and the model's input '{spec.name}' takes "
                f"ids up to {highest}. The tokenizer has {len(self.tokenizer):,} tokens.",
                "Give the model's own tokenizer with --tokenizer. If this is it, convert the model "
                "again with the full range of ids in --input-shape.",
            )


def as_bytes(texts: Texts, signature: Signature, name: str) -> Encoded:
    """Return the inputs of a model that takes raw text."""
    if len(texts) != len(signature.inputs):
        wanted = "a pair of texts" if len(signature.inputs) == 2 else "one text"
        raise InputError(f"The model takes {wanted}, and {name} has {len(texts)}.")
    pairs = zip(signature.inputs, texts, strict=True)
    return Encoded({spec.name: np.full(spec.shape, text.encode(), object) for spec, text in pairs})


def _tokenizer_of(data_spec: DataSpec) -> Any:
    if data_spec.tokenizer is not None:
        return data_spec.tokenizer
    if data_spec.processor is None or not data_spec.processor.has_tokenizer:
        raise InputError("The data are text, and the model has no tokenizer.", GIVE_A_TOKENIZER)
    return data_spec.processor.tokenizer
