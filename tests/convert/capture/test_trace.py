import copy
import json

import networks
import numpy as np
import pytest
import torch
from helpers import NETWORKS

from triton_parity import convert, validate
from triton_parity.core import InputError, Preprocessing, RefusedError
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.sources import flatten_io


def trace(model, repo, **options):
    return convert.trace(model, **{"input_shape": "6", "max_batch_size": 8, "repo": repo} | options)


TRACED = ["Plain", "Structured", "Defaults", "WritesInput", "HarmlessWarning", "MakesTensors"]
SCRIPTED = ["UsesLen", "LoopsOverRows", "RareBranch", "BranchOnBatch"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "traced") for name in TRACED] + [(name, "scripted") for name in SCRIPTED],
)
def test_the_published_file_equals_the_model(tmp_path, name, kind):
    model = getattr(networks, name)()
    before = copy.deepcopy(model.state_dict())
    artifact = trace(model, tmp_path)
    assert artifact.manifest.kind == kind
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    file = torch.jit.load(artifact.path)
    assert any(module.endswith("body.0") for module, _ in file.named_modules())
    for count in (1, 5, 8):
        x = 7 * torch.randn(count, 6)
        x[0, 0] = 1234.5
        expected = flatten_io.flat_outputs(model.eval()(x.clone()))
        torch.testing.assert_close(flatten_io.flat_outputs(file(x.clone())), expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Noisy", "random"),
        ("MasksNoisily", "random"),
        ("PythonRandom", "random"),
        ("Counts", "earlier calls"),
        ("Squeezes", "batch dimension"),
        ("Normalises", "rest of its batch"),
        ("LeaksALittle", "rest of its batch"),
        ("ThroughNumpy", "constants"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(tmp_path, name, cause):
    with pytest.raises(RefusedError, match=cause) as refusal:
        trace(f"{NETWORKS}:{name}", tmp_path / "models")
    assert "networks.py:" in str(refusal.value)
    assert "# the culprit" in str(refusal.value)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("name", ["Squeezes", "Normalises"])
def test_a_model_that_fails_only_in_batches_converts_unbatched(tmp_path, name):
    model = getattr(networks, name)().eval()
    x = torch.randn(1, 6)
    answer = open_runner(trace(model, tmp_path, max_batch_size=0)).run({"input__0": x.numpy()})
    np.testing.assert_allclose(answer["output__0"], model(x).detach().reshape(1, 3), atol=1e-6)


def test_outputs_keep_their_names_and_types(tmp_path):
    outputs = trace(networks.Structured(), tmp_path).signature.outputs
    assert list(map(str, outputs)) == [
        "scores FP32 [3]",
        "extra_range_low FP32 []",
        "extra_range_high FP32 []",
        "extra_best_0 INT64 []",
    ]


def test_a_baked_in_device_follows_the_input(tmp_path):
    file = torch.jit.load(trace(networks.MakesTensors(), tmp_path).path)
    for module in file.modules():
        for name, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            module._c.setattr(name, tensor.to("meta"))
    assert file(torch.empty(2, 6, device="meta")).is_meta


def test_variable_lengths_and_inputs_by_name(tmp_path):
    model = networks.Tokens().eval()
    artifact = trace(model, tmp_path, input_shape=["mask=1..20", "tokens=1..20:int64"])
    assert (
        str(artifact.signature)
        == "mask FP32 [1..20], tokens INT64 [1..20] -> embedding FP32 [8], weights FP32 [-1]"
    )
    tokens, mask = torch.randint(50, (3, 17)), torch.ones(3, 17)
    answer = open_runner(artifact).run({"tokens": tokens.numpy(), "mask": mask.numpy()})
    np.testing.assert_allclose(
        answer["embedding"], model(tokens, mask)["embedding"].detach(), atol=1e-6
    )
    with pytest.raises(InputError, match="also needs mask"):
        trace(model, tmp_path, input_shape="20:int64")


def test_a_model_that_takes_one_dict(tmp_path):
    runner = open_runner(trace(networks.TakesDict(), tmp_path, input_shape=["b=2", "a=2"]))
    answer = runner.run({"a": np.full((1, 2), 9, "f4"), "b": np.ones((1, 2), "f4")})
    assert answer["output__0"].tolist() == [[7, 7]]


def test_a_leading_batch_dimension(tmp_path, shapes):
    artifact = trace(shapes.model, tmp_path, input_shape="1,3,32,32")
    assert artifact.signature.inputs[0].shape == (3, 32, 32)
    flat = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
    with pytest.raises(InputError, match=r"(?s)ambiguous.*N,3,2,2"):
        trace(flat, tmp_path, input_shape="1,3,2,2")
    assert trace(flat, tmp_path, input_shape="N,1,3,2,2").signature.inputs[0].shape == (1, 3, 2, 2)


def test_the_default_config_has_the_unbatched_image_layout(shapes):
    text = " ".join((shapes.repo / "one" / "config.pbtxt").read_text().split())
    for part in (
        '"pytorch_libtorch"',
        "FORMAT_NCHW dims: [3, 32, 32] reshape { shape: [1, 3, 32, 32] }",
        '"INFERENCE_MODE"',
    ):
        assert part in text
    assert "dynamic_batching" not in text
    assert "dynamic_batching" in (shapes.repo / "pt" / "config.pbtxt").read_text()
    assert (shapes.repo / "one" / "1" / "labels.txt").read_text().split() == list(shapes.classes)


def test_new_weights_keep_the_settings_and_make_variants_stale(repo, shapes, cli, tmp_path):
    convert.configure("pt", convert.ServingOptions(instances=2, warmup=True), repo=repo)
    source = "triton_parity.cli.demo_model:network"
    torch.save(shapes.model.state_dict(), tmp_path / "same.pt")
    same = cli("convert", "trace", source, "--weights", tmp_path / "same.pt", "--repo", repo)
    assert "Published pt:2" in same.out
    assert "stale" not in same.out
    done = cli("convert", "trace", source, "--repo", repo)
    assert "fp16:1 is now stale. Rebuild it: convert fp16 --from pt --name fp16 --repo " in done.out
    assert "RANDOM WEIGHTS" in done.err
    new = convert.list_versions("pt", repo=repo)[-1].artifact
    assert new.version == 3
    assert new.manifest.preprocessing == shapes.steps
    assert new.labels == shapes.classes
    assert new.config.max_batch_size == 16
    assert new.config.instance_group[0].count == 2
    assert len(new.config.model_warmup) == 2


def test_embedded_preprocessing_takes_pixels(repo, shapes):
    artifact = convert.trace(shapes.model, embed_preprocessing=True, name="one", repo=repo)
    assert str(artifact.signature.inputs[0]) == "input__0 UINT8 [32, 32, 3]"
    x = (torch.tensor(shapes.images[:1]).permute(0, 3, 1, 2) / 255 - 0.3) / 0.25
    answer = open_runner(artifact).run({"input__0": shapes.images[:1]})["output__0"]
    np.testing.assert_allclose(answer, shapes.model(x).detach(), atol=1e-4)
    convert.fp16("one", name="half", repo=repo)
    options = validate.DataOptions(limit=50)
    report = validate.compare(
        "one",
        "half",
        data=shapes.data,
        data_options=options,
        location=validate.Location(repo, "local"),
    )
    assert report.passed
    assert report.reference.top1 > 0.9


def test_settings_that_do_not_fit_are_refused(tmp_path, shapes):
    with pytest.raises(InputError, match="There are 2 labels"):
        trace(networks.Plain(), tmp_path, labels=["a", "b"])
    with pytest.raises(InputError, match="2 values"):
        convert.trace(shapes.model, preprocessing=Preprocessing((0, 0), (1, 1)), repo=tmp_path)


def test_a_detector_whose_rows_hold_the_class_takes_labels(tmp_path, caplog):
    rows = torch.nn.Sequential(torch.nn.Linear(8, 60), torch.nn.Unflatten(1, (10, 6)))
    options = {"input_shape": "8", "max_batch_size": 2, "repo": tmp_path}
    artifact = convert.trace(rows.eval(), labels=["a", "b", "c"], **options)
    assert artifact.manifest.labels == ("a", "b", "c")
    assert "classes of a detector's boxes" in caplog.text


def test_the_manifest_records_the_source(tmp_path):
    artifact = trace(f"{NETWORKS}:Plain", tmp_path, arguments={"classes": 5})
    stored = json.loads((artifact.folder / "manifest.json").read_text())
    assert stored["source"]["arguments"] == {"classes": "5"}
    assert stored["signature"]["outputs"][0]["shape"] == [5]


def test_a_retrace_scales_the_resize_and_keeps_a_batch_limit_set_by_hand(tmp_path, shapes):
    convert.trace(shapes.model, preprocessing=Preprocessing(resize=(40,)), repo=tmp_path)
    with (tmp_path / "pt" / "config.pbtxt").open("a") as file:
        file.write("max_batch_size: 5")
    again = convert.trace(shapes.model, input_shape="3,64,64", edited_config="keep", repo=tmp_path)
    assert again.manifest.preprocessing.resize == (80,)
    assert again.config.max_batch_size == 5


def test_a_frozen_half_file_is_recorded_as_fp16(tmp_path):
    model = torch.nn.Linear(6, 3).half().eval()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "half.pt")
    artifact = trace(tmp_path / "half.pt", tmp_path / "models", input_shape="6:fp16")
    assert artifact.manifest.precision == "fp16"


@pytest.mark.parametrize(
    ("module", "name"), [("modèle", "Block"), ("<run_path>", "Block"), ("blocks", "层")]
)
def test_a_class_may_have_a_name_that_is_invalid_in_torchscript(tmp_path, module, name):
    kind = type(name, (torch.nn.Linear,), {"__module__": module})
    model, x = torch.nn.Sequential(kind(6, 4), kind(4, 3)), torch.randn(2, 6)
    torch.testing.assert_close(torch.jit.load(trace(model, tmp_path).path)(x), model(x))
    assert type(model[0]) is kind


@pytest.mark.parametrize("name", ["réseau", "class", 'a"b'])
def test_an_attribute_that_torchscript_cannot_store_is_named(tmp_path, name):
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(6, 3))
    with pytest.raises(RefusedError, match=f"cannot store .* named .?{name}"):
        trace(model, tmp_path)
