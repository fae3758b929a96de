"""The checks that two models mean the same by their numbers: class names and preprocessing."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from triton_parity.core.datasets import preprocessing
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, listing
from triton_parity.validate.checks import processors
from triton_parity.validate.measure.statements import LabelList, Statements
from triton_parity.validate.reports.report import Check

# A mean or std is the same if the difference moves no pixel by more than half of one of its 256
# levels. The std's tolerance is relative, and a pixel lies up to about 0.5 from the mean.
_MEAN_TOLERANCE = 0.002
_STD_TOLERANCE = 2 * _MEAN_TOLERANCE

Size = tuple[int, ...]


def checks(
    reference: Statements, candidate: Statements, *, retrained: bool = False
) -> Iterator[Check]:
    yield _labels(reference, candidate)
    of_images = _preprocessing(reference, candidate, retrained=retrained)
    of_processors = processors.check(reference, candidate, retrained=retrained)
    yield of_images if of_images.failed or of_processors is None else of_processors


def _labels(reference: Statements, candidate: Statements) -> Check:
    """Check each model's sources of class names against each other, and against the other's."""
    unread = list(dict.fromkeys((*reference.unread, *candidate.unread)))
    groups = _by_output([*reference.labels, *candidate.labels])

    def of_one_output(pair: tuple[LabelList, LabelList]) -> bool:
        return any(pair[0] in group and pair[1] in group for group in groups)

    for model in (candidate, reference):
        for first, second in filter(of_one_output, itertools.combinations(model.labels, 2)):
            if conflict := _conflict(first, second):
                return Check("labels", "fail", detail=f"{conflict}. {_repair(second)}")

    pairs = list(filter(of_one_output, itertools.product(reference.labels, candidate.labels)))
    for first, second in pairs:
        if conflict := _conflict(first, second):
            advice = "Give both models the same names in the same order, with --labels"
            return Check("labels", "fail", detail=f"{conflict}. {advice}")
    if not pairs:
        silent = [each.model for each in (reference, candidate) if not each.labels]
        reason = _not_stated("class names", silent) if silent else "they label different outputs"
        return Check("labels", "not applicable", detail="; ".join([reason, *unread]))
    return Check("labels", "pass", detail="; ".join([_agreement(pairs), *unread]))


def _not_stated(what: str, models: Sequence[str]) -> str:
    return f"neither model states its {what}" if models[1:] else f"{models[0]} states no {what}"


def _by_output(lists: Sequence[LabelList]) -> list[list[LabelList]]:
    """Group the lists by output. One that names no output joins the group that it fits best."""
    outputs = dict.fromkeys(each.output for each in lists if each.output)
    groups = [[each for each in lists if each.output == output] for output in outputs]
    if not groups:
        return [list(lists)]
    for each in lists:
        if each.output is None:
            distances = [len(_differing(each, group[0])) for group in groups]
            groups[distances.index(min(distances))].append(each)
    return groups


def _loose(name: str) -> str:
    return name.casefold().replace("_", " ")


def _differing(first: LabelList, second: LabelList) -> list[int]:
    """Return the indexes of the classes that the two lists name differently."""
    shorter, longer = sorted((first, second), key=lambda each: len(each.names))
    # Case counts only where it tells two classes apart, as in an alphabet.
    counts = Counter(map(_loose, set(first.names))) | Counter(map(_loose, set(second.names)))
    differing = [
        index
        for index, (one, other) in enumerate(zip(first.names, second.names, strict=False))
        if one != other and (_loose(one) != _loose(other) or counts[_loose(one)] > 1)
    ]
    if not shorter.may_continue:
        differing += range(len(shorter.names), len(longer.names))
    return differing


def _conflict(first: LabelList, second: LabelList) -> str | None:
    differing = _differing(first, second)
    if not differing:
        return None
    index, sizes = differing[0], (len(first.names), len(second.names))
    counts = f"{second.where} has {sizes[1]} names, and {first.where} has {sizes[0]}"
    if index >= min(sizes):
        return counts
    example = (
        f"class {index} is '{second.names[index]}' in {second.where}, "
        f"and '{first.names[index]}' in {first.where}"
    )
    if sizes[0] != sizes[1]:
        return f"{counts}; {example}"
    is_reordered = sorted(map(_loose, first.names)) == sorted(map(_loose, second.names))
    how = "are in another order" if is_reordered else "differ"
    return f"{len(differing)} of {sizes[0]} names {how}: {example}"


def _repair(changed: LabelList) -> str:
    """Return what to do about a source that disagrees with an earlier one of the same model."""
    if changed.source == "server":
        return "Correct the label file on the server, and have it load the model again"
    return "Restore the file, or publish the model again with --labels if the edit is right"


def _agreement(pairs: Sequence[tuple[LabelList, LabelList]]) -> str:
    count = max(min(len(first.names), len(second.names)) for first, second in pairs)
    text = f"the same {count} names"
    if any(a != b for one, other in pairs for a, b in zip(one.names, other.names, strict=False)):
        text += ", apart from case or underscores"
    if any(second.source == "server" for _, second in pairs):
        text += ", as served"
    return text


def _preprocessing(reference: Statements, candidate: Statements, *, retrained: bool) -> Check:
    expected = reference.preprocessing or Preprocessing()
    actual = candidate.preprocessing or Preprocessing()
    models = ((reference, expected), (candidate, actual))
    if silent := [model.model for model, steps in models if steps == Preprocessing()]:
        if bool(reference.traits) != bool(candidate.traits):
            silent = [(candidate if reference.traits else reference).model]
        return Check("preprocessing", "not applicable", detail=_not_stated("preprocessing", silent))

    size, takes_pixels = (-1, -1), False
    if spec := reference.first_input:
        takes_pixels = spec.dtype == "UINT8"  # Such a model is sent no normalised values.
        with suppress(InputError):
            size = preprocessing.geometry(spec)[1:]
    differences = [] if takes_pixels else list(_normalisation_differences(expected, actual))
    differences += _resizing_differences(expected, actual, size)
    rates = [steps.sample_rate for steps in (expected, actual) if steps.sample_rate]
    if len(set(rates)) > 1:
        differences.append(("sample-rate", str(rates[0]), str(rates[1])))
    if differences:
        detail = "; ".join(
            f"{name} is {_text(theirs)} for {candidate.model}, "
            f"and {_text(ours)} for {reference.model}"
            for name, ours, theirs in differences
        )
        flags = listing(f"--{name}" for name, _, _ in differences)
        advice = f"Publish the one that is wrong again, with the other's {flags}"
        if retrained:
            advice = f"Clients would have to change their {flags} as the new weights go live"
        return Check("preprocessing", "fail", detail=f"{detail}. {advice}")

    remarks = []
    if not (takes_pixels or rates) and None in (expected.mean, actual.mean):
        remarks.append("mean and std are not stated by both")
    if _geometry(expected, size) != _geometry(actual, size):
        remarks.append("one crops an image that is not square, and the other stretches it")
    return Check("preprocessing", "pass", detail="; ".join(remarks))


# A step's name, the reference's setting and the candidate's.
Difference = tuple[str, Sequence[float] | str | None, Sequence[float] | str | None]


def _normalisation_differences(
    expected: Preprocessing, actual: Preprocessing
) -> Iterator[Difference]:
    if not _are_close(expected.mean, actual.mean, abs_tol=_MEAN_TOLERANCE):
        yield "mean", expected.mean, actual.mean
    if not _are_close(expected.std, actual.std, rel_tol=_STD_TOLERANCE):
        yield "std", expected.std, actual.std


def _are_close(
    first: Sequence[float] | None, second: Sequence[float] | None, **tolerance: float
) -> bool:
    """Compare by channel. One value stands for every channel, and None for any values."""
    if not first or not second:
        return True
    if 1 in (len(first), len(second)):
        return all(math.isclose(a, b, **tolerance) for a, b in itertools.product(first, second))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(a, b, **tolerance) for a, b in pairs)


def _resizing_differences(
    expected: Preprocessing, actual: Preprocessing, size: Size
) -> Iterator[Difference]:
    ours, theirs = _geometry(expected, size), _geometry(actual, size)
    if not (_only_fits_to_model(ours, size) and _only_fits_to_model(theirs, size)):
        if ours[0] != theirs[0]:
            yield "resize", expected.resize, actual.resize
        if ours[1] != theirs[1] and (expected.crop or actual.crop):
            yield "crop", ours[1], theirs[1]
    methods = (expected.interpolation or "bilinear", actual.interpolation or "bilinear")
    if methods[0] != methods[1]:
        yield "interpolation", *methods


def _geometry(steps: Preprocessing, size: Size) -> tuple[Size | None, Size | None]:
    """Return the resize and the crop for a model of this size, or None where one does nothing."""
    resize, crop = steps.resize, steps.crop_for(*size)
    if crop:
        crop = (crop[0], crop[-1])
    if crop == resize:
        crop = None
    if resize == size and crop is None:
        resize = None
    return resize, crop


def _only_fits_to_model(geometry: tuple[Size | None, Size | None], size: Size) -> bool:
    """Return whether a square image is just scaled to the model's size, as it is by default."""
    return geometry == (None, None) or (size[0] == size[1] and geometry == (size[:1], size))


def _text(setting: Sequence[float] | str | None) -> str:
    if setting is None:
        return "not set"
    return setting if isinstance(setting, str) else ",".join(f"{each:g}" for each in setting)
