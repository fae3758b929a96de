"""`convert aoti`, and the checks that a package lacks. Compiling is slow, so most share one."""

import json
import shutil
import zipfile

import networks
import numpy as np
import pytest
import torch
from torch import nn

from triton_parity import convert, validate
from triton_parity.convert import ServingOptions
from triton_parity.core import InputError, RefusedError, UnavailableError
from triton_parity.core.errors import ModelError
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs
from triton_parity.runtime import local
from triton_parity.runtime.formats import aoti_package
from triton_parity.validate import Location

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
ON_CPU = ServingOptions(device="cpu")


class Gated(networks.Plain):
    """Its width equals the example's batch of 8, which the compiler's freezing takes for a rule."""

    def forward(self, x, gate):
        x *= 2
        return self.scores((x * gate[..., None]).mean(1)), gate.sum(1)


def traced(build, repo, shape="6", batch=8):
    torch.manual_seed(0)
    model = build().eval()
    convert.trace(model, input_shape=shape, max_batch_size=batch, export=False, repo=repo)
    return model


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("aoti")
    model = traced(Gated, folder, ("x=2..10,6", "gate=2..10"))
    convert.aoti(serving=ON_CPU, repo=folder)
    return model, folder


@pytest.fixture
def package(compiled, tmp_path):
    return Repository(shutil.copytree(compiled[1], tmp_path / "models")).get("aoti")


def run(package, x, gate, config=None):
    executor = local.load_executor(config or package.config, package.path, "cpu")
    return executor.forward({"INPUT__0": x, "INPUT__1": gate})


def findings(package):
    return {(each.rule, each.severity) for each in validate.lint(package.folder.parent, run=False)}


def rewrite_metadata(package, **changes):
    with zipfile.ZipFile(package.path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(package.path, "w") as archive:
        for name, raw in members.items():
            if name.endswith("metadata.json"):
                fields = json.loads(raw) | changes
                raw = json.dumps({key: text for key, text in fields.items() if text is not None})
            archive.writestr(name, raw)


def test_the_config_is_productions_and_the_embedded_server_runs_it(real_server, package):
    config = package.config
    assert (config.platform, config.backend) == ("torch_aoti", "pytorch")
    assert package.path.name == "model.pt2"
    names = [each.name for each in (*config.input, *config.output)]
    assert names == ["INPUT__0", "INPUT__1", "OUTPUT__0", "OUTPUT__1"]
    assert package.manifest.rebuild_command("aoti") == "convert aoti --from pt --name aoti"
    assert findings(package) == set()
    assert validate.compare(
        "pt", "aoti", location=Location(package.repo.path, "start-server")
    ).passed


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_any_strides_give_the_models_answer_and_the_input_is_left_alone(compiled, package, rows):
    x, gate = torch.randn(rows, 6, 5).transpose(1, 2), torch.randn(rows, 10)[:, ::2]
    expected = compiled[0](x.clone(), gate)[0].detach()
    for given in (x, x.contiguous()):
        before = given.clone()
        np.testing.assert_allclose(run(package, given, gate)["OUTPUT__0"], expected, atol=1e-5)
        assert torch.equal(given, before)


@pytest.mark.parametrize(
    ("x", "gate", "message"),
    [
        (torch.ones(9, 5, 6), torch.ones(9, 5), "1 to 8 rows, not 9"),
        (torch.ones(0, 5, 6), torch.ones(0, 5), "1 to 8 rows, not 0"),
        (torch.ones(2, 5, 6), torch.ones(3, 5), r"'INPUT__1' is FP32 \[3, 5\]"),
        (torch.ones(2, 5, 7), torch.ones(2, 5), r"'INPUT__0' is FP32 \[2, 5, 7\]"),
        (torch.ones(2, 5, 6).double(), torch.ones(2, 5), "'INPUT__0' is FP64"),
        (torch.ones(2, 11, 6), torch.ones(2, 11), r"compiled for INPUT__0 FP32 \[2..10, 6\]"),
        (torch.ones(2, 5, 6), torch.ones(2, 4), "needs these sizes to be equal"),
    ],
)
def test_inputs_that_it_was_not_compiled_for_are_refused(package, x, gate, message):
    with pytest.raises(ModelError, match=message):
        run(package, x, gate)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("max_batch_size: 8", "max_batch_size: 16", "aoti-signature"),
        ("TYPE_FP32", "TYPE_FP64", "aoti-signature"),
        ("INPUT__1", "input__1", "aoti-name"),
        ("OUTPUT__1", "OUTPUT__2", "aoti-name"),
        ("KIND_CPU", "KIND_GPU", "instance-group"),
    ],
)
def test_lint_finds_an_edit_that_the_package_does_not_bear(package, old, new, rule):
    path = package.folder.parent / configs.FILE
    path.write_text(path.read_text().replace(old, new))
    assert (rule, "error") in findings(package)


