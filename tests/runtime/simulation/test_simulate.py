import networks
import pytest
import torch
import trt_models
from helpers import config, put
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError
from triton_parity.validate import Location


def simulated(model, repo, shape="6", **options):
    convert.trace(model, input_shape=shape, max_batch_size=8, repo=repo)
    return torch.jit.load(convert.fp16(repo=repo, **options).path)


def passes(repo):
    return validate.compare("pt", "fp16", location=Location(repo, "local")).passed


def test_rounding_matches_native_half_before_and_after_jit_optimisation(tmp_path):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(8, 6)
    file = simulated(model, tmp_path)
    native = model.half()(x.half()).float()
    for _ in range(4):
        assert torch.equal(file(x), file(x).half().float())
        torch.testing.assert_close(file(x), native, atol=5e-4, rtol=0)


def test_kept_modules_and_a_models_own_float_stay_in_fp32(tmp_path):
    simulated(networks.Overflows(), tmp_path / "a")
    simulated(networks.Overflows(), tmp_path / "b", keep_fp32=["norm"])
    simulated(networks.Overflows(careful=True), tmp_path / "c")
    assert [passes(tmp_path / name) for name in "abc"] == [False, True, True]


def test_masks_integers_and_module_lists(tmp_path):
    file = simulated(networks.Tokens(), tmp_path, ["1..20:int64", "1..20"], keep_fp32=["layers.1"])
    assert file(torch.ones(1, 9, dtype=torch.long), torch.zeros(1, 9))[0].isfinite().all()
    assert passes(tmp_path)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (networks.Shuffles(), "3,8,8"),
        (networks.LoopsOverRows(), "6"),
        (nn.LSTM(6, 5, batch_first=True), "4,6"),
    ],
)
def test_views_writes_loops_and_recurrence(tmp_path, model, shape):
    if isinstance(model, nn.LSTM):
        model.register_forward_hook(lambda _module, _inputs, outputs: outputs[0])
    simulated(model, tmp_path, shape)
    assert passes(tmp_path)


@pytest.mark.parametrize("name", ["steps", "recurrent_state", "device_and_type", "stft"])
@pytest.mark.acceptance
def test_both_variants_of_models_with_steps_state_devices_and_ffts(tmp_path, name):
    signature = trt_models.trace(name, tmp_path).manifest.signature
    for variant in (convert.fp16(repo=tmp_path), convert.freeze(repo=tmp_path)):
        assert variant.manifest.signature == signature
    assert validate.compare("pt", ["fp16", "frozen"], location=Location(tmp_path, "local")).passed
    assert validate.lint(tmp_path) == []


def test_a_quantized_model_has_no_simulated_model_and_no_engine(tmp_path, cli):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 3)))
    convert.trace(model, input_shape="6", repo=tmp_path)
    convert.freeze(repo=tmp_path)
    put(tmp_path, "laid_out", torch.jit.script(model), config("input:FP32:1,6", "y:FP32:1,3"))
    for parent in ("pt", "frozen", "laid_out"):
        for words in (["fp16"], ["trt", "--dry-run"], ["trt", "--engine", "embedded"]):
            done = cli("convert", *words, "--from", parent, "--repo", tmp_path)
            assert done.code == 1
            assert "runs on the CPU only" in done.err


def test_names_that_cannot_be_kept(tmp_path):
    with pytest.raises(InputError, match="Did you mean: head"):
        simulated(networks.Plain(), tmp_path, keep_fp32=["haed"])
    put(
        tmp_path,
        "icy",
        torch.jit.freeze(torch.jit.script(networks.Plain().eval())),
        config("x:FP32:6", "y:FP32:3", 8),
    )
    with pytest.raises(InputError, match="frozen"):
        convert.fp16("icy", keep_fp32=["head"], repo=tmp_path)


def test_every_command_says_that_the_simulated_model_is_not_an_engine(repo, cli):
    for words in (
        ("convert", "fp16"),
        ("convert", "list"),
        ("validate", "compare", "pt", "fp16", "--local"),
    ):
        assert "not a TensorRT engine" in cli(*words, "--repo", repo).out


def test_the_frozen_variant_is_held_to_fp32(repo, shapes):
    tuned = convert.freeze(repo=repo).manifest.options
    rates = tuned["samples_per_second"]
    assert len(rates) == 3
    assert rates[tuned["method"]] == max(rates.values())
    (result,) = validate.compare(
        "pt", "frozen", data=shapes.data, location=Location(repo, "local")
    ).candidates
    assert result.verdict == "pass"
    assert result.precision in ("fp32", "tf32")
