"""Small models with the habits that an export for TensorRT can get wrong."""

from dataclasses import dataclass

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from triton_parity import convert

VARIABLE = "3,8..16,8..16"


class After(nn.Module):
    """A convolution, and then `step`."""

    def __init__(self, step):
        super().__init__()
        self.conv, self.step = nn.Conv2d(3, 4, 3, padding=1), step

    def forward(self, x):
        return self.step(self.conv(x))


def overwrite_a_half(x):
    y = torch.zeros_like(x)
    y[:, :2] = x[:, 2:]
    return y


def add_positions(x):
    positions = torch.arange(x.size(3), device=x.device)
    exact = x.float().to(device=x.device, dtype=torch.float32)
    return exact + positions.to(device=x.device, dtype=x.dtype) + positions.to(x.device).to(x)


def windows(x):
    batch, channels, height, width = x.shape
    return x.view(batch, channels, height // 4, 4, width // 4, 4).mean((3, 5))


def resized(x):
    """FP16 cannot tell neighbouring coordinates of so long a row apart."""
    size = (x.size(2) + 1, x.size(3) * 3 // 2)
    return sum(F.interpolate(x, size, mode=mode) for mode in ("nearest", "bilinear", "bicubic"))


class Skip(nn.Module):
    """Takes only multiples of 4, and shrinks the smallest to one pixel."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 4, 4), nn.ConvTranspose2d(4, 3, 4, 4)

    def forward(self, x):
        return x + self.up(self.down(x))


class Spectrum(nn.Module):
    """The power of a loud signal is beyond FP16."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", 100 * torch.hann_window(32))
        self.conv = nn.Conv1d(17, 4, 3)

    def forward(self, x):
        power = torch.stft(x, 32, window=self.window, return_complex=True).abs() ** 2
        return self.conv((power + 1).log())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, batch_first=True)

    def forward(self, x, state):
        return self.lstm(x, state)


class Echoes(nn.Module):
    """Returns its input, and one result twice."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        return y, x, y


class Detects(nn.Module):
    """Calls three of torchvision's own operators."""

    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2d(3, 18, 3), torchvision.ops.DeformConv2d(3, 4, 3)
        self.register_buffer("boxes", torch.tensor([[0.0, 0, 5, 5], [0, 0, 5, 4], [1, 4, 3, 6]]))

    def forward(self, x):
        y = self.conv(x, self.offsets(x))
        scores = torch.tensor([3.0, 2, 1]) + y.mean().tanh()
        kept = self.boxes[torchvision.ops.nms(self.boxes, scores, 0.5)]
        return torchvision.ops.roi_align(y, [kept], 2).sum(0, keepdim=True)


@dataclass(frozen=True)
class Case:
    build: object
    shape: str | tuple[str, ...] = "3,8,8"
    batch: int = 4


def after(step, shape="3,8,8", batch=4):
    return Case(lambda: After(step), shape, batch)


CASES = {
    "batch_of_two": after(overwrite_a_half, batch=2),
    "sizes_of_one_or_two": after(lambda x: x.mean((2, 3)), "3,1..2,2..3"),
    "device_and_type": after(add_positions, VARIABLE),
    "truncated_size": after(
        lambda x: x[:, :, : torch.div(x.size(2), 2, rounding_mode="trunc")], VARIABLE
    ),
    "steps": Case(Skip, "3,4..16/4,8..32/8"),
    "windows": after(windows, "3,4..16/4,8..16/4"),
    "resized": after(resized, "3,2..4,600..1400"),
    "size_as_float": after(lambda x: x / x.size(2) ** 0.5, VARIABLE),
    "stft": Case(Spectrum, "128"),
    "fft": after(lambda x: torch.fft.irfft2(2 * torch.fft.rfft2(x), s=x.shape[2:])),
    "inverse": after(lambda x: torch.linalg.inv(x + 9 * torch.eye(8))),
    "distances": after(lambda x: torch.cdist(x[:, 0], x[:, 1])),
    "recurrent_state": Case(Recurrent, ("x=3,4", "state.0=2,N,6", "state.1=2,N,6")),
    "echoes": Case(Echoes, "4"),
    "torchvision": Case(Detects, batch=0),
    "scaled_size": after(
        lambda x: F.interpolate(x, scale_factor=0.7, recompute_scale_factor=True), VARIABLE
    ),
}


def trace(name, repo):
    case = CASES[name]
    torch.manual_seed(0)
    return convert.trace(case.build(), input_shape=case.shape, max_batch_size=case.batch, repo=repo)
