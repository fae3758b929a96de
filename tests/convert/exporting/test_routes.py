"""The cast plan means the same from a stored export as from TorchScript and torch's converter."""

from dataclasses import replace

import networks
import pytest
import torch
import trt_models
from torch import nn

from triton_parity import convert
from triton_parity.convert.exporting import marks, plan, programs
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core import InputError
from triton_parity.core.datasets import synthetic
from triton_parity.core.precision import BF16, FP16, FP32
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.simulation import cast_rules

pytestmark = pytest.mark.usefixtures("exports")
# Operators that both routes spell alike, or that are the layers which TensorRT counts.
LAYERS = {*cast_rules.MATH, "softmax", "rsqrt", "tanh", "sigmoid", "cos", "layer_norm"}


class Norm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


class Rotation(nn.Module):
    """Widens both operands of a product, in the two blocks that export makes one node of."""

    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.rand(8, 8))

    def forward(self, x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return (x.float() @ self.angles.float()).cos()


class Measures(nn.Module):
    """Takes only a size from what it widened."""

    def forward(self, x):
        return x.reshape((x + 1).float().size(0), -1, 8).sigmoid()


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.stem[1].running_var.uniform_(0.5, 2), self.stem[1].running_mean.normal_()
        self.norm, self.rotation, self.measures = Norm(), Rotation(), Measures()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.alias, self.idle, self.nothing = self.layers[0], nn.Linear(1, 1), nn.Identity()
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))

    def forward(self, x):
        x = self.measures(self.rotation(self.norm(self.stem(x).flatten(2).transpose(1, 2))))
        x = self.layers[1](self.alias(self.nothing(x)).tanh())
        scores = x @ x.transpose(1, 2)
        later = torch.ones_like(scores).triu(1) > 0
        scores = scores.masked_fill(later, torch.finfo(torch.float32).min)
        return self.head(scores.softmax(-1) @ x)


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    torch.manual_seed(0)
    repo = tmp_path_factory.mktemp("habits")
    return convert.trace(Habits(), input_shape="3,5,5", max_batch_size=4, repo=repo)


def without_export(artifact):
    options = {k: v for k, v in artifact.manifest.options.items() if k != "export_sha256"}
    return replace(artifact, manifest=replace(artifact.manifest, options=options))


def both_routes(artifact, precision, keep=()):
    made = [
        programs.program_of(each, artifact.signature, precision, keep)
        for each in (artifact, without_export(artifact))
    ]
    assert [programs.route_of(each) for each in made] == ["export", "converter"]
    return made


def as_tuple(values):
    return values if isinstance(values, tuple | list) else (values,)


def layers(program):
    """Each layer's module, operator, and the type that it really computes in."""
    found = []
    for node in program.graph.nodes:
        name = plan.operator_name(node)
        if name in LAYERS or "batch_norm" in name:
            kind = "conv" if name in cast_rules.CONVOLUTIONS else name.strip("_").partition("_")[0]
            dtype = as_tuple(node.meta["val"])[0].dtype
            found.append((marks.module_of(node), kind, str(dtype).removeprefix("torch.")))
    return found


def error_of(program, artifact, rows, fractions=(0.5,)):
    arrays = synthetic.random_inputs(artifact.signature.inputs, rows, fractions=fractions)
    inputs = [torch.from_numpy(array) for array in arrays.values()]
    with torch.no_grad():
        expected = as_tuple(script_io.load(artifact.path)(*inputs))
        actual = as_tuple(program.module(check_guards=False)(*inputs))
    pairs = list(zip(actual, expected, strict=True))
    assert all((a.shape, a.dtype) == (e.shape, e.dtype) for a, e in pairs)
    return max(float((a - e).norm() / e.norm()) for a, e in pairs)


def test_the_same_layers_stay_in_fp32(habits):
    exported, converted = both_routes(habits, FP16, keep=("layers.1",))
    assert layers(exported) == layers(converted)
    assert layers(exported) == [
        ("stem.0", "conv", "float16"),
        ("norm", "rsqrt", "float32"),
        ("rotation", "matmul", "float32"),
        ("rotation", "cos", "float32"),
        ("measures", "sigmoid", "float16"),
        ("alias", "linear", "float16"),
        ("", "tanh", "float16"),
        ("layers.1", "linear", "float32"),
        ("", "matmul", "float16"),
        ("", "softmax", "float16"),
        ("", "matmul", "float16"),
        ("head", "linear", "float16"),
    ]
    assert "aten._weight_norm" not in str(exported.graph)
    for program in (exported, converted):
        assert max(error_of(program, habits, rows) for rows in (1, 4)) < 10 * FP16.rounding_error


