"""Choosing the processor to store with a trace: --tokenizer's, the previous one or the source's."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from triton_parity.core import tasks
from triton_parity.core.datasets.processor import FOLDER, Processor
from triton_parity.core.datasets.tables import remembered
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources import flatten_io
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face import tokenizers
from triton_parity.runtime.sources.hugging_face.text import MAX_TOKENS

log = logging.getLogger(__name__)

NONE = "none"


def with_tokenizer(loaded: LoadedModel, name: str) -> LoadedModel:
    """Put the tokenizer in place of the source's own. It also gives a model default inputs."""
    own = [each for each in loaded.processors if tokenizers.is_tokenizer(each)]
    others = tuple(each for each in loaded.processors if each not in own)
    if name == NONE:
        return replace(loaded, processors=others)
    tokenizer = tokenizers.load(name, {})
    if own and loaded.task == tasks.SENTENCE_SIMILARITY:  # The repository says where to cut.
        tokenizer.model_max_length = own[0].model_max_length
    rows = max(flatten_io.embedding_sizes(loaded.model), default=len(tokenizer))
    if len(tokenizer) > rows and not others:
        log.warning(
            "The tokenizer has %d tokens, and the model's largest embedding has %d. Check that it "
            "is the one that the model was trained with.",
            len(tokenizer),
            rows,
        )
    return replace(loaded, processors=(*others, tokenizer))


def token_inputs(loaded: LoadedModel) -> tuple[TensorSpec, ...]:
    """Return the inputs of a model that is known only to have a tokenizer, or none without one."""
    tokenizer = next(filter(tokenizers.is_tokenizer, loaded.processors), None)
    if tokenizer is None:
        return ()
    parameters = flatten_io.parameters_of(loaded.model)
    rows = max(flatten_io.embedding_sizes(loaded.model), default=len(tokenizer))
    return tokenizers.inputs_for(
        tokenizer, parameters, min(tokenizer.model_max_length, MAX_TOKENS), rows
    )


def save(
    loaded: LoadedModel,
    given: str | None,
    previous: Artifact | None,
    inputs: Sequence[TensorSpec],
    workspace: Path,
) -> tuple[Processor | None, str | None]:
    """Write the processor into `workspace`. Also return the --tokenizer to record."""
    if given is None and previous and previous.manifest:
        earlier = previous.manifest.options.get("tokenizer")
        old, new = previous.manifest.signature.inputs[0], inputs[0]
        fits = (old.is_float, len(old.shape)) == (new.is_float, len(new.shape))
        # What came with a hub model is that model's alone.
        came_with_it = previous.manifest.source.get("name", "").startswith("hf:")
        is_wanted = earlier or not (came_with_it or loaded.processors or loaded.inputs)
        if previous.processor and fits and is_wanted:
            if remembered.is_stored(previous.processor):
                log.info("The columns of %s are kept, unless --data replaces them.", previous)
            else:
                log.info("The processor of %s is kept. --tokenizer replaces a tokenizer.", previous)
            folder = shutil.copytree(previous.processor.folder, workspace / FOLDER)
            return Processor(folder), earlier
    takes_ids = any("INT" in spec.dtype and spec.shape for spec in inputs)
    if given not in (None, NONE) and len(loaded.processors) == 1 and not takes_ids:
        raise InputError(
            f"--tokenizer is for a model that takes token ids, and this takes {listing(inputs)}.",
            "Declare them as integers, as in: --input-shape input_ids=1..128:int64",
        )
    for each in loaded.processors:
        each.save_pretrained(workspace / FOLDER)
    return Processor.of_version(workspace), None if given == NONE else given
