"""Reading and writing `config.pbtxt`, and converting between a config and a Signature."""

import hashlib
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton import input_bounds

Config = Any  # schema.ModelConfig, whose generated module has no annotations.

schema = model_config_pb2

FILE = "config.pbtxt"
MAX_BYTES = 4 * files.MIB
LIBTORCH = "pytorch_libtorch"
PLAN = "tensorrt_plan"
ONNX = "onnxruntime_onnx"
AOTI = "torch_aoti"
HASH_KEY = "triton_parity_sha256"
# Holds the `platform` in a config for the embedded server, if its core is too old to know it.
PLATFORM_KEY = "triton_parity_platform"
_STAMP = "# Written by triton-parity, which asks before it replaces an edited copy. Checksum: "
_BACKENDS = {
    LIBTORCH: "pytorch",
    AOTI: "pytorch",
    "libtorch": "pytorch",
    PLAN: "tensorrt",
    ONNX: "onnxruntime",
    "tensorflow_graphdef": "tensorflow",
    "tensorflow_savedmodel": "tensorflow",
}
DEFAULT_FILES = {
    "pytorch": "model.pt",
    "tensorrt": "model.plan",
    "onnxruntime": "model.onnx",
    "python": "model.py",
    "openvino": "model.xml",
}
# The platforms whose file is not their backend's default.
_PLATFORM_FILES = {
    AOTI: "model.pt2",
    "tensorflow_graphdef": "model.graphdef",
    "tensorflow_savedmodel": "model.savedmodel",
}


def new(**fields: Any) -> Config:
    return schema.ModelConfig(**fields)


def copy(config: Config) -> Config:
    return deepcopy(config)


def read_text(path: Path) -> str:
    return files.read_bytes(path, "config", MAX_BYTES).decode("utf-8", "replace")


def parse(text: str, *, skip_unknown: bool = False) -> Config:
    """Parse a config's text. Raises protobuf's ParseError, which has a line and a column."""
    try:
        return text_format.Parse(text, new(), allow_unknown_field=skip_unknown)
    except RecursionError:
        raise text_format.ParseError("nested too deeply") from None


def read(path: Path, *, skip_unknown: bool = True) -> Config:
    try:
        return parse(read_text(path), skip_unknown=skip_unknown)
    except text_format.ParseError as error:
        message = f"{path} does not parse: {str(error)[:300]}"
        raise InputError(message, f"Run: validate lint {path}") from None


def render(config: Config, *, stamp: bool = False) -> str:
    body = text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
    return f"{_STAMP}{_checksum(body)}\n{body}" if stamp else body


def is_stamped(text: str) -> bool:
    """Return whether `render(stamp=True)` wrote this text, and nobody has edited it since."""
    head, _, body = text.replace("\r\n", "\n").partition("\n")
    return head == _STAMP + _checksum(body)


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def backend_of_platform(platform: str) -> str:
    return _BACKENDS.get(platform, "")


def backend(config: Config) -> str:
    return str(config.backend) or backend_of_platform(config.platform)


def model_filename(config: Config, backend: str) -> str | None:
    """Return the name of the file that Triton loads from a version's folder, if it is known."""
    if config.default_model_filename:
        return str(config.default_model_filename)
    if config.runtime == "model.py" and backend == "pytorch":
        return "model.py"
    return _PLATFORM_FILES.get(config.platform) or DEFAULT_FILES.get(backend)


def for_older_core(config: Config) -> Config:
    """Return a config that a core from before `torch_aoti` hands to the embedded backend."""
    if config.platform != AOTI or backend(config) != backend_of_platform(AOTI):
        return config
    older = copy(config)
    older.platform, older.backend = "", backend(config)
    older.default_model_filename = model_filename(config, older.backend)
    older.parameters[PLATFORM_KEY].string_value = config.platform
    return older


def as_published(served: Config) -> Config:
    """Undo `for_older_core` in a config that a server reports."""
    if PLATFORM_KEY not in served.parameters:
        return served
    config = copy(served)
    config.platform = parameters(served)[PLATFORM_KEY]
    del config.parameters[PLATFORM_KEY]
    return config


