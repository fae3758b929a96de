"""The layers that turn a text's token vectors into one embedding."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Embedder(nn.Module):
    """Pools the real tokens in each of `modes`, joins the results, and applies `layers`."""

    def __init__(self, modes: Sequence[str], layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.modes, self.layers = tuple(modes), nn.ModuleList(layers)

    def forward(self, outputs: Mapping[str, Tensor], tokens: Tensor, mask: Tensor | None) -> Tensor:
        real = torch.ones_like(tokens[..., :1]) if mask is None else mask.unsqueeze(-1)
        pooled = [_pool(mode, tokens, real.to(tokens.dtype)) for mode in self.modes]
        vector = torch.cat(pooled, dim=-1) if len(pooled) > 1 else pooled[0]
        for layer in self.layers:
            vector = layer(vector)
        return vector


def _pool(mode: str, tokens: Tensor, real: Tensor) -> Tensor:
    """Pool [batch, length, size]. `real` is [batch, length, 1], and 0 at padding on either side."""
    if mode == "max":
        # Padding gets the smallest value. Minus infinity would make an all-padding row NaN.
        return torch.where(real > 0, tokens, tokens.amin(1, keepdim=True)).amax(1)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        count = real.sum(1, keepdim=True).clamp(min=1)
        weights = real / (count if mode == "mean" else count.sqrt())
        return (tokens * weights).sum(1)
    # TensorRT's converter has no cumsum over a variable length, so positions come from a range.
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None, :, None]
    last = (positions * real.long()).amax(1, keepdim=True)
    first = torch.where(real > 0, positions, last).amin(1, keepdim=True)
    if mode == "weightedmean":
        # The ranks are scaled first, since their sum would overflow in FP16.
        shares = real * (positions - first + 1).to(real.dtype) / (last - first + 1).to(real.dtype)
        weights = shares / shares.sum(1, keepdim=True).clamp(min=1)
    else:
        weights = real * (positions == (first if mode == "cls" else last)).to(real.dtype)
    return (tokens * weights).sum(1)


class Dense(nn.Module):
    """A linear layer and its activation. The attributes have the names of the saved weights."""

    def __init__(self, linear: nn.Linear, activation: nn.Module, *, adds_input: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = linear, activation
        self.residual: nn.Module | None = None
        if adds_input:
            sizes = (linear.in_features, linear.out_features)
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vector))
        return result if self.residual is None else result + self.residual(vector)


class Normalize(nn.Module):
    def forward(self, vector: Tensor) -> Tensor:
        return nn.functional.normalize(vector, dim=-1)


class Truncate(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, vector: Tensor) -> Tensor:
        return vector[:, : self.size]
