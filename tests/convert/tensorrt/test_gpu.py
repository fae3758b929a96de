"""What needs a GPU. `make test-gpu` runs these, and fails them where it is missing."""

import networks
import pytest
import torch

from triton_parity import convert, validate
from triton_parity.convert import EngineOptions
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import Location


@pytest.mark.cuda
def test_a_trace_and_its_simulated_model_follow_the_input_to_the_gpu(tmp_path):
    model, x = networks.MakesTensors().eval(), torch.randn(3, 6)
    for artifact in (
        convert.trace(model, input_shape="6", max_batch_size=4, repo=tmp_path),
        convert.fp16(repo=tmp_path),
    ):
        actual = torch.jit.load(artifact.path, "cuda")(x.cuda())
        torch.testing.assert_close(actual.cpu(), model(x), atol=0.01, rtol=0)


@pytest.mark.cuda
def test_real_fp16_kernels_pass_and_noisy_weights_fail(shapes):
    artifact = Repository(shapes.repo).get("pt")
    sound, noisy = (torch.jit.load(artifact.path, "cuda").half() for _ in range(2))
    for weight in noisy.parameters():
        weight.data *= 1 + 0.01 * torch.randn_like(weight)
    runners = [
        ModuleRunner(lambda x, m=m: m(x.half()).float(), artifact.signature, "half", "cuda")
        for m in (sound, noisy)
    ]
    report = validate.compare(
        open_runner(artifact), runners, data=shapes.data, location=Location(shapes.repo)
    )
    assert [each.verdict for each in report.candidates] == ["pass", "fail"]


@pytest.mark.cuda
def test_the_embedded_server_uses_the_gpu(real_server, repo, shapes):
    convert.freeze(repo=repo)
    report = validate.compare(
        "pt", ["fp16", "frozen"], data=shapes.data, location=Location(repo, "start-server")
    )
    assert report.passed
    assert report.reference.device == "gpu"


@pytest.mark.tensorrt
def test_the_whole_job_with_a_real_engine(real_server, repo, shapes):
    built = convert.trt(engine="embedded", data=shapes.data, repo=repo)
    assert built.manifest.options["network"]["math_layers"] == {"fp16": 7, "fp32": 0}
    assert convert.inspect(built.path).engines[0].gpu == torch.cuda.get_device_name()
    assert convert.trt(engine="embedded", repo=repo).version == built.version
    assert validate.compare(data=shapes.data, location=Location(repo, "start-server")).passed


@pytest.mark.tensorrt
@pytest.mark.parametrize(
    "options",
    [EngineOptions(format="plan"), EngineOptions("fp32"), EngineOptions(keep_fp32=("2",))],
)
def test_other_engines_pass_their_check_before_publishing(repo, options):
    assert convert.trt(options=options, engine="embedded", repo=repo).path.name == options.file


@pytest.mark.tensorrt
@pytest.mark.parametrize(("parent", "precision"), [("onnx", "fp16"), ("int8", "int8")])
def test_a_plan_from_onnx_passes_its_check_before_publishing(repo, shapes, parent, precision):
    convert.onnx(repo=repo)
    convert.int8("onnx", data=shapes.data, target="tensorrt", repo=repo)
    built = convert.trt(parent, engine="embedded", data=shapes.data, repo=repo)
    assert (built.path.name, built.manifest.precision) == ("model.plan", precision)
    assert built.manifest.options["network"]["math_layers"][precision] == 7