def test_bf16_takes_the_lowest_fp32_mask_and_a_kept_batch_norm_is_not_folded(habits):
    exported, converted = both_routes(habits, BF16, keep=("stem.1",))
    assert layers(exported) == layers(converted)
    assert [(module, dtype) for module, _, dtype in layers(exported)[:2]] == [
        ("stem.0", "bfloat16"),
        ("stem.1", "float32"),
    ]
    for program in (exported, converted):
        assert FP16.rounding_error < error_of(program, habits, 3) < 10 * BF16.rounding_error


@pytest.mark.parametrize(
    ("name", "message"),
    [("layer.1", "no module 'layer.1'"), ("idle", "No operator"), ("nothing", "No operator")],
)
def test_a_wrong_name_to_keep_is_the_same_error(habits, name, message):
    errors = []
    for artifact in (habits, without_export(habits)):
        with pytest.raises(InputError, match=message) as caught:
            programs.program_of(artifact, habits.signature, FP16, (name,))
        errors.append((caught.value.message, caught.value.hint))
    assert errors[0] == errors[1]


def test_the_export_takes_a_model_that_the_converter_refuses(tmp_path):
    artifact = trt_models.trace("scaled_size", tmp_path)
    with pytest.raises(UnsupportedError, match="aten::Int"):
        programs.program_of(without_export(artifact), artifact.signature)
    program = programs.program_of(artifact, artifact.signature, FP32)
    assert max(error_of(program, artifact, 1, (f,)) for f in (0, 0.3, 1)) < 1e-6


@pytest.mark.acceptance
def test_the_converter_takes_over_where_the_export_fails_later(tmp_path):
    artifact = trt_models.trace("truncated_size", tmp_path)
    assert "export_sha256" in artifact.manifest.options
    assert programs.route_of(programs.program_of(artifact, artifact.signature)) == "converter"


@pytest.mark.acceptance
@pytest.mark.parametrize("name", sorted(set(trt_models.CASES) - {"scaled_size", "truncated_size"}))
def test_the_routes_agree_on_awkward_models(tmp_path, name):
    artifact = trt_models.trace(name, tmp_path)
    exported, converted = both_routes(artifact, FP16)
    assert layers(exported) == layers(converted)
    for rows, fractions in ((1, (0,)), (artifact.signature.batch_limit, (1, 0.6))):
        assert error_of(exported, artifact, rows, fractions) < 10 * FP16.rounding_error


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    more = {"intermediate_size": 32} if name != "gpt2" else {}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=64, use_cache=False, **sizes, **more
    )
    return transformers.AutoModel.from_config(config)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("name", "keep"), [("gpt2", "h.1"), ("llama", "layers.0.mlp"), ("bert", "pooler")]
)
def test_the_routes_agree_on_language_models(tmp_path, name, keep):
    torch.manual_seed(0)
    text = ["input_ids=1..32:int64", "attention_mask=1..32:int64"]
    artifact = convert.trace(
        language_model(name), input_shape=text, max_batch_size=2, repo=tmp_path
    )
    exported, converted = both_routes(artifact, FP16, (keep,))
    assert layers(exported) == layers(converted)
    assert {dtype for module, _, dtype in layers(exported) if module.startswith(keep)} == {
        "float32"
    }
    assert error_of(exported, artifact, 2) < 10 * FP16.rounding_error


@pytest.mark.acceptance
@pytest.mark.parametrize("careful", [True, False])
def test_the_models_own_float_prevents_the_overflow(tmp_path, careful):
    model = networks.Overflows(careful=careful)
    artifact = convert.trace(model, input_shape="6", max_batch_size=8, repo=tmp_path)
    for program in both_routes(artifact, FP16):
        assert (error_of(program, artifact, 8) < 10 * FP16.rounding_error) == careful
