"""The demo's data and network: generated images of shapes, and a small CIFAR-style ResNet."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from triton_parity.core.signature import Array

CLASSES = ("disc", "ring", "square", "triangle", "cross", "bars")
MEAN = (0.3, 0.3, 0.3)
STD = (0.25, 0.25, 0.25)


def draw(count: int, seed: int) -> tuple[Array, Array]:
    """Return bright shapes on dark noise, as uint8 [count, 32, 32, 3], and their classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(CLASSES), size=count)
    images = rng.integers(0, 110, (count, 32, 32, 3), np.uint8)
    for index, label in enumerate(labels):
        image = Image.fromarray(images[index])
        pen, colour = ImageDraw.Draw(image), tuple(rng.integers(130, 256, 3).tolist())
        x, y, r = map(int, rng.integers((12, 12, 7), (21, 21, 12)))
        box = (x - r, y - r, x + r, y + r)
        match CLASSES[label]:
            case "disc":
                pen.ellipse(box, colour)
            case "ring":
                pen.ellipse(box, outline=colour, width=3)
            case "square":
                pen.rectangle(box, colour)
            case "triangle":
                pen.regular_polygon((x, y, r + 2), 3, fill=colour)
            case "cross":
                pen.line(box, colour, 3)
                pen.line((x - r, y + r, x + r, y - r), colour, 3)
            case _:
                for row in range(y - r, y + r, 5):
                    pen.line((x - r, row, x + r, row), colour, 2)
        images[index] = np.asarray(image)
    return images, labels


def _conv_bn(in_channels: int, channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)
    )


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _conv_bn(channels, channels), _conv_bn(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(self.first(x).relu()))


def network() -> nn.Sequential:
    stages = (_conv_bn(3, 16, 2), nn.ReLU(), Block(16), _conv_bn(16, 32, 2), nn.ReLU(), Block(32))
    return nn.Sequential(
        *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(CLASSES))
    )


def train(steps: int = 150) -> nn.Sequential:
    images, labels = draw(3000, seed=0)
    inputs = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - MEAN[0]) / STD[0]
    targets = torch.from_numpy(labels)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = network()
        optimiser = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
        for rows in torch.randint(len(inputs), (steps, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def damage(model: nn.Sequential) -> None:
    """Zero one channel of the last convolution: a fault too small to show in the accuracy."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    with torch.no_grad():
        convolutions[-1].weight[0] = 0
