"""The steps of an ensemble that takes raw text."""

import logging
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.convert import publishing
from triton_parity.core import files, tasks
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.text.encoding import Encoder
from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import TensorSpec
from triton_parity.deploy.python_backend import generate, steps
from triton_parity.deploy.python_backend.steps import Plan, Step
from triton_parity.validate.measure.output_kinds import CLASSES, SIGMOID
from triton_parity.validate.prediction import heads, word_tags

log = logging.getLogger(__name__)

TEXTS = (TensorSpec("text", "BYTES", (1,)), TensorSpec("text_pair", "BYTES", (1,)))
TRUNCATED = TensorSpec("truncated", "BOOL", (1,))
TAGS = TensorSpec("tags", "BYTES", (1,))
_SPANS = TensorSpec("spans", "INT32", (-1, 3))
# A text is tokenised whole before it is cut, so without a limit one request could stall the rest.
MAX_CHARACTERS = 100_000
_WORD_TAGS = {"word_tags.py": Path(word_tags.__file__)}
_PROBES = ("Hello, World!", " a  Café\tisn't 東京 🙂 3.14\n", "One more word. " * 200)


def plan(
    artifact: Artifact,
    data_spec: DataSpec,
    work: Path,
    *,
    top: int,
    pairs: bool | None,
    multi_label: bool,
) -> Plan:
    """Plan the ensemble. Files that it needs are written into `work`."""
    signature, labels = artifact.signature, artifact.labels
    kinds = artifact.manifest.output_kinds if artifact.manifest else {}
    if pairs is None:
        pairs = data_spec.task in (tasks.TEXT_RANKING, tasks.QUESTION_ANSWERING)
    encoder, texts = Encoder(data_spec), TEXTS[: 2 if pairs else 1]
    alone = _standalone_tokenizer(encoder, len(texts))
    tagged = heads.for_each_token(signature, data_spec.task, len(labels))
    if tagged and alone is None:
        log.warning("This tokenizer does not say where its tokens lie, so no words are tagged.")
        tagged = None
    before = _tokenising(artifact, encoder, alone, texts, work, with_spans=tagged is not None)
    input_map = {spec.name: f"tokenized_{spec.name}" for spec in signature.inputs}
    if tagged:
        used, after = tagged, _tagging(artifact, tagged)
    elif scores := _class_scores(artifact, multi_label):
        names = heads.class_names(labels, scores.shape[0])
        used, after = scores, steps.ranking(artifact, scores, names, top, multi_label)
    else:
        own = [spec.name for spec in heads.of_task(signature, kinds)]
        if taken := {each.name for each in (*texts, TRUNCATED)}.intersection(own):
            raise InputError(f"{artifact} has an output '{min(taken)}', as the ensemble does.")
        outputs = [steps.as_declared(artifact, "output", name, name) for name in own]
        return Plan(before, input_map, {name: name for name in own}, None, [*outputs, TRUNCATED])
    return Plan(before, input_map, {used.name: "values"}, after, [*after.outputs, TRUNCATED])


def _class_scores(artifact: Artifact, multi_label: bool) -> TensorSpec | None:
    """Return the output with a score for each class, if the model is a classifier."""
    kinds = artifact.manifest.output_kinds if artifact.manifest else {}
    signature, count = artifact.signature, len(artifact.labels)
    found = [spec for spec in signature.outputs if kinds.get(spec.name) in (*CLASSES, SIGMOID)]
    labelled = publishing.labelled_output(signature, count) if count > 1 or multi_label else None
    if labelled and (multi_label or labelled.name not in kinds):
        found.append(labelled)
    vectors = (spec for spec in found if spec.is_float and len(spec.shape) == 1)
    scores = next((spec for spec in vectors if spec.shape != (-1,)), None)
    if scores is None and multi_label:
        raise InputError(
            f"--multi-label needs an output with a logit for each label, and {artifact} has "
            f"{count} label(s): {signature}.",
            "Store the names with `convert trace ... --labels FILE`.",
        )
    return scores


def _standalone_tokenizer(encoder: Encoder, count: int) -> Any:
    """Return the `tokenizers` object that gives transformers' ids, or None if there is none."""
    whole = encoder.tokenizer
    probes = [(probe, _PROBES[0])[:count] for probe in _PROBES]
    encoded = encoder.encode(probes, ["A test sentence"] * len(probes))
    backend = getattr(whole, "backend_tokenizer", None)
    if backend is None:
        return None
    try:
        alone = type(backend).from_str(backend.to_str())
    except Exception:  # tokenizers raises a bare Exception for a part that is written in Python.
        return None
    alone.no_padding()
    alone.no_truncation()
    if encoder.max_length is not None:
        alone.enable_truncation(encoder.max_length, direction=whole.truncation_side)
    alone.encode_special_tokens = whole.split_special_tokens
    (name,) = (name for name, role in encoder.roles.items() if role is Role.IDS)
    expected = [each.inputs[name].ravel().tolist() for each in encoded]
    actual = [alone.encode(*probe).ids for probe in probes]
    alone.no_truncation()  # The generated code cuts.
    return alone if actual == expected else None


def _tokenising(
    artifact: Artifact,
    encoder: Encoder,
    alone: Any,
    texts: tuple[TensorSpec, ...],
    work: Path,
    *,
    with_spans: bool,
) -> Step:
    specs, tokenizer = artifact.signature.inputs, encoder.tokenizer
    (ids,) = (spec for spec in specs if encoder.roles[spec.name] is Role.IDS)
    lengths = ids.sizes[-1] if ids.bounds or ids.shape[-1] != -1 else range(1, 2)
    outputs = [steps.as_declared(artifact, "input", s.name, f"tokenized_{s.name}") for s in specs]
    outputs += [TRUNCATED, _SPANS] if with_spans else [TRUNCATED]
    code = generate.render(
        "tokenize",
        max_batch_size=artifact.signature.max_batch_size,
        inputs=generate.declarations(texts),
        outputs=generate.declarations(outputs),
        roles=[encoder.roles[spec.name].value for spec in specs],
        fills=[encoder.padding.fills[spec.name] for spec in specs],
        pads_left=encoder.padding.left,
        can_pad=encoder.can_pad,
        lengths=(lengths.start, lengths.step),
        max_tokens=encoder.max_length,
        cuts_left=tokenizer.truncation_side == "left",
        highest_id=ids.values[1] if ids.values else int(np.iinfo(ids.numpy_type).max),
        max_characters=MAX_CHARACTERS,
        needs_transformers=alone is None,
        splits_special_tokens=tokenizer.split_special_tokens,
        gives_types=Role.TYPES in tokenizer(_PROBES[0]),
        with_spans=with_spans,
    )
    if alone is None:
        assert artifact.processor
        content, package = artifact.processor.files, "transformers"
    else:
        content, package = {"tokenizer.json": work / "tokenizer.json"}, "tokenizers"
        files.write_text(content["tokenizer.json"], alone.to_str())
    content |= _WORD_TAGS if with_spans else {}
    return Step(code, texts, outputs, content, [f"{package}=={metadata.version(package)}"])


def _tagging(artifact: Artifact, logits: TensorSpec) -> Step:
    inputs = [TEXTS[0], _SPANS, steps.as_declared(artifact, "output", logits.name, "values")]
    code = generate.render(
        "tags",
        max_batch_size=artifact.signature.max_batch_size,
        inputs=generate.declarations(inputs),
        outputs=generate.declarations([TAGS]),
        labels=list(heads.class_names(artifact.labels, logits.shape[1])),
    )
    return Step(code, inputs, [TAGS], _WORD_TAGS)
