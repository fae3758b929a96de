"""Drawing both models' boxes and class maps on a sample's image, for the HTML report."""

import colorsys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from triton_parity.core.signature import Array
from triton_parity.validate.reports.report import Drawing, Overlay

_LONGER_SIDE = 320
_MAX_ASPECT = 4  # A longer class map, such as a row of tags, is stretched to this.
_MAX_BOXES = 30
_MAX_LEGEND = 8
_BLANK = (238, 241, 245)
_CHANGED = (220, 30, 30)
_MAP_OPACITY = 0.7

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Box:
    """A box in percent of the picture. The page draws it, so that its caption stays text."""

    left: float
    top: float
    width: float
    height: float
    caption: str
    differs: bool


@dataclass(frozen=True)
class Panel:
    title: str
    image: Image.Image
    remark: str = ""
    boxes: tuple[Box, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """The reference's and the candidate's panels, then for class maps one of the difference."""

    panels: tuple[Panel, ...]
    legend: tuple[tuple[str, str], ...] = ()  # Each class's CSS colour, and a line about it.
    remark: str = ""


def compare(
    overlay: Overlay,
    image: Image.Image | None,
    titles: tuple[str, str],
    classes: Sequence[str],
    all_overlays: Iterable[Overlay],
) -> Comparison:
    """Draw one sample. The boxes of `all_overlays` tell which units the model uses."""
    drawings = (overlay.expected, overlay.actual)
    maps = [each.class_map for each in drawings if each.class_map is not None]
    canvas = _canvas(image, maps)
    frame, remark = _frame(list(all_overlays), image, canvas.size)
    panels = [
        _panel(title, drawing, canvas, frame)
        for title, drawing in zip(titles, drawings, strict=True)
    ]
    if len(maps) < 2:
        return Comparison(tuple(panels), remark=remark)
    if maps[0].shape == maps[1].shape:
        panels.append(_difference(maps[0] != maps[1], canvas))
    return Comparison(tuple(panels), _legend(maps[0], maps[1], classes), remark)


def _canvas(image: Image.Image | None, maps: Sequence[Array]) -> Image.Image:
    width, height = image.size if image else (maps[0].shape[::-1] if maps else (1, 1))
    scale, shortest = _LONGER_SIDE / max(width, height), _LONGER_SIDE // _MAX_ASPECT
    size = (max(round(width * scale), shortest), max(round(height * scale), shortest))
    if image is None:
        return Image.new("RGB", size, _BLANK)
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    return image.convert("RGB").resize(size, method)


def _all_boxes(drawing: Drawing) -> Array:
    return np.asarray(() if drawing.boxes is None else drawing.boxes, np.float64).reshape(-1, 4)


def _finite_boxes(drawings: Iterable[Drawing]) -> Array:
    boxes = np.concatenate([np.empty((0, 4)), *map(_all_boxes, drawings)])
    return np.asarray(boxes[np.isfinite(boxes).all(1)])


def _frame(
    overlays: Sequence[Overlay], image: Image.Image | None, canvas_size: tuple[int, int]
) -> tuple[Array, str]:
    """Return the picture's width and height in the boxes' units, and a remark if it is a guess."""
    # The reference decides, so that a candidate with wrong units looks wrong.
    boxes = _finite_boxes(each.expected for each in overlays)
    if not len(boxes):
        boxes = _finite_boxes(each.actual for each in overlays)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for size in [(1, 1), image.size] if image else [(1, 1)]:
        # Boxes that are not clipped may reach over the edge, but their centres do not.
        if (centres <= size).all():
            return np.array(size), ""
    extent = boxes.reshape(-1, 2).max(0)
    frame = np.array(canvas_size) * (extent / canvas_size).max() * 1.02
    remark = "The boxes are not in this image's pixels, so they are scaled to fit it."
    return frame, remark if image else ""


def _panel(title: str, drawing: Drawing, canvas: Image.Image, frame: Array) -> Panel:
    if drawing.class_map is not None:
        grey = canvas.convert("L").convert("RGB")  # The image's colours would change the classes'.
        canvas = Image.blend(grey, _coloured(drawing.class_map, canvas.size), _MAP_OPACITY)
    if drawing.boxes is None:
        return Panel(title, canvas)
    percents = _all_boxes(drawing) / np.tile(frame, 2) * 100
    boxes = []
    for index, corners in enumerate(percents[:_MAX_BOXES]):
        left, right = np.sort(corners[::2]).clip(0, 100).tolist()
        top, bottom = np.sort(corners[1::2]).clip(0, 100).tolist()
        if np.isfinite(corners).all() and left < 100 and top < 100:
            caption = drawing.captions[index] if index < len(drawing.captions) else ""
            differs = index in drawing.differing
            boxes.append(Box(left, top, right - left, bottom - top, caption, differs))
    remark = "1 box" if len(percents) == 1 else f"{len(percents)} boxes"
    if len(boxes) < len(percents):
        remark += f", {len(boxes)} drawn"
    if drawing.differing:
        remark += f", {len(drawing.differing)} differing (red)"
    return Panel(title, canvas, remark, tuple(boxes))


def _colour(index: int) -> Colour:
    """Return a class's colour. Steps of the golden ratio keep neighbours' hues far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + index * 0.618034) % 1, 0.75, 0.9)
    return round(red * 255), round(green * 255), round(blue * 255)


def _coloured(class_map: Array, size: tuple[int, int]) -> Image.Image:
    present, positions = np.unique(class_map, return_inverse=True)
    palette = np.array([_colour(int(index)) for index in present], np.uint8)
    pixels = palette[positions.reshape(class_map.shape)]
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def _difference(differs: Array, canvas: Image.Image) -> Panel:
    # Averaging and then testing for any change keeps a single pixel visible in a large map.
    averaged = Image.fromarray(differs.astype(np.float32)).resize(canvas.size, Image.Resampling.BOX)
    faded = Image.blend(
        canvas.convert("L").convert("RGB"), Image.new("RGB", canvas.size, "white"), 0.6
    )
    pixels = np.array(faded)
    pixels[np.asarray(averaged) > 0] = _CHANGED
    remark = f"{np.count_nonzero(differs):,} of {differs.size:,} places"
    return Panel("Difference", Image.fromarray(pixels), remark)


def _legend(expected: Array, actual: Array, classes: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Return the classes whose areas changed most, and then the largest."""
    before, after = (
        {
            int(index): int(count)
            for index, count in zip(*np.unique(each, return_counts=True), strict=True)
        }
        for each in (expected, actual)
    )
    areas = {index: (before.get(index, 0), after.get(index, 0)) for index in before | after}
    order = sorted(areas, key=lambda i: (-abs(areas[i][0] - areas[i][1]), -areas[i][0]))
    entries = []
    for index in order[:_MAX_LEGEND]:
        name = classes[index] if 0 <= index < len(classes) else f"class {index}"
        old, new = areas[index]
        area = f"{old:,}" if old == new else f"{old:,} \u2192 {new:,}"
        entries.append((f"rgb{_colour(index)}", f"{name}: {area}"))
    return tuple(entries)
