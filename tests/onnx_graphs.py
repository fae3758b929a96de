"""Small ONNX models as a person lays them out, with no manifest."""

from pathlib import Path

import numpy as np

from triton_parity.runtime.onnx import library

onnx = library.load("onnx")
WEIGHTS = (np.arange(12, dtype="f4").reshape(4, 3) - 5) / 8
AFFINE = "(float[n,4] x) => (float[n,3] y) { y = MatMul(x, w) }"


def model(text=AFFINE, *, weights=WEIGHTS, opset=20, ir_version=10):
    """A graph from ONNX's text form. It may read the matrix `w`."""
    head = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> graph'
    parsed = onnx.parser.parse_model(f"{head} {text}")
    if any("w" in node.input for node in parsed.graph.node):
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return parsed


def save(proto, file, data=None):
    """Write a model. With `data`, its weights go into the file of that name."""
    (file.parent / (data or "")).parent.mkdir(parents=True, exist_ok=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, file, save_as_external_data=bool(data), location=data, size_threshold=0)
    return file


def config(inputs="x:FP32:4", outputs="y:FP32:3", batch=8, extra=""):
    """An onnxruntime config from `name:TYPE:dims` words."""
    lines = ['platform: "onnxruntime_onnx"', f"max_batch_size: {batch}"]
    for side, words in (("input", inputs), ("output", outputs)):
        for name, dtype, dims in (word.split(":") for word in words.split()):
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{dtype} dims: [{dims}] }}')
    return "\n".join([*lines, extra])


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def put(repo, name, proto, text, *, version=1, file="model.onnx", data=None):
    """Add a model to a repository, and return its folder. A `text` of None means no config."""
    folder = Path(repo, name)
    save(proto, folder / str(version) / file, data)
    if text is not None:
        (folder / "config.pbtxt").write_text(text, encoding="utf-8")
    return folder


def relocate(file, location):
    """Make a graph name another place for its external data."""
    proto = onnx.load(file, load_external_data=False)
    for tensor in proto.graph.initializer:
        next(each for each in tensor.external_data if each.key == "location").value = location
    file.write_bytes(proto.SerializeToString())