def test_an_edited_config_lets_no_larger_batch_through(package):
    config = configs.copy(package.config)
    config.max_batch_size = 16
    with pytest.raises(ModelError, match="in batches of up to 8"):
        run(package, torch.ones(9, 5, 6), torch.ones(9, 5), config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AOTI_MACHINE": "riscv64"}, "compiled for linux riscv64"),
        ({"AOTI_CPU_ISA": "AVX512 AMX_TILE"}, "AVX512, AMX_TILE, which this CPU lacks"),
        ({"AOTI_DEVICE_KEY": "cuda"}, "compiled for a GPU, and torch sees none"),
    ],
)
def test_a_package_for_another_machine_is_not_loaded(package, monkeypatch, changes, message):
    monkeypatch.setattr(aoti_package, "_cpu_flags", lambda: {"avx2"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    rewrite_metadata(package, **changes)
    with pytest.raises(UnavailableError, match=message):
        local.open_runner(package)


def test_the_package_records_its_machine(package):
    recorded = aoti_package.read(package.path)
    assert (recorded.device, aoti_package.why_not_here(recorded)) == ("cpu", None)
    assert recorded.system
    assert recorded.instructions


def test_lint_says_when_it_cannot_know_what_a_package_takes(package):
    rewrite_metadata(package, **{aoti_package.METADATA_KEY: None})
    assert ("aoti-signature", "warning") in findings(package)


def test_no_compiler(cli, repo, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = cli("convert", "aoti", "--repo", repo)
    assert (done.code, (repo / "aoti").exists()) == (3, False)
    assert "needs a C++ compiler, and 'no-such-compiler' was not found" in done.err


@needs_compiler
def test_refusals_before_any_compiling(repo, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="one of fp32, fp16, bf16"):
        convert.aoti(precision="tf32", repo=repo)
    traced(networks.RareBranch, tmp_path / "m")
    with pytest.raises(RefusedError, match="control flow that depends on the input"):
        convert.aoti(repo=tmp_path / "m")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UnavailableError, match="compiled on that GPU"):
        convert.aoti(serving=ServingOptions(device="gpu"), repo=repo)


@needs_compiler
@pytest.mark.acceptance
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_lower_precisions_round_and_pass(repo, shapes, precision):
    artifact = convert.aoti(precision=precision, serving=ON_CPU, repo=repo)
    assert artifact.manifest.rebuild_command("aoti").endswith(f"--precision {precision}")
    options = {"data": shapes.data, "location": Location(repo, "local")}
    (result,) = validate.compare("pt", "aoti", **options).candidates
    assert (result.verdict, result.precision) == ("pass", precision)
    assert not validate.compare("pt", "aoti", policy=validate.Policy("fp32"), **options).passed


@needs_compiler
@pytest.mark.acceptance
@pytest.mark.parametrize("last", [nn.AdaptiveAvgPool2d(3), nn.Upsample(scale_factor=2)], ids=str)
def test_layers_that_the_compiler_mishandles_at_variable_sizes(tmp_path, last):
    model = traced(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), last), tmp_path, "3,4..20,4..20")
    runner = local.open_runner(convert.aoti(serving=ON_CPU, repo=tmp_path))
    for size in range(4, 21):
        image = torch.randn(2, 3, size, 24 - size)
        answer = runner.run({"INPUT__0": image.numpy()})["OUTPUT__0"]
        np.testing.assert_allclose(answer, model(image).detach(), atol=1e-5)


@needs_compiler
@pytest.mark.acceptance
def test_a_package_that_differs_from_its_parent_is_not_published(tmp_path):
    traced(lambda: nn.AdaptiveMaxPool2d(3), tmp_path, "3,8..20,8..20")
    with pytest.raises(RefusedError):
        convert.aoti(serving=ON_CPU, repo=tmp_path)
    assert not (tmp_path / "aoti").exists()
