"""From a tagger's scores for each token to its tags for words and phrases.

`deploy ensemble` copies this file into the model that it generates, so it imports only numpy.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

# Whether a word begins a phrase, is inside it, ends it, or is all of it: BIO, BIOES and BILOU.
_POSITION = re.compile(r"([BIESLU])-(.+)")
_OUTSIDE = "O"


def spans_of(encoding: Any) -> list[tuple[int, int, int]]:
    """Return each token's word number, start and end. Outside the first text, the number is -1."""
    tokens = zip(encoding.word_ids, encoding.sequence_ids, encoding.offsets, strict=True)
    return [
        (word if text == 0 and word is not None else -1, start, end)
        for word, text, (start, end) in tokens
    ]


def tags_of(text: str, spans: Any, logits: Any, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the tagged phrases. A word has its first token's tag, and a phrase its words' mean."""
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    probabilities = powers / powers.sum(-1, keepdims=True)
    phrases: list[tuple[str, int, int, list[float]]] = []
    is_open = False
    for token, start, end in _words(text, spans):
        best = int(probabilities[token].argmax())
        match = _POSITION.fullmatch(labels[best])
        position, label = match.groups() if match else ("S", labels[best])
        scores = [float(probabilities[token, best])]
        if is_open and position in "IEL" and phrases[-1][0] == label:
            _, start, _, earlier = phrases.pop()
            scores = earlier + scores
        is_open = position in "BI"
        if label != _OUTSIDE:
            phrases.append((label, start, end, scores))
    return [
        {
            "text": text[start:end],
            "label": label,
            "probability": sum(scores) / len(scores),
            "start": start,
            "end": end,
        }
        for label, start, end, scores in phrases
    ]


def _words(text: str, spans: Any) -> list[tuple[int, int, int]]:
    """Return each word's first token, start and end."""
    words: list[tuple[int, int, int]] = []
    previous = None
    for token, (number, start, end) in enumerate(np.asarray(spans).tolist()):
        start = end - len(text[start:end].lstrip())  # Some tokens begin with their space.
        if number < 0 or start == end:
            continue
        # Some tokenizers take a whole text for one word, so a space ends a word too.
        if number == previous and not text[words[-1][2] : start].isspace():
            words[-1] = (*words[-1][:2], end)
        else:
            words.append((token, start, end))
        previous = number
    return words
