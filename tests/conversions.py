"""Sound and faulty conversions of the demo's classifier, as model files in a repository.

A case's label follows from what the conversion does, not from what `compare` says about it. Never
adjust a case to change its verdict. Report a wrong verdict in the manual instead.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from helpers import config, put
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from triton_parity import convert
from triton_parity.cli import demo_model

CLASS_COUNT = len(demo_model.CLASSES)
CONFIG = config("input__0:FP32:3,32,32", f"output__0:FP32:{CLASS_COUNT}", batch=16)


@dataclass(frozen=True)
class Case:
    """One conversion.

    Attributes:
        verdict: "pass" for a sound conversion, and "fail" for a faulty one.
        reason: What the conversion does.
        build: Makes the module from a copy of the trained model. None if the tool publishes it.
        config: The text of its `config.pbtxt`.
    """

    verdict: str
    reason: str
    build: Callable[[nn.Sequential], nn.Module] | None = None
    config: str = CONFIG


CASES = {
    "fp16": Case("pass", "The simulated FP16 model, from `convert fp16`."),
    "frozen": Case("pass", "The FP32 variant from `convert freeze`, held to FP32's tolerances."),
}
# This fault measures 1.04 to 1.76 times its tolerance, depending on the CPU kernels that trained
# the model, so another machine may miss it. It must still stand well clear of every sound case.
MARGINAL = "wrong_epsilon"


def write_all(model, repo):
    """Add every case to `repo`, which must hold the `shapes` fixture's `pt` and `fp16` already."""
    convert.freeze(repo=repo)
    for name, case in CASES.items():
        if case.build:
            put(repo, name, build(name, model), case.config)


def build(name, model):
    """Return the module of one case, and leave `model` unchanged."""
    with torch.no_grad():
        return CASES[name].build(copy.deepcopy(model))


def images(count, seed):
    """Return preprocessed images and their labels."""
    pixels, labels = demo_model.draw(count, seed)
    scaled = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    return (scaled - demo_model.MEAN[0]) / demo_model.STD[0], torch.from_numpy(labels)


def _case(verdict, config=CONFIG):
    """Register a function as a case. Its docstring is the reason."""

    def register(function):
        CASES[function.__name__] = Case(verdict, function.__doc__, function, config)
        return function

    return register


def _layers(model, kind):
    return [layer for layer in model.modules() if isinstance(layer, kind)]


class InPrecision(nn.Module):
    """Computes in `dtype`, and takes and returns FP32."""

    def __init__(self, model, dtype):
        super().__init__()
        self.model = model.to(dtype)
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.to(self.dtype)).float()


class Apply(nn.Module):
    """A function of one tensor, as a layer."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


# Sound conversions.


@_case("pass")
def native_half(model):
    """Weights and arithmetic are FP16, and the input and output are FP32."""
    return InPrecision(model, torch.float16)


@_case("pass")
def folded(model):
    """Each BatchNorm is folded into the convolution before it."""
    for unit in _layers(model, nn.Sequential):
        if isinstance(unit[0], nn.Conv2d):
            unit[0] = fuse_conv_bn_eval(unit[0], unit[1])
            unit[1] = nn.Identity()
    return model


@_case("pass")
def channels_last(model):
    """Weights and activations use the channels-last memory layout."""

    def to_channels_last(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)

    return nn.Sequential(Apply(to_channels_last), model.to(memory_format=torch.channels_last))


@_case("pass", config("image:FP32:3,32,32", f"logits:FP32:{CLASS_COUNT}", batch=5))
def scripted(model):
    """Scripted instead of traced, with other tensor names and another batch limit."""
    return model


# Faults that change the numbers a little.


@_case("fail")
def wrong_epsilon(model):
    """BatchNorm has Keras's default epsilon of 1e-3, and was trained with PyTorch's 1e-5."""
    for layer in _layers(model, nn.BatchNorm2d):
        layer.eps = 1e-3
    return model


@_case("fail")
def bfloat16(model):
    """It computes in BF16, where FP16 was claimed."""
    return InPrecision(model, torch.bfloat16)


@_case("fail")
def int8_weights(model):
    """The convolutions' weights are rounded to 8 bits, with a scale for each channel."""
    for layer in _layers(model, nn.Conv2d):
        scale = layer.weight.abs().amax((1, 2, 3), keepdim=True) / 127
        layer.weight.copy_((layer.weight / scale).round() * scale)
    return model


@_case("fail")
def mixed_checkpoints(model):
    """One convolution comes from another checkpoint, ten steps of fine-tuning away."""
    tuned = copy.deepcopy(model)
    optimiser = torch.optim.AdamW(tuned.parameters(), lr=1e-4)
    inputs, labels = images(320, seed=2)
    with torch.enable_grad():
        for batch, targets in zip(inputs.split(32), labels.split(32), strict=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(tuned(batch), targets).backward()
            optimiser.step()
    _layers(model, nn.Conv2d)[-1].weight.copy_(_layers(tuned, nn.Conv2d)[-1].weight)
    return model


@_case("fail")
def drifted_statistics(model):
    """One batch ran before `eval()` was called, and moved BatchNorm's running statistics."""
    model.train()(images(64, seed=3)[0])
    return model.eval()


@_case("fail")
def dropped_bias(model):
    """The last layer's bias was lost, as `load_state_dict(strict=False)` allows."""
    model[-1].bias.zero_()
    return model


# Faults that only some samples or some batch sizes show.


@_case("fail")
def clipped_features(model):
    """Features saturate at the largest value in 100 calibration images, which few others exceed."""
    features, head = model[:-1], model[-1]
    largest = features(images(100, seed=4)[0]).max().item()
    return nn.Sequential(features, nn.Hardtanh(-largest, largest), head)


@_case("fail")
def squeezed_batch(model):
    """`squeeze()` replaces `flatten(1)`, and drops the batch dimension from a batch of one."""

    def squeeze(x: Tensor) -> Tensor:
        return x.squeeze()

    model[-2] = Apply(squeeze)
    return model


@_case("fail")
def guessed_layout(model):
    """Scores are transposed if they look classes-first, which scrambles only a batch of six."""

    def classes_last(scores: Tensor) -> Tensor:
        return scores.t() if scores.size(0) == scores.size(1) else scores

    return nn.Sequential(model, Apply(classes_last))


# Faults that change what the model computes.


@_case("fail")
def training_mode(model):
    """It was saved without `eval()`, so BatchNorm uses each batch's own statistics."""
    return torch.jit.script(model.train())


@_case("fail")
def bgr(model):
    """The first convolution expects OpenCV's channel order."""
    first = _layers(model, nn.Conv2d)[0]
    first.weight.copy_(first.weight.flip(1))
    return model


@_case("fail")
def same_padding(model):
    """Strided convolutions pad only the right and the bottom, as TensorFlow's "SAME" does."""
    for unit in _layers(model, nn.Sequential):
        if isinstance(unit[0], nn.Conv2d) and unit[0].stride == (2, 2):
            unit[0].padding = (0, 0)
            unit.insert(0, nn.ZeroPad2d((0, 1, 0, 1)))
    return model


@_case("fail")
def softmax_inside(model):
    """It returns probabilities, and the reference returns logits."""
    return nn.Sequential(model, nn.Softmax(1))


@_case("fail")
def sorted_classes(model):
    """The classes are in alphabetical order, as `ImageFolder` numbers them."""
    order = [demo_model.CLASSES.index(name) for name in sorted(demo_model.CLASSES)]
    head = model[-1]
    head.weight.copy_(head.weight[order])
    head.bias.copy_(head.bias[order])
    return model
