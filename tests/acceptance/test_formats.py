"""Real models as ONNX files and AOTInductor packages. The pretrained ones are downloaded."""

import runpy
import shutil

import pytest
from onnx_graphs import onnx
from test_hub_models import BERT, RESNET, data  # noqa: F401  `data` is a fixture.

from triton_parity import convert, validate
from triton_parity.convert import ServingOptions
from triton_parity.core import RefusedError
from triton_parity.validate import Location

pytestmark = pytest.mark.acceptance

# What stops these shared models in FP16. The others convert, and all of them do in FP32.
NOT_IN_FP16 = {
    "branch_on_size": "control flow that depends on the input",
    "empty_on_noise": "control flow that depends on the input",
    "to_device_and_type": "signal-error",
}


def failures(report):
    return [check for each in report.candidates for check in each.failed_checks]


@pytest.mark.parametrize("make", [convert.onnx, convert.aoti], ids=lambda make: make.__name__)
def test_resnet20_served_on_the_whole_test_set(real_server, resnet, tmp_path, make):
    repo = tmp_path / "models"
    shutil.copytree(resnet.repo / "pt", repo / "pt")
    variant = make(serving=ServingOptions(device="cpu"), repo=repo)
    assert variant.manifest.options["route"] == "export"
    location = Location(repo, "start-server")
    report = validate.compare("pt", variant.name, data=resnet.data, location=location)
    (result,) = report.candidates
    assert failures(report) == []
    assert (report.samples, result.precision, result.top1) == (10_000, "fp32", 0.9173)


@pytest.mark.parametrize("source", [RESNET, BERT])
def test_pretrained_models_as_onnx_in_fp32_and_fp16(real_server, tmp_path, data, source):  # noqa: F811
    repo = tmp_path / "models"
    convert.trace(source, max_batch_size=4, repo=repo)
    full, half = (convert.onnx(name=each, precision=each, repo=repo) for each in ("fp32", "fp16"))
    location = Location(repo, "start-server")
    report = validate.compare("pt", ["fp32", "fp16"], data=data(source), location=location)
    sizes = [each.path.stat().st_size for each in (full, half)]
    print(source, sizes, [n.op_type for n in onnx.load(half.path).graph.node].count("Cast"))
    assert failures(report) == []
    assert [each.precision for each in report.candidates] == ["fp32", "fp16"]
    assert sizes[1] < 0.51 * sizes[0]


def test_the_shared_models_as_onnx(shared, tmp_path):
    file, refused = shared / "models" / "cases.py", {}
    for name, case in runpy.run_path(str(file))["CASES"].items():
        repo = tmp_path / name
        convert.trace(
            f"{file}:{name}", input_shape=case.shapes, max_batch_size=case.batch, repo=repo
        )
        convert.onnx(repo=repo)
        try:
            convert.onnx(name="half", precision="fp16", repo=repo)
        except RefusedError as error:
            refused[name] = error.message
    assert refused.keys() == NOT_IN_FP16.keys(), refused
    assert [name for name, cause in NOT_IN_FP16.items() if cause not in refused[name]] == []
