"""What lint says of an ONNX file beyond its config: releases, number types and what it skipped."""

import importlib

import numpy as np
import pytest
from onnx_graphs import AFFINE, WEIGHTS, config, model, onnx, put

from triton_parity import validate
from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime import local
from triton_parity.runtime.onnx import library

ON_CPU = "instance_group { kind: KIND_CPU }"
ON_GPU = "instance_group { kind: KIND_GPU }"
UNOPTIMIZED = "optimization { graph { level: 2 } }"
FP8 = """(float[n,4] x) => (float[n,3] y) <float step = {0.01}>
    { q = QuantizeLinear<output_dtype=17>(x, step) d = DequantizeLinear(q, step) y = MatMul(d, w) }
"""
BF16_INSIDE = """(float[n,1,4] x) => (float[n,1,4] y)
    { a = Cast<to=16>(x) b = Cast<to=16>(w) p = Conv(a, b) y = Cast<to=1>(p) }"""
BF16_OUTSIDE = "(bfloat16[n,4] x) => (float[n,4] y) { y = Cast<to=1>(x) }"
INTEGER_PRODUCT = """(float[n,4] x) => (float[n,3] y)
    <float step = {0.02}, uint8 zero = {128}, int8 none = {0}> {
    q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
    v = DequantizeLinear(w, step, none) p = MatMul(d, v)
    r = QuantizeLinear(p, step, zero) y = DequantizeLinear(r, step, zero) }"""
WEIGHTS_ONLY = """(float[n,4] x) => (float[n,3] y) <float step = {0.02}>
    { v = DequantizeLinear(w, step) y = MatMul(x, v) }"""
DYNAMIC = """(float[n,4] x) => (float[n,4] y)
    { q, step, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, step, zero) }"""


def lint(folder, **options):
    return [(each.severity, each.rule) for each in validate.lint(folder, **options)]


@pytest.mark.parametrize(
    ("versions", "release", "expected"),
    [
        ({"opset": 21}, "24.10", []),
        ({"opset": 22}, "24.10", [("error", "release")]),
        ({"ir_version": 11}, "24.10", [("error", "release")]),
        ({"opset": 22}, "26.05", [("warning", "release")]),
        ({"opset": 26, "ir_version": 13}, None, []),
        ({"opset": 99}, None, [("error", "release"), ("warning", "not-run")]),
        ({"opset": 99}, "40.01", [("warning", "release"), ("warning", "not-run")]),
    ],
)
def test_the_opset_and_ir_version_are_held_against_the_release(
    tmp_path, versions, release, expected
):
    folder = put(tmp_path, "m", model(**versions), config())
    assert lint(folder, run=False, release=release) == expected


def test_fp8_runs_only_with_the_optimiser_off(tmp_path):
    x = np.array([[0.32, -0.16, 0.08, 1.28]], "f4")  # FP8 holds these exactly.
    put(tmp_path, "optimized", model(FP8, opset=21), config())
    put(tmp_path, "plain", model(FP8, opset=21), config(extra=UNOPTIMIZED))
    found = validate.lint(tmp_path)
    assert [(each.model, each.rule) for each in found] == [("optimized", "onnx-fp8")]
    with pytest.raises(InputError, match="FP8") as refusal:
        local.open_runner(Repository(tmp_path).get("optimized"))
    assert "level: 2" in refusal.value.hint
    answer = local.open_runner(Repository(tmp_path).get("plain")).run({"x": x})
    np.testing.assert_allclose(answer["y"], x @ WEIGHTS, atol=1e-6)


@pytest.mark.parametrize(
    ("graph", "largest", "extra", "expected"),
    [
        (INTEGER_PRODUCT, 65, "", [("warning", "onnx-int8-saturation")]),
        (INTEGER_PRODUCT, -128, ON_CPU, [("warning", "onnx-int8-saturation")]),
        (INTEGER_PRODUCT, 64, "", []),
        (INTEGER_PRODUCT, 127, ON_GPU, []),
        (INTEGER_PRODUCT, 127, UNOPTIMIZED, []),
        (WEIGHTS_ONLY, 127, "", []),
    ],
    ids=["8-bit", "negative", "7-bit", "gpu", "unfused", "weights-only"],
)
def test_int8_that_saturates_without_vnni_is_named(tmp_path, graph, largest, extra, expected):
    weights = np.ones((4, 3), "i1")
    weights[2, 1] = largest
    folder = put(tmp_path, "m", model(graph, weights=weights), config(extra=extra), data="w.bin")
    assert lint(folder, run=False) == expected


def test_dynamic_quantisation_is_named_as_what_mixes_the_rows(tmp_path):
    text = config(outputs="y:FP32:4", extra="dynamic_batching {}")
    (finding,) = validate.lint(put(tmp_path, "m", model(DYNAMIC), text))
    assert (finding.severity, finding.rule) == ("error", "rows-mixed")
    assert "convert int8" in finding.fix