def is_cpu_only(config: Config) -> bool:
    """Return whether a config asks for the CPU. Otherwise Triton takes a GPU, if there is one."""
    groups = config.instance_group
    return bool(groups) and all(group.kind == group.KIND_CPU for group in groups)


def parameters(config: Config) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


def hashes(config: Config) -> list[str]:
    """Return the hashes of the model files that this config was published for."""
    return re.findall(r"[0-9a-f]{64}", parameters(config).get(HASH_KEY, ""))


def pin(config: Config, versions: Sequence[int], digests: Sequence[str] = ()) -> None:
    """Serve these versions only, so that replacing the config is what switches the weights."""
    config.version_policy.specific.versions[:] = versions
    config.parameters.pop(HASH_KEY, None)
    if digests:
        config.parameters[HASH_KEY].string_value = ",".join(digests)
    else:  # The bounds came from a manifest, and these versions have none.
        config.parameters.pop(input_bounds.KEY, None)


def type_name(tensor: Any) -> str:
    """Return a config tensor's data type, as the inference protocol spells it."""
    name: str = schema.DataType.Name(tensor.data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def config_type(dtype: str) -> str:
    return "TYPE_STRING" if dtype == "BYTES" else f"TYPE_{dtype}"


def model_dims(tensor: Any) -> tuple[int, ...]:
    """Return a tensor's shape inside the model, without Triton's batch dimension."""
    return tuple(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def set_signature(config: Config, signature: Signature) -> None:
    config.max_batch_size = signature.max_batch_size
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        del tensors[:]
        for spec in specs:
            tensor = tensors.add(
                name=spec.name, data_type=config_type(spec.dtype), dims=spec.shape or (1,)
            )
            if signature.max_batch_size and not spec.shape:
                tensor.reshape.SetInParent()  # An empty reshape: one scalar for each sample.
            elif not signature.max_batch_size and spec.shape and spec.batch_axis:
                tensor.reshape.shape[:] = (1, *spec.shape)
    for tensor, spec in zip(config.input, signature.inputs, strict=True):
        if not signature.max_batch_size and len(spec.shape) == 3 and spec.shape[0] in (1, 3):
            tensor.format = schema.ModelInput.FORMAT_NCHW
    config.parameters.pop(input_bounds.KEY, None)
    if bounds := input_bounds.to_text(signature.inputs):
        config.parameters[input_bounds.KEY].string_value = bounds


def signature_of(config: Config, known: Signature | None = None) -> Signature:
    """Return a config's signature. If `known` agrees with the config, its details are used."""
    if known is not None:
        expected = new()
        set_signature(expected, known)
        if _tensor_summary(expected) == _tensor_summary(config):
            return replace(known, max_batch_size=config.max_batch_size)
    inputs = tuple(_spec_of(tensor, config) for tensor in config.input if not tensor.optional)
    inputs = input_bounds.applied(parameters(config).get(input_bounds.KEY, ""), inputs)
    outputs = tuple(_spec_of(tensor, config) for tensor in config.output)
    return Signature(inputs, outputs, config.max_batch_size)


def _spec_of(tensor: Any, config: Config) -> TensorSpec:
    dims, in_model = tuple(tensor.dims), model_dims(tensor)
    if config.max_batch_size:
        return TensorSpec(tensor.name, type_name(tensor), dims if in_model else ())
    # With max_batch_size 0, people put the batch dimension into dims, as 1 or as -1.
    variable_batch = all(len(t.dims) > 1 and model_dims(t)[:1] == (-1,) for t in config.input)
    starts_with_batch = in_model[:1] == (1,) or (variable_batch and in_model[:1] == (-1,))
    # The dims of an input with an image format have no batch: a leading 1 is a channel.
    is_bare_image = getattr(tensor, "format", 0) and not tensor.HasField("reshape")
    if starts_with_batch and not is_bare_image:
        return TensorSpec(tensor.name, type_name(tensor), in_model[1:])
    return TensorSpec(tensor.name, type_name(tensor), dims, batch_axis=False)


def _tensor_summary(config: Config) -> object:
    tensors = [*config.input, *config.output]
    shapes = [(t.name, t.data_type, tuple(t.dims), model_dims(t)) for t in tensors]
    return bool(config.max_batch_size), shapes
