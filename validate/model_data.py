"""Opening data for a model, with the preprocessing and class names that the model states."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets import labels as label_files
from triton_parity.core.datasets import non_finite
from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature
from triton_parity.runtime.runner import Provenance, Runner
from triton_parity.runtime.sources.hugging_face import tokenizers
from triton_parity.validate.measure.output_kinds import KINDS


@dataclass(frozen=True)
class DataOptions:
    """How to read the data.

    Attributes:
        limit: The most samples to use.
        preprocessing: Steps to use in place of those in the model's manifest, field by field.
        labels: Class names, or a file of them, to use in place of the manifest's.
        preprocessed: Send arrays as they are, even if they look like pixels.
        columns: The headings of the columns to read from a file of rows. The default is to find
            them by their headings.
        label_column: The heading of the column with the labels, or "none".
        tokenizer: One of transformers' tokenizers, or its folder or hub id, to use in place of the
            one that is stored with the model.
    """

    limit: int | None = None
    preprocessing: Preprocessing | None = None
    labels: files.StrPath | Sequence[str] | None = None
    preprocessed: bool = False
    columns: Sequence[str] = ()
    label_column: str | None = None
    tokenizer: Any = None


def given_tokenizer(options: DataOptions) -> Any:
    given = options.tokenizer
    if isinstance(given, str | os.PathLike):
        return tokenizers.load(os.fspath(given), {})
    if given is not None and not hasattr(given, "num_special_tokens_to_add"):
        raise InputError(
            f"A {type(given).__name__} cannot be used as the tokenizer.",
            "Give one of transformers' tokenizers, or its folder or hub id. One from the "
            "tokenizers library becomes that with PreTrainedTokenizerFast(tokenizer_object=...).",
        )
    return given


def data_spec_for(models: Sequence[Runner], options: DataOptions) -> DataSpec:
    """Describe the data that the first model needs. Whatever it does not state, another may."""
    stated = [model.identity.provenance for model in models]
    return data_spec_from(models[0].signature, stated, options)


def data_spec_from(
    signature: Signature, stated: Sequence[Provenance], options: DataOptions
) -> DataSpec:
    steps = next((each.preprocessing for each in stated if each.preprocessing), None)
    classes = next((each.labels for each in stated if each.labels), ())
    if options.labels is not None:
        classes = label_files.resolve(options.labels)
        sizes = {size for spec in signature.outputs if spec.is_float for size in spec.shape}
        # A detector returns class numbers, or has one more class that stands for no object.
        has_boxes = any(spec.shape[1:] == (4,) for spec in signature.outputs)
        if sizes and not sizes & {len(classes), -1, 1} and not has_boxes:
            outputs = ", ".join(map(str, signature.outputs))
            message = f"There are {len(classes)} labels, and the model returns {outputs}."
            raise InputError(message, "Give one name for each class.")
    steps = (options.preprocessing or Preprocessing()).over(steps)
    # An ensemble's scores are in the order of its answer, so they cannot be held against a label.
    types = {spec.name: spec.dtype for spec in signature.outputs}
    is_ranked = types.get("labels") == "BYTES" and "scores" in types
    return DataSpec(
        signature,
        steps,
        classes,
        options.limit,
        options.preprocessed,
        labelled=not is_ranked,
        processor=next((each.processor for each in stated if each.processor), None),
        task=next((each.task for each in stated if each.task), None),
        columns=tuple(options.columns),
        label_column=options.label_column,
        tokenizer=given_tokenizer(options),
    )


def stated_output_kinds(models: Sequence[Runner]) -> dict[str, str]:
    """Return the kinds that the models' manifests give the first model's outputs."""
    names = {spec.name for spec in models[0].signature.outputs}
    return {
        name: kind
        for model in reversed(models)
        for name, kind in model.identity.provenance.output_kinds.items()
        if name in names and kind in KINDS
    }


def open_for_reference(reference: Runner, data: Data | None, data_spec: DataSpec) -> Dataset:
    """Open `data`, or the reference's own samples if it can answer no others."""
    fixed_data = reference.identity.fixed_data
    if fixed_data is None:
        dataset = open_data(data, data_spec, allow_non_finite=True)
    elif data is not None:
        raise InputError("A golden file brings its own inputs.", "Drop --data.")
    elif data_spec.limit is not None and data_spec.limit < 1:
        raise InputError(f"--limit must be at least 1, not {data_spec.limit}.")
    else:
        dataset = fixed_data(data_spec.limit)
    return non_finite.refuse_unless_handled(dataset, reference.run, reference.signature.batch_limit)
