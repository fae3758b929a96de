"""Turning a Runner's inputs into the arrays that an ONNX graph is fed."""

from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays, reshape_sizes
from triton_parity.core.triton import config as configs
from triton_parity.runtime.runner import to_request


def of(artifact: Artifact, inputs: Arrays) -> dict[str, Array]:
    """Return the inputs in the shapes that the model sees, after the config's `reshape`."""
    config = artifact.config
    request = to_request(config, artifact.signature, inputs)
    batch_dims = 1 if config.max_batch_size else 0
    feed = {}
    for tensor in config.input:
        shape = request[tensor.name].shape
        sample = reshape_sizes(shape[batch_dims:], tensor.dims, configs.model_dims(tensor))
        feed[tensor.name] = request[tensor.name].reshape(shape[:batch_dims] + sample)
    return feed
