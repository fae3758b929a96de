"""The settings of a trace: as given, else the previous version's, the source's, or the default."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from triton_parity.convert import publishing
from triton_parity.convert.capture import input_shapes
from triton_parity.convert.capture.input_shapes import DeclaredInput
from triton_parity.core.datasets import readers
from triton_parity.core.datasets.audio import front_end
from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing, geometry, layout
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel

if TYPE_CHECKING:
    from triton_parity.runtime.sources.flatten_io import Call
    from triton_parity.runtime.sources.load import Source

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 65_536
ALL_OUTPUTS = "all"


@dataclass(frozen=True)
class GivenOptions:
    """The caller's options, checked before the model is loaded. None means "not given"."""

    max_batch_size: int | None
    labels: tuple[str, ...] | None
    inputs: list[DeclaredInput] | None
    preprocessing: Preprocessing | None
    embed_preprocessing: bool | None
    outputs: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        size = self.max_batch_size
        if size is not None and not 0 <= size <= MAX_BATCH_SIZE:
            raise InputError(f"--max-batch-size lies in 0..{MAX_BATCH_SIZE}, not {size}.")
        names = self.outputs or ()
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"--output names '{twice[0]}' twice.")


@dataclass(frozen=True)
class TraceSettings:
    """The settings that one trace uses. `call` holds the input shapes and any embedded steps."""

    max_batch_size: int
    batch_limit: int  # The most rows in a request: 1 for an unbatched model.
    call: "Call"
    preprocessing: Preprocessing | None
    given_labels: tuple[str, ...] | None
    previous_labels: tuple[str, ...]
    source_labels: tuple[str, ...]
    kept_from: Artifact | None  # The previous version, if its settings hold for this model.

    @classmethod
    def resolve(
        cls, given: GivenOptions, previous: Artifact | None, source: "Source", loaded: LoadedModel
    ) -> "TraceSettings":
        """Fill in what was not given. This runs the model, to learn how it takes its inputs."""
        from triton_parity.convert.capture import stored_processor
        from triton_parity.convert.capture.infer_call import infer_call

        if given.max_batch_size is None and previous:
            given = replace(given, max_batch_size=previous.config.max_batch_size)  # Checks it too.
        batch_limit = given.max_batch_size or 1
        manifest = previous.manifest if previous else None
        if manifest and _is_another_model(manifest, source):
            manifest = None
        stored = manifest.options if manifest else {}

        usual = loaded.inputs or stored_processor.token_inputs(loaded)
        fallback = _stored_inputs(manifest) or usual or input_shapes.DEFAULT_SHAPE
        inputs = given.inputs or input_shapes.parse(fallback, stored.get("batch_dims"))
        inputs = input_shapes.with_defaults(inputs, usual)
        kept = tuple(stored.get("outputs", ()))
        choose = partial(_outputs, given.outputs, kept) if given.outputs or kept else None
        try:
            call = infer_call(loaded.model, inputs, batch_limit, choose)
        except InputError as error:
            # An error with a cause is the model's own. With an input added, it may be a typo's.
            has_no_more = len(inputs) <= max(len(loaded.inputs), 1)
            if loaded.refusal and has_no_more and (error.__cause__ or not loaded.inputs):
                raise loaded.refusal from error
            if manifest and _stored_inputs(manifest) and not given.inputs:
                if usual and manifest.source.get("name") != source.title:
                    log.info("The inputs of %s do not fit, so its settings are not kept.", previous)
                    return cls.resolve(given, None, source, loaded)
                if error.__cause__:
                    error.hint = f"Those inputs are kept from {previous}. {error.hint}"
            raise

        steps = _preprocessing(given.preprocessing, manifest, loaded, call)
        embed = given.embed_preprocessing
        if embed is None:
            embed = stored.get("embed_preprocessing", False)
        return cls(
            max_batch_size=given.max_batch_size or 0,
            batch_limit=batch_limit,
            call=_with_embedded_preprocessing(call, steps) if embed else call,
            preprocessing=steps,
            given_labels=given.labels,
            previous_labels=manifest.labels if manifest else (),
            source_labels=loaded.labels,
            kept_from=previous if manifest else None,
        )

    def open_data(self, data: readers.Data | None, samples: int, **reading: Any) -> Dataset | None:
        """Open the data for the audit. `reading` has further fields of the DataSpec."""
        if data is None:
            return None
        data_spec = DataSpec(
            signature=Signature(self.call.served, (), self.max_batch_size),
            preprocessing=self.preprocessing or Preprocessing(),
            classes=self.given_labels or (),
            limit=samples,
            labelled=False,
            **reading,
        )
        return readers.open_data(data, data_spec, allow_non_finite=True)

    def labels_for(self, signature: Signature, kinds: Mapping[str, str]) -> tuple[str, ...]:
        """Return the labels if they fit the outputs. Only given ones raise an error if not."""
        given, outputs = self.given_labels, signature.outputs
        labels = given if given is not None else (self.previous_labels or self.source_labels)
        if not labels or publishing.labelled_output(signature, len(labels)):
            return labels
        if "class-map" in kinds.values() or _could_name_detections(signature, len(labels)):
            return labels
        problem = f"There are {len(labels)} labels, and the model returns {listing(outputs)}."
        if given is None:
            if self.previous_labels:
                log.warning("%s They were not kept; pass --labels.", problem)
            return ()
        returns_indexes = any("INT" in spec.dtype for spec in outputs)
        is_binary = len(labels) == 2 and outputs[0].shape in ((), (1,))
        if returns_indexes or is_binary:
            return labels
        # Boxes of [N, 4], or rows of a box, a score, a class and perhaps the image's index.
        if any(len(spec.shape) == 2 and spec.shape[1] in (4, 6, 7) for spec in outputs):
            log.warning("%s They are kept, as the classes of a detector's boxes.", problem)
            return labels
        raise InputError(problem, "Give one name for each class, and no heading in a text file.")