def test_bf16_is_an_error_only_where_the_config_asks_for_a_cpu(tmp_path):
    proto = model(BF16_INSIDE, weights=np.ones((1, 1, 1), "f4"), opset=22)
    for name, extra in (("any", ""), ("cpu", ON_CPU)):
        put(tmp_path, name, proto, config("x:FP32:1,4", "y:FP32:1,4", extra=extra))
    put(tmp_path, "misnamed", proto, config("z:FP32:1,4", "y:FP32:1,4"))
    assert lint(tmp_path / "any") == [("warning", "not-run")]
    assert lint(tmp_path / "cpu") == [("error", "model-file")]
    assert lint(tmp_path / "misnamed") == [("warning", "not-run"), ("error", "onnx-name")]


def test_a_bf16_input_is_not_run_and_needs_a_recent_release(tmp_path):
    folder = put(tmp_path, "m", model(BF16_OUTSIDE), config("x:BF16:4", "y:FP32:4"))
    assert lint(folder) == [("warning", "not-run")]
    assert lint(folder, release="25.10") == [("error", "release")]


def test_a_custom_operator_needs_its_library_and_is_then_not_run(tmp_path):
    proto = model("(float[n,4] x) => (float[n,3] y) { y = acme.Blend(x) }")
    proto.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    with_library = 'model_operations { op_library_filename: "/opt/acme.so" }'
    (without,) = validate.lint(put(tmp_path, "without", proto, config()))
    assert (without.severity, without.rule) == ("error", "model-file")
    assert "acme:Blend" in without.message
    assert lint(put(tmp_path, "with", proto, config(extra=with_library))) == [
        ("warning", "not-run")
    ]


@pytest.mark.parametrize("missing", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_one_warning_that_names_it(tmp_path, monkeypatch, missing):
    folder, real = put(tmp_path, "m", model(), config()), importlib.import_module

    def without_it(name, *rest):
        if name == missing:
            raise ModuleNotFoundError(name=name)
        return real(name, *rest)

    monkeypatch.setattr(library.importlib, "import_module", without_it)
    (finding,) = validate.lint(folder)
    assert (finding.severity, finding.rule) == ("warning", "not-run")
    assert f"pip install {missing}" in finding.fix


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[: len(raw) // 2], "cut short"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda raw: b"<!DOCTYPE html><html>404</html>", "not an ONNX file"),
        (lambda raw: b"ftrt" + bytes(40), "is a TensorRT plan"),
    ],
)
def test_a_file_that_is_not_onnx_is_named_for_what_it_is(tmp_path, damage, words):
    file = put(tmp_path, "m", model(), config()) / "1/model.onnx"
    file.write_bytes(damage(file.read_bytes()))
    (finding,) = validate.lint(tmp_path)
    assert (finding.severity, finding.rule) == ("error", "model-file")
    assert words in finding.message
    with pytest.raises(InputError, match=words):
        local.open_runner(Repository(tmp_path).get("m"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64, "Git LFS pointer"),
        (bytes(20), "has 20 bytes, and the graph reads 48"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, content, words):
    """The pointer is longer than these weights, so ONNX Runtime would compute with its letters."""
    folder = put(tmp_path, "m", model(), config(), data="weights.bin")
    (folder / "1/weights.bin").write_bytes(content)
    (finding,) = validate.lint(tmp_path)
    assert (finding.rule, words in finding.message) == ("onnx-data-file", True)
    with pytest.raises(InputError, match=words):
        local.open_runner(Repository(tmp_path).get("m"))


def test_a_file_under_another_platform_is_told_its_own(tmp_path):
    put(tmp_path, "m", model(), config().replace("onnxruntime_onnx", "pytorch_libtorch"))
    (finding,) = validate.lint(tmp_path)
    assert 'platform: "onnxruntime_onnx"' in finding.fix


@pytest.mark.parametrize(
    ("file", "head", "extra"),
    [
        ("model.plan", 'platform: "tensorrt_plan"', ""),
        ("model.xml", 'backend: "openvino"', ""),
        ("a.onnx", 'backend: "onnxruntime"', 'cc_model_filenames { key: "8.0" value: "a.onnx" }'),
    ],
)
def test_a_file_that_cannot_be_checked_here_is_not_passed_in_silence(tmp_path, file, head, extra):
    text = config(extra=extra).replace('platform: "onnxruntime_onnx"', head)
    folder = put(tmp_path, "m", model(AFFINE), text, file=file)
    (folder / "1" / file).write_bytes(b"ftrt" + bytes(20) + bytes([11, 4, 0, 0]))
    assert lint(folder) == [("warning", "not-run")]
    assert lint(folder, run=False) == []


@pytest.mark.parametrize(
    ("inputs", "batch", "release", "expected"),
    [
        ("INPUT__0", 8, None, []),
        ("input__0", 8, None, [("error", "aoti-name")]),
        ("pixels", 8, None, [("error", "aoti-name")]),
        ("ARGS[0]", 1, "26.05", []),
        ("ARGS[0]", 1, "26.03", [("error", "release")]),
        ("INPUT__0", 8, "26.05", [("warning", "release")]),
        ("INPUT__0", 1, "26.02", [("error", "release")]),
    ],
)
def test_a_lone_torch_aoti_config_is_held_to_its_names(tmp_path, inputs, batch, release, expected):
    text = config(f"{inputs}:FP32:4", "OUTPUT__0:FP32:3", batch)
    (tmp_path / "m.pbtxt").write_text(text.replace("onnxruntime_onnx", "torch_aoti"))
    assert lint(tmp_path / "m.pbtxt", release=release) == expected
