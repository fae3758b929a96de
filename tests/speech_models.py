"""Tiny speech models with random weights, saved as `hf:FOLDER` reads them, and clips for them."""

import json

import numpy as np
import soundfile
import torch
import transformers

RATE = 16_000
LETTERS = ("<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFG")


def save_wav2vec2(folder, head="ForCTC", *, masked=False, seed=0, **config):
    """With `masked`, it is of the kind that takes an attention mask, as the large ones do."""
    settings = transformers.Wav2Vec2Config(
        vocab_size=len(LETTERS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_kernel=(40, 16),
        conv_stride=(20, 16),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer" if masked else "group",
        initializer_range=0.3,
        **config,
    )
    torch.manual_seed(seed)
    getattr(transformers, f"Wav2Vec2{head}")(settings).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    if head == "ForCTC":
        vocabulary = folder / "vocab.json"
        vocabulary.write_text(json.dumps({letter: n for n, letter in enumerate(LETTERS)}))
        transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    return folder


def tone(seconds, rate=RATE, hertz=220):
    """A tone that swells and fades, so that it has no edge for a resampler to ring at."""
    count = round(seconds * rate)
    time = np.arange(count) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def write(path, sound, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, sound, rate, **options)
    return path
