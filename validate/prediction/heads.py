"""Which of a model's outputs answer its task, as far as its signature and manifest tell."""

from collections.abc import Mapping, Sequence

from triton_parity.core import tasks
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.validate.measure.output_kinds import EMBEDDING


def class_names(classes: Sequence[str], count: int) -> tuple[str, ...]:
    return tuple(classes) if len(classes) == count else tuple(f"class {i}" for i in range(count))


def for_each_token(signature: Signature, task: str | None, class_count: int) -> TensorSpec | None:
    """Return a text model's output with class scores for each token, if it is a tagger."""
    tables = [spec for spec in signature.outputs if spec.is_float and len(spec.shape) == 2]
    if task != tasks.TOKEN_CLASSIFICATION:
        has_vector = any(spec.shape == (class_count,) for spec in signature.outputs)
        tables = [spec for spec in tables if spec.shape[1] == class_count > 1 and not has_vector]
    return min(tables, key=lambda spec: "logit" not in spec.name.lower(), default=None)


def of_task(signature: Signature, kinds: Mapping[str, str]) -> list[TensorSpec]:
    """Return the outputs that a client wants. An embedder's states for each token are not."""
    stated = [spec for spec in signature.outputs if spec.name in kinds]
    embeddings = [spec for spec in stated if kinds[spec.name] == EMBEDDING]
    return embeddings or stated or list(signature.outputs)
