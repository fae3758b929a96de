"""Small models for the tests of INT8, and of the search for a wrong layer."""

import copy
from collections import Counter

import numpy as np
import torch
from torch import nn

from triton_parity.runtime.onnx import library


class Outlier(nn.Module):
    """One feature is huge and means nothing, so that INT8 leaves `reader` no steps for the rest."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.reader, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 6)
        self.stem.bias.data[0] = 400
        self.reader.weight.data[:, 0] = 0
        self.reader.weight.data *= 3

    def forward(self, x):
        return self.head(self.reader(self.stem(x).relu()).tanh())


class Attention(nn.Module):
    """Tokens and a mask of any length. With `fused`, other operators compute the same."""

    def __init__(self, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.fused, self.embed, self.norm = fused, nn.Embedding(50, 16), nn.LayerNorm(16)
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.head = nn.Linear(16, 5)

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        q, k, v = self.query(x), self.key(x), self.value(x)
        if self.fused:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None] > 0)
        else:
            scores = q @ k.transpose(1, 2) / 4 + (1 - mask[:, None]) * -1e9
            mixed = scores.softmax(-1) @ v
        return self.head(self.norm(x + self.out(mixed)))


def sentences(count, length, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(2, length + 1, (count, 1))
    return {"tokens": rng.integers(0, 50, (count, length)), "mask": mask.astype("i8")}


def vectors(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 8), "f4")


def pixels(shapes, rows):
    """The `shapes` fixture's images, as its model takes them."""
    scaled = (shapes.images[rows] / 255 - shapes.steps.mean) / shapes.steps.std
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), "f4")


def kernels(file, folder):
    """The operators that ONNX Runtime really runs."""
    runtime = library.load("onnxruntime")
    options = runtime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    runtime.InferenceSession(file, options)
    return Counter(
        node.op_type for node in library.load("onnx").load(folder / "fused.onnx").graph.node
    )


def with_noise(model, module, share):
    noisy = copy.deepcopy(model)
    weight = noisy.get_submodule(module).weight
    weight.data *= 1 + share * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return noisy
