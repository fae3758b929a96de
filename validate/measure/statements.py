"""Collecting what each model states about its class names and its preprocessing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from triton_parity.core import files
from triton_parity.core.datasets import processor_traits
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.labels import clean
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.processor_traits import Traits
from triton_parity.core.datasets.tables import remembered
from triton_parity.core.errors import ParityError
from triton_parity.core.repository import store
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate.measure import match_tensors
from triton_parity.validate.measure.match_tensors import MatchedRunner


@dataclass(frozen=True)
class LabelList:
    """The class names that one source gives, by class index."""

    source: Literal["record", "file", "server"]  # A record is a manifest or a golden file.
    where: str  # The source in words, for a report.
    names: tuple[str, ...]
    output: str | None = None  # The reference's name for the output, if the source names one.
    may_continue: bool = False  # A server shows no more names than the output has values.


@dataclass(frozen=True)
class Statements:
    """Everything that one model says about the meaning of its inputs and outputs."""

    model: str
    first_input: TensorSpec | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[LabelList, ...] = ()
    unread: tuple[str, ...] = ()  # The sources of labels that could not be read, and why.
    traits: Traits | None = None  # Of its tokenizer or feature extractor.


def collect(models: Sequence[Runner], batch: Batch) -> list[Statements]:
    """Return each model's statements. The first is the reference, and `batch` is of its inputs."""
    sample = batch.take([0])
    stated = [_of(match_tensors.match(models[0].signature, model), sample) for model in models]
    identities = [model.identity for model in models]
    hashes = [_processor_sha256(each) for each in identities]
    if len(set(filter(None, hashes))) > 1:
        traits = list(map(traits_of, identities))
    else:  # Loading a processor takes seconds, and could show no difference.
        traits = [Traits(each) if each else None for each in hashes]
    return [replace(each, traits=own) for each, own in zip(stated, traits, strict=True)]


def traits_of(identity: Identity) -> Traits | None:
    """Return the traits of the model's tokenizer or feature extractor, if it has one."""
    processor = _compared_processor(identity)
    return processor_traits.of(processor) if processor else identity.meaning.traits


def _processor_sha256(identity: Identity) -> str | None:
    if processor := _compared_processor(identity):
        return processor_traits.sha256(processor)
    return identity.meaning.traits.sha256 if identity.meaning.traits else None


def _compared_processor(identity: Identity) -> Processor | None:
    """What an image processor does is stated in the model's `Preprocessing`."""
    # A model that states its own meaning has only borrowed any processor, to read the data with.
    processor = None if identity.stated_meaning else identity.provenance.processor
    is_compared = processor and (
        processor.has_tokenizer
        or processor.has_feature_extractor
        or remembered.is_stored(processor)
    )
    return processor if is_compared else None


def _of(model: MatchedRunner, sample: Batch) -> Statements:
    identity = model.identity
    found, unread = list(_recorded(identity)), []
    for output, path in _label_files(identity).items():
        try:
            text = files.read_text(path, "label file", store.MAX_LABEL_BYTES)
        except (ParityError, OSError):
            unread.append(f"{path} could not be read")
            continue
        names = _tidy(text.split("\n"))
        if names or (identity.manifest and identity.manifest.labels):
            found.append(LabelList("file", str(path), names, output))
    try:
        found += _served(model, sample)
    except ParityError as error:
        unread.append(f"the server did not give the labels of {identity} ({error.message})")

    reference_names = {spec.name: name for name, spec in model.outputs.items()}
    labels = tuple(
        replace(each, output=reference_names[each.output]) if each.output else each
        for each in found
        if each.output is None or each.output in reference_names
    )
    first_input = next(iter(model.signature.inputs), None)
    preprocessing = identity.meaning.preprocessing
    return Statements(str(identity), first_input, preprocessing, labels, tuple(unread))


def _recorded(identity: Identity) -> Iterator[LabelList]:
    names = _tidy(identity.meaning.labels)
    if names and identity.manifest:
        yield LabelList("record", f"the manifest of {identity}", names)
    elif names and (identity.stated_provenance or identity.stated_meaning):
        yield LabelList("record", f"{identity} ({identity.location})", names)


def _label_files(identity: Identity) -> dict[str | None, Path]:
    """Return the files that the config names, by output, or else the version's own file."""
    artifact = identity.artifact
    if artifact is None:
        return {}
    paths: dict[str | None, Path] = {
        output.name: artifact.folder.parent / output.label_filename
        for output in artifact.config.output
        if output.label_filename
    }
    if not paths and artifact.manifest and artifact.manifest.labels:
        paths[None] = artifact.folder / store.LABELS
    return paths


def _served(model: MatchedRunner, sample: Batch) -> Iterator[LabelList]:
    ask = model.identity.served_labels
    if ask is None or not model.runnable:
        return
    inputs = {own: sample.inputs[name] for name, own in model.input_names.items()}
    for output, served in ask(inputs).items():
        if names := _tidy(served):
            where = f"{model.identity} as served"
            yield LabelList("server", where, names, output, may_continue=len(names) == len(served))


def _tidy(lines: Sequence[str]) -> tuple[str, ...]:
    """Remove what an editor adds: a BOM, carriage returns, spaces, and blank lines at the end."""
    names = list(clean(line.replace("\ufeff", "") for line in lines))
    while names and not names[-1]:
        names.pop()
    return tuple(names)
