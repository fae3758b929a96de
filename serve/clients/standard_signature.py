"""Working out a model's signature from its standard metadata, which says nothing of batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec, fits
from triton_parity.serve.clients.endpoint import ModelMetadata, TensorMetadata

# The largest batch to send to a model whose limit is not known.
ASSUMED_BATCH_LIMIT = 16


@dataclass(frozen=True)
class Contract:
    """A model's signature, and how a Runner's arrays map to the server's tensors."""

    signature: Signature
    metadata: ModelMetadata
    limit_is_known: bool  # Whether the batch limit is that of the known signature.

    def to_request(self, inputs: Arrays) -> dict[str, Array]:
        stated_ranks = {tensor.name: len(tensor.shape) for tensor in self.metadata.inputs}
        request = {}
        for spec in self.signature.inputs:
            array = inputs[spec.name]
            rank = stated_ranks.get(spec.name, array.ndim if spec.batch_axis else array.ndim - 1)
            if rank < array.ndim:
                array = array.reshape(array.shape[1:])
            elif rank > array.ndim:  # One value for each sample, stated as [-1, 1].
                array = array[..., None]
            request[spec.name] = array
        return request

    def from_reply(self, reply: Arrays) -> dict[str, Array]:
        """Return the outputs. One of the wrong shape is passed on, for the caller to report."""
        specs = self.signature.outputs
        if not self.metadata.outputs:  # The names are ours, so the server's may be others.
            missing = [spec.name for spec in specs if spec.name not in reply]
            others = [reply[name] for name in reply if all(spec.name != name for spec in specs)]
            reply = {**reply, **dict(zip(missing, others, strict=False))}
        return {s.name: self._with_sample_axis(reply[s.name], s) for s in specs if s.name in reply}

    def _with_sample_axis(self, array: Array, spec: TensorSpec) -> Array:
        if not spec.shape and array.shape[1:] == (1,):
            return array[:, 0]
        if self.signature.max_batch_size:
            return array
        has_sample_axis = array.shape[:1] == (1,) and fits(array.shape[1:], spec.shape)
        return array if has_sample_axis else array[None]


def contract_of(metadata: ModelMetadata, known: Signature | None) -> Contract | None:
    """Combine the metadata with a `known` signature, which fills in only what they leave open.

    Returns None if neither gives the inputs, or neither gives the outputs.
    """
    known = known or Signature((), ())
    batched = _is_batched(metadata, known)
    # A model can have a batch dimension in its inputs, and none in some output.
    open_batch = batched or all(len(t.shape) > 1 and t.shape[0] == -1 for t in metadata.inputs)
    inputs = _specs(metadata.inputs, known.inputs, batched, open_batch)
    outputs = _specs(metadata.outputs, known.outputs, batched, open_batch)
    if not inputs or not outputs:
        return None
    same_inputs = [_unnamed(spec) for spec in inputs] == [_unnamed(spec) for spec in known.inputs]
    known_limit = known.max_batch_size if same_inputs else 0
    limit = (known_limit or ASSUMED_BATCH_LIMIT) if batched else 0
    return Contract(Signature(inputs, outputs, limit), metadata, known_limit > 0)


def _unnamed(spec: TensorSpec) -> TensorSpec:
    return replace(spec, name="")


def _is_batched(metadata: ModelMetadata, known: Signature) -> bool:
    """A model takes batches if all its tensors begin with -1, unless that is a sample's own."""
    if not metadata.inputs:
        return known.max_batch_size > 0
    one_sample = [spec.shape for spec in known.inputs]
    if not known.max_batch_size and one_sample == [tensor.shape for tensor in metadata.inputs]:
        return False
    return all(tensor.shape[:1] == (-1,) for tensor in (*metadata.inputs, *metadata.outputs))


def _specs(
    stated: Sequence[TensorMetadata], known: Sequence[TensorSpec], batched: bool, open_batch: bool
) -> tuple[TensorSpec, ...]:
    if not stated:
        return tuple(known)
    batch_sizes = (1, -1) if open_batch else (1,)
    by_name = {spec.name: spec for spec in known}
    specs = []
    for position, tensor in enumerate(stated):
        same_position = known[position] if len(known) == len(stated) else None
        counterpart = by_name.get(tensor.name, same_position)
        if counterpart and _describes(tensor, counterpart, batched):
            specs.append(replace(counterpart, name=tensor.name))
        elif batched or (len(tensor.shape) > 1 and tensor.shape[0] in batch_sizes):
            specs.append(TensorSpec(tensor.name, tensor.datatype, tensor.shape[1:]))
        else:
            specs.append(TensorSpec(tensor.name, tensor.datatype, tensor.shape, batch_axis=False))
    return tuple(specs)


def _describes(tensor: TensorMetadata, spec: TensorSpec, batched: bool) -> bool:
    """Return whether the stated tensor can be one sample, or one batch, of `spec`."""
    shapes = [(1, *spec.shape)] if spec.shape else [(1,), (1, 1)]
    if not batched:
        shapes.append(spec.shape)
    return tensor.datatype == spec.dtype and any(fits(shape, tensor.shape) for shape in shapes)
