"""What a tokenizer or a feature extractor does, in a form that can be compared and stored.

Their files will not do for that, since each release of transformers writes them differently.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.tables import remembered

_PROBES = {
    "a plain text": ("the film was good",),
    "capitals": ("The Film was GOOD",),
    "accents": ("café naïve ﬁne",),
    "digits and punctuation": ("it's 3.14, isn't it?!",),
    "spaces": (" a  film\twas\ngood ",),
    "other scripts": ("日本語 фильм 🙂",),
    "long words": ("unquestionably tokenisable antidisestablishmentarianism",),
    "a pair": ("who wrote it", "the actor"),
}
# These say what saved a feature extractor, and not what it does.
_NOT_SETTINGS = ("processor_class", "transformers_version", "auto_map", "feature_extractor_type")
LENGTH_LIMIT = "length limit"


@dataclass(frozen=True)
class Traits:
    """Each trait by its name, as text. Two processors agree if the traits that both have do."""

    sha256: str = ""  # Of the files. If two are equal, there is no need to load either.
    tokenizer: dict[str, str] = field(default_factory=dict)
    feature_extractor: dict[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()  # The headings that feed a table model's inputs, in order.


def sha256(processor: Processor) -> str:
    return _digest({name: files.sha256(path) for name, path in processor.files.items()})


def of(processor: Processor) -> Traits:
    return Traits(
        sha256(processor),
        _of_tokenizer(processor.tokenizer) if processor.has_tokenizer else {},
        _of_extractor(processor.feature_extractor) if processor.has_feature_extractor else {},
        tuple(each for feed in remembered.load(processor).inputs.values() for each in feed),
    )


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _of_tokenizer(tokenizer: Any) -> dict[str, str]:
    vocabulary = tokenizer.get_vocab()
    traits = {"vocabulary": f"{len(vocabulary):,} tokens with the hash {_digest(vocabulary)[:12]}"}
    for what, texts in _PROBES.items():
        encoded = tokenizer(*texts, verbose=False)
        shown = " and ".join(map(ascii, texts))
        tokens = tokenizer.convert_ids_to_tokens(encoded["input_ids"])
        traits[f"result for {what} ({shown})"] = repr(" ".join(map(str, tokens)))
        if len(texts) == 2 and "token_type_ids" in encoded:
            traits["result for a pair's types"] = " ".join(map(str, encoded["token_type_ids"]))
    if tokenizer.pad_token_id is not None:
        traits["pad token"] = str(tokenizer.pad_token)
    return traits | {
        "padding side": tokenizer.padding_side,
        "truncation side": tokenizer.truncation_side,
        LENGTH_LIMIT: str(int(tokenizer.model_max_length)),
    }


def _of_extractor(extractor: Any) -> dict[str, str]:
    traits = {"class": type(extractor).__name__}
    for name, value in extractor.to_dict().items():
        if name.lstrip("_") not in _NOT_SETTINGS and isinstance(value, str | int | float):
            traits[name] = str(value) if isinstance(value, str | bool) else f"{value:g}"
    return traits
