"""INT8 files as other people make them: torch's exporter, then ONNX Runtime's quantiser."""

import copy
import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import torch

from triton_parity import convert
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs
from triton_parity.runtime.onnx import library


def export(model, example, file, *, inputs=("input__0",), outputs=("output__0",), axes=None):
    library.load("onnxruntime")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(map(torch.as_tensor, example)),
            str(file),
            dynamo=False,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)} | (axes or {}),
        )
    return Path(file)


def with_weight_noise(model, share):
    noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in noisy.parameters():
        if weight.dim() > 1:
            weight.data *= 1 + share * torch.randn(weight.shape, generator=generator)
    return noisy


def _options(recipe):
    tools = library.load("onnxruntime.quantization")
    products, methods = ["Conv", "Gemm", "MatMul"], tools.CalibrationMethod
    extra = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": products,
    }
    tensorrt = {"per_channel": True, "op_types_to_quantize": products, "extra_options": extra}
    uint8 = {"per_channel": True, "activation_type": tools.QuantType.QUInt8}

    def percentile(value):
        return tensorrt | {
            "calibrate_method": methods.Percentile,
            "extra_options": extra | {"CalibPercentile": value},
        }

    return {
        "tensorrt": tensorrt,
        "percentile": percentile(99.999),
        "percentile-99.99": percentile(99.99),
        "percentile-99.9": percentile(99.9),
        "entropy": tensorrt | {"calibrate_method": methods.Entropy},
        "per-tensor": tensorrt | {"per_channel": False},
        "uint8": uint8,
        "uint8-products": uint8 | {"op_types_to_quantize": products},
        "7-bit": uint8 | {"reduce_range": True},
        "qoperator": uint8 | {"quant_format": tools.QuantFormat.QOperator},
        "defaults": {},
    }[recipe]


def quantise(source, file, recipe, samples):
    """`samples` is an array for `input__0`, or arrays by name."""
    tools = library.load("onnxruntime.quantization")
    arrays = samples if isinstance(samples, dict) else {"input__0": samples}
    count = len(next(iter(arrays.values())))
    step = 8 if count % 8 == 0 else count
    feeds = ({k: v[at : at + step] for k, v in arrays.items()} for at in range(0, count, step))

    class Reader(tools.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    logging.disable(logging.WARNING)
    try:
        if recipe == "dynamic":
            tools.quantize_dynamic(source, file, weight_type=tools.QuantType.QUInt8)
        else:
            tools.quantize_static(source, file, Reader(), **_options(recipe))
    finally:
        logging.disable(logging.NOTSET)
    return Path(file)


def noise_like(samples):
    return np.random.default_rng(0).standard_normal(samples.shape, np.float32)


def put(repo, name, file):
    """Lay the file out beside `pt`, with its tensors and no manifest."""
    config = configs.new(platform="onnxruntime_onnx")
    configs.set_signature(config, Repository(repo).get("pt").signature)
    folder = Path(repo, name, "1")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, folder / "model.onnx")
    (folder.parent / "config.pbtxt").write_text(configs.render(config), encoding="utf-8")
    return name


def add_all(model, repo, folder, samples, cases):
    """Publish `{name: (recipe, calibration, weight noise)}` under another exporter's names."""
    sources = {}
    for name, (recipe, calibration, noise) in cases.items():
        if noise not in sources:
            own, file = with_weight_noise(model, noise), folder / f"{noise}.onnx"
            sources[noise] = export(own, [samples[:2]], file, inputs=["x"], outputs=["y"])
        file = quantise(sources[noise], folder / "int8.onnx", recipe, {"x": calibration})
        convert.add(file, name=name, repo=repo)


def headlines(report):
    """Each candidate's cause without its detail, or else its verdict."""
    return {
        each.name: each.causes[0].partition(":")[0] if each.causes else each.verdict
        for each in report.candidates
    }
