"""Tiny BERT-like models with a tokenizer, saved as the hub saves them. They need no network."""

import random
import string
from pathlib import Path
from typing import Any

WORDS = (
    *("the", "a", "film", "plot", "actor", "music", "was", "is", "not", "very", "and", "but"),
    *("good", "bad", "dull", "fine", "long", "who", "what", "wrote", "it", "paris", "london"),
)
SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_PIECES = (*string.ascii_lowercase, *string.digits)
VOCABULARY = tuple(
    dict.fromkeys([*SPECIAL, *WORDS, *_PIECES, *(f"##{each}" for each in _PIECES), *".,!?'\""])
)
CLASSES = ("NEGATIVE", "POSITIVE")
MAX_TOKENS = 64


def tokenizer(vocabulary: tuple[str, ...] = VOCABULARY, **options: Any) -> Any:
    import transformers

    vocab = {token: number for number, token in enumerate(vocabulary)}
    return transformers.BertTokenizer(vocab=vocab, **{"model_max_length": MAX_TOKENS, **options})


def save_bert(
    folder: Path,
    architecture: str = "BertForSequenceClassification",
    classes: tuple[str, ...] = CLASSES,
    *,
    seed: int = 0,
    **config: Any,
) -> Path:
    """Save a model and its tokenizer, for use as `hf:FOLDER`. `config` changes the BertConfig."""
    import torch
    import transformers

    defaults = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": MAX_TOKENS,
        "initializer_range": 0.3,  # With BERT's own, every text would get much the same answer.
        "id2label": dict(enumerate(classes)),
        "label2id": {name: number for number, name in enumerate(classes)},
    }
    settings = transformers.BertConfig(**defaults | config)
    torch.manual_seed(seed)
    getattr(transformers, architecture)(settings).save_pretrained(folder)
    tokenizer(model_max_length=settings.max_position_embeddings).save_pretrained(folder)
    return folder


def sentences(count: int, seed: int = 0, most_words: int = 12) -> list[str]:
    """Return repeatable sentences of different lengths."""
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(WORDS, k=rng.randint(2, most_words))).capitalize() + "."
        for _ in range(count)
    ]