def _could_name_detections(signature: Signature, count: int) -> bool:
    """Return whether boxes have class numbers beside them, or one score more than `count`."""
    shapes = {spec.shape for spec in signature.outputs}
    numbered = {spec.shape for spec in signature.outputs if "INT" in spec.dtype}
    rows = [shape[0] for shape in shapes if shape[1:] == (4,)]
    return any((each,) in numbered or (each, count + 1) in shapes for each in rows)


def kept_submodule(previous: Artifact | None, source: "Source") -> str | None:
    """Return the part that the previous version took, if it took it from this same source."""
    recorded = previous.manifest.source if previous and previous.manifest else {}
    if recorded.get("name") != source.title or "submodule" not in recorded:
        return None
    log.info(
        "As in %s, --submodule is %s. 'none' takes the whole.", previous, recorded["submodule"]
    )
    return str(recorded["submodule"])


def _is_another_model(manifest: Manifest, source: "Source") -> bool:
    """A different hub model brings its own settings, and so does another part of one source."""
    if manifest.source.get("name") != source.title:
        return source.from_hub
    return manifest.source.get("submodule") != source.submodule


def _outputs(
    given: tuple[str, ...] | None, kept: tuple[str, ...], names: list[str]
) -> tuple[str, ...]:
    """Return the outputs to serve, of those with these `names`. None at all stands for each."""
    if given == (ALL_OUTPUTS,) and ALL_OUTPUTS not in names:
        return ()
    picked = kept if given is None else given
    if unknown := [name for name in picked if name not in names]:
        problem = f"The model has no output '{unknown[0]}'. It has {listing(names, 40)}."
        if given is not None:
            raise InputError(problem, f"--output takes one of these names, or '{ALL_OUTPUTS}'.")
        log.warning("%s The previous version's --output was not kept.", problem)
        return ()
    if given is None:
        log.info("As before, it serves only %s. '--output all' undoes that.", listing(picked))
    if "output__0" in names and picked != tuple(names[: len(picked)]):
        moves = (f"{name} is served as output__{index}" for index, name in enumerate(picked))
        log.info("Triton binds such names by position, so %s.", listing(moves))
    return picked


def _stored_inputs(manifest: Manifest | None) -> tuple[TensorSpec, ...]:
    return tuple(map(TensorSpec.from_json, manifest.options.get("inputs", ()))) if manifest else ()


def _preprocessing(
    given: Preprocessing | None, manifest: Manifest | None, loaded: LoadedModel, call: "Call"
) -> Preprocessing | None:
    """Return the previous version's or the source's steps, overridden by the given fields."""
    inputs = call.inputs
    inherited, old_inputs = loaded.preprocessing, loaded.inputs
    if manifest and manifest.preprocessing:
        inherited, old_inputs = manifest.preprocessing, _stored_inputs(manifest)
    if inherited and old_inputs:
        inherited = _rescaled(inherited, _image_side(old_inputs[0]), _image_side(inputs[0]))
    if given and given.sample_rate:
        return _for_waveform(given, loaded, inputs)
    if inherited and inherited.sample_rate:
        if given in (None, Preprocessing()) and front_end.find_waveform(inputs):
            return None if loaded.processors else inherited
        inherited = None
    if given is None or given == Preprocessing():
        return inherited if len(inputs) == 1 and layout(inputs[0].shape) else None
    steps = given.over(inherited)
    images = [spec for spec in inputs if layout(spec.shape)]
    if not images:
        raise InputError(f"Preprocessing is for images, and the model takes {listing(inputs)}.")
    steps.check(channels=geometry(images[0])[0])
    return steps


def _for_waveform(
    given: Preprocessing, loaded: LoadedModel, inputs: Sequence[TensorSpec]
) -> Preprocessing | None:
    if given != Preprocessing(sample_rate=given.sample_rate):
        message = "--sample-rate is for sound, and --mean, --resize and the like are for images."
        raise InputError(message, "Drop those that do not fit the model.")
    for each in loaded.processors:
        if own := getattr(each, "sampling_rate", None):
            front_end.check_rate(given.sample_rate, own)
            return None
    front_end.check_waveform(inputs, "--sample-rate is for sound")
    return given


def _image_side(spec: TensorSpec) -> int | None:
    """Return the longer side of an image input of fixed size, or None for any other input."""
    order = layout(spec.shape)
    if order is None or -1 in spec.shape:
        return None
    return max(spec.shape[order.index("H")], spec.shape[order.index("W")])


def _rescaled(steps: Preprocessing, old_side: int | None, new_side: int | None) -> Preprocessing:
    """Scale the resize and the crop with the input's size, so that their ratio is kept."""
    if not old_side or not new_side:
        return steps

    def scale(sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return tuple(round(size * new_side / old_side) for size in sizes) if sizes else sizes

    return replace(steps, resize=scale(steps.resize), crop=scale(steps.crop))


def _with_embedded_preprocessing(call: "Call", steps: Preprocessing | None) -> "Call":
    if len(call.inputs) > 1 or steps is None or steps.mean is None:
        raise InputError(
            "--embed-preprocessing needs a model with one image input, and its normalisation.",
            "Pass --mean and --std, or '--mean none'.",
        )
    return replace(call, preprocessing=steps)
