"""Small models that do things which tracing or FP16 gets wrong. Most take [N, 6]."""

import dataclasses
import random
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Plain(nn.Module):
    def __init__(self, classes: int = 3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.head = nn.Linear(8, classes)

    def scores(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x)


@dataclasses.dataclass
class Result:
    scores: Tensor
    extra: dict
    nothing: None = None


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Structured(Plain):
    def forward(self, x):
        return Result(self.scores(x), {"range": Pair(x.amin(1), x.amax(1)), "best": [x.argmax(1)]})


class Defaults(Plain):
    def forward(self, x: Tensor, shift: Tensor | None = None, times: int = 3):
        return self.scores(x if shift is None else x + shift) * times


class WritesInput(Plain):
    def forward(self, x):
        x *= 2
        return self.scores(x)


class HarmlessWarning(Plain):
    def forward(self, x):
        assert x.shape[1] == 6
        return self.scores(x)


class UsesLen(Plain):
    def forward(self, x):
        return self.scores(x).reshape(len(x), -1)


class LoopsOverRows(Plain):
    def forward(self, x):
        return torch.cat([self.scores(x[row : row + 1]) for row in range(x.size(0))])


class RareBranch(Plain):
    """No test input reaches the other side."""

    def forward(self, x):
        rows = [row * 0 if row[0, 0] == 1234.5 else row for row in x.split(1)]
        return {"scores": self.scores(torch.cat(rows))}


class BranchOnBatch(Plain):
    def forward(self, x):
        if x.size(0) == 5:
            return self.scores(x)[:5]
        return self.scores(x)[: int(x.size(0))]


class Offsets(nn.Module):
    def forward(self, size, like: Tensor):
        return like + torch.arange(size, device=like.device)


class MakesTensors(Plain):
    def __init__(self):
        super().__init__()
        self.offsets = Offsets()

    def forward(self, x):
        return self.offsets(3, self.scores(x)) * torch.ones(1, device=x.device)


class Noisy(Plain):
    def forward(self, x):
        return self.scores(x + 0.01 * torch.randn_like(x))  # the culprit


class PythonRandom(Plain):
    def forward(self, x):
        return self.scores(x) + random.random()  # the culprit


class Counts(Plain):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.scores(x) + self.calls  # the culprit


class Squeezes(Plain):
    def forward(self, x):
        scores = self.scores(x).squeeze()  # the culprit
        return scores + 1


class Normalises(Plain):
    def forward(self, x):
        x = x / x.abs().max()  # the culprit
        return self.scores(x)


class LeaksALittle(Plain):
    def forward(self, x):
        x = x + 0.002 * x.roll(1, 0) - 0.002 * x  # the culprit
        return self.scores(x)


class ThroughNumpy(Plain):
    def forward(self, x):
        x = torch.as_tensor(x.numpy() + 1)  # the culprit
        return self.scores(x)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, tokens, mask):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x).tanh()
        weights = x.sum(-1).masked_fill(mask == 0, -1e9).softmax(1)
        return {"embedding": (x * weights[..., None]).sum(1), "weights": weights}


class TakesDict(nn.Module):
    def forward(self, batch):
        return batch["a"] - 2 * batch["b"]


class Norm(nn.Module):
    def __init__(self, careful=False):
        super().__init__()
        self.careful = careful

    def forward(self, x):
        x = (x.float() if self.careful else x) * 3000
        return x / (x * x).mean(1, keepdim=True).sqrt()


class Overflows(Plain):
    def __init__(self, careful=False):
        super().__init__()
        self.norm = Norm(careful)

    def forward(self, x):
        return self.scores(self.norm(x))


class Faint(nn.Module):
    def forward(self, x):
        return (x * 1e-4 * 1e-5) * 1e4 * 1e4 * 10


class Underflows(Plain):
    def __init__(self):
        super().__init__()
        self.faint = Faint()

    def forward(self, x):
        return self.scores(self.faint(x))


class OverflowsAtTheTop(Plain):
    def forward(self, x):
        return self.scores(x * 1e6 / 1e6)


class Inverts(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1)


class Unconvertible(Plain):
    def __init__(self):
        super().__init__()
        self.special = Inverts()

    def forward(self, x):
        return self.head(self.special(self.body(x)))


class Shuffles(nn.Module):
    """Computes with its input's sizes."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        x = self.conv(x)
        n, c, h, w = x.shape
        x = x.view(n, 2, c // 2, h * w).transpose(1, 2).reshape(n, c, h, w)
        x[:, 0] += 1
        return x.mean((2, 3))


class Masks(Plain):
    def forward(self, x):
        return self.scores(x).masked_fill(x[:, :3] > 0, -1e9)


class MasksNoisily(Masks):
    def forward(self, x):
        return super().forward(x) + 0.01 * torch.randn(3)  # the culprit
