"""torchvision's detectors, which take a list of images and return a list of dicts."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from triton_parity.core import tasks
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources.hubs import LoadedModel

_PACKAGE = "torchvision.models.detection."


class Detector(nn.Module):
    """Takes a batch of images, and pads each one's detections with zeros to `most` rows."""

    def __init__(self, model: nn.Module, most: int) -> None:
        super().__init__()
        self.model = model
        self.most = most
        self.training = False

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        # One at a time: in a batch, rounding would reorder boxes whose scores nearly tie.
        found = [self._detect(image) for image in images.unbind(0)]
        outputs: dict[str, Tensor] = {}
        for name in ["boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores"]:
            if name in found[0]:
                outputs[name] = torch.stack([self._padded(each[name]) for each in found])
        counts = [torch.ones_like(each["labels"]).sum(0, keepdim=True) for each in found]
        outputs["num_detections"] = torch.stack(counts)
        return outputs

    def _detect(self, image: Tensor) -> dict[str, Tensor]:
        # A scripted detector returns its losses first.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self.model([image])[1][0]  # type: ignore[no-any-return]
        return self.model([image])[0]  # type: ignore[no-any-return]

    def _padded(self, rows: Tensor) -> Tensor:
        shape = list(rows.shape)
        shape[0] = self.most - shape[0]
        return torch.cat([rows, rows.new_zeros(shape)])


def is_detector(model: Any) -> bool:
    """A subclass counts too, unless it has a forward() of its own."""
    if isinstance(model, torch.jit.ScriptModule):
        transform = getattr(getattr(model, "transform", None), "original_name", None)
        kinds = [each.kind for each in script_io.arguments(model)] if transform else []
        return transform == "GeneralizedRCNNTransform" and kinds[:1] == ["ListType"]
    forward = getattr(type(model), "forward", None) if isinstance(model, nn.Module) else None
    is_theirs = str(getattr(forward, "__module__", "")).startswith(_PACKAGE)
    return is_theirs and hasattr(model, "transform")


def adapt(loaded: LoadedModel) -> LoadedModel:
    """Give a detector tensors in and out. It resizes and normalises its images itself."""
    model = loaded.model
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            "This is a scripted torchvision detector. It takes a list of images and returns a list "
            "of dicts, and Triton passes only tensors.",
            "Save its state_dict(), and run: convert trace torchvision:NAME --weights FILE",
        )
    transform = model.transform
    width, height = transform.fixed_size or (transform.min_size[-1],) * 2
    most = getattr(model, "roi_heads", model).detections_per_img
    return replace(
        loaded,
        model=Detector(model, most),
        script=Detector(_resizing_as_in_python(model), most),
        inputs=(TensorSpec("images", "FP32", (len(transform.image_mean), height, width)),),
        preprocessing=Preprocessing(mean=(0.0,), std=(1.0,)),
        task=tasks.OBJECT_DETECTION,
    )


def _resizing_as_in_python(model: Any) -> Any:
    """Return a copy for scripting, which shares the model's weights.

    Scripted, torchvision works out an image's scale in single precision. Some images then come
    out a pixel smaller than they do in Python, and get other boxes.
    """
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    class Transform(GeneralizedRCNNTransform):  # type: ignore[misc]
        def resize(
            self, image: Tensor, target: dict[str, Tensor] | None = None
        ) -> tuple[Tensor, dict[str, Tensor] | None]:
            sides = image.shape[-2:]
            scale = min(self.min_size[-1] / min(sides), self.max_size / max(sides))
            size = [int(side * scale) for side in sides]
            return nn.functional.interpolate(image[None], size, mode="bilinear")[0], target

    if type(model.transform) is not GeneralizedRCNNTransform or model.transform.fixed_size:
        return model
    shared = {id(each): each for each in model.children() if each is not model.transform}
    twin = copy.deepcopy(model, shared)
    twin.transform.__class__ = Transform
    return twin
