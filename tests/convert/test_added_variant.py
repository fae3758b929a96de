"""`convert add`, on files as torch's exporters and ONNX Runtime's quantiser write them."""

import copy
import shlex
import shutil
from types import SimpleNamespace

import networks
import numpy as np
import onnx_graphs
import pytest
import torch
from helpers import failed
from onnx_graphs import onnx
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.onnx import library
from triton_parity.validate import DataOptions, Location

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

IMAGES = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TOKENS, MASK = torch.arange(14).reshape(2, 7), torch.ones(2, 7, dtype=torch.int64)
# TensorRT's magic number and version, and then the tensors' names.
PLAN = b"ftrt" + bytes(20) + bytes([11, 4, 0, 1]) + b"image logits"


class Calls(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("parents")
    layers = (nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5))
    image, text = nn.Sequential(*layers).eval(), networks.Tokens().eval()
    options = {"export": False, "repo": folder}
    convert.trace(image, input_shape="3,8,8", max_batch_size=4, labels=list("abcde"), **options)
    convert.trace(image, name="one", input_shape="3,8,8", max_batch_size=0, **options)
    shapes = ("tokens=1..16:int64", "mask=1..16:int64")
    convert.trace(text, name="text", input_shape=shapes, max_batch_size=4, **options)
    return SimpleNamespace(folder=folder, image=image, text=text)


@pytest.fixture
def repo(parents, tmp_path):
    return shutil.copytree(parents.folder, tmp_path / "models")


@pytest.fixture
def export(parents, tmp_path):
    """Write a file with torch's older exporter. `axes` are the inputs' variable ones."""

    def write(model=None, inputs=None, outputs=("logits",), axes=(0,), **options):
        inputs, file = inputs or {"image": IMAGES[:2]}, tmp_path / "theirs.onnx"
        variable = {name: {axis: f"size{axis}" for axis in axes} for name in inputs}
        variable |= {name: {0: "size0"} for name in outputs}
        torch.onnx.export(
            copy.deepcopy(model or parents.image).eval(),
            tuple(inputs.values()),
            file,
            dynamo=False,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=variable if axes else None,
            **options,
        )
        return file

    return write


def verdict(artifact, data=None):
    assert validate.lint(artifact.folder.parent, run=False) == []
    (result,) = validate.compare(
        artifact.manifest.parent.name,
        artifact.name,
        data=data,
        data_options=DataOptions(limit=64),
        location=Location(artifact.repo.path, "local"),
    ).candidates
    return result


def names(artifact):
    return [spec.name for spec in (*artifact.signature.inputs, *artifact.signature.outputs)]


def test_a_file_becomes_a_variant_and_is_served(real_server, cli, repo, export):
    file = export()
    done = cli("convert", "add", file, "--name", "theirs", "--repo", repo)
    assert done.code == 0
    assert "image=input__0, logits=output__0" in done.err
    artifact = Repository(repo).get("theirs")
    assert artifact.path.read_bytes() == file.read_bytes()
    assert (artifact.config.platform, artifact.config.max_batch_size) == ("onnxruntime_onnx", 4)
    assert artifact.labels == tuple("abcde")
    assert [each.name for each in Repository(repo).variants_of("pt")] == ["theirs"]
    report = validate.compare("pt", "theirs", location=Location(repo, "start-server"))
    assert (report.verdict, report.candidates[0].precision) == ("pass", "fp32")


def test_the_default_exporters_data_file_is_published_too(parents, repo, tmp_path):
    file = tmp_path / "out" / "net.onnx"
    file.parent.mkdir()
    torch.onnx.export(parents.image, (IMAGES[:2],), file, dynamic_shapes=({0: "n"},))
    artifact = convert.add(file, name="theirs", repo=repo)
    file.with_name("net.onnx.data").unlink()
    assert verdict(artifact).verdict == "pass"
    with pytest.raises(InputError, match=r"net\.onnx\.data', which does not exist"):
        convert.add(file, name="theirs", repo=repo)


@pytest.mark.parametrize(
    ("parent", "rows", "axes", "asked", "limit"),
    [
        ("pt", 1, (), None, 0),
        ("pt", 3, (), None, 0),
        ("pt", 2, (0, 1, 2, 3), None, 4),
        ("pt", 2, (0,), 0, 0),
        ("pt", 2, (0,), 16, 16),
        ("one", 1, (), None, 0),
        ("one", 2, (0,), None, 1),
    ],
)
def test_fixed_and_variable_batches(repo, export, parent, rows, axes, asked, limit):
    file = export(inputs={"image": IMAGES[:rows]}, axes=axes)
    artifact = convert.add(file, name="theirs", parent=parent, max_batch_size=asked, repo=repo)
    assert artifact.config.max_batch_size == limit
    assert verdict(artifact).verdict == "pass"


def test_an_old_file_whose_weights_are_inputs(repo, export):
    file = export(opset_version=9, keep_initializers_as_inputs=True)
    assert verdict(convert.add(file, name="theirs", repo=repo)).verdict == "pass"


def test_fp16_inputs(parents, repo, export, caplog):
    file = export(copy.deepcopy(parents.image).half(), {"image": IMAGES[:2].half()})
    result = verdict(convert.add(file, name="theirs", repo=repo))
    assert (result.verdict, result.precision) == ("pass", "fp16")
    assert "image is FP16" in caplog.text
    with pytest.raises(InputError, match="The graph is in FP16, and --precision says fp32"):
        convert.add(file, name="theirs", precision="fp32", repo=repo)


def test_a_quantised_file(repo, export, tmp_path):
    quantization = library.load("onnxruntime.quantization")
    feeds = iter([{"image": IMAGES.numpy()}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(export(), tmp_path / "q.onnx", reader, reduce_range=True)
    result = verdict(convert.add(tmp_path / "q.onnx", name="theirs", repo=repo), [IMAGES])
    assert (result.verdict, result.precision) == ("pass", "int8")


@pytest.mark.parametrize("mask_type", [torch.int32, torch.bool, torch.float32])
def test_other_names_order_and_types(parents, repo, export, mask_type):
    swapped = Calls(parents.text, lambda model, mask, ids: [*model(ids, mask).values()][::-1])
    inputs = {"attention_mask": MASK.to(mask_type), "input_ids": TOKENS.int()}
    file = export(swapped, inputs, ("attention", "pooled"), axes=(0, 1))
    artifact = convert.add(file, name="theirs", parent="text", repo=repo)
    assert names(artifact) == ["input_ids", "attention_mask", "pooled", "attention"]
    assert verdict(artifact).verdict == "pass"


def test_further_outputs_are_left_out_and_tensor_chooses(parents, cli, repo, export):
    more = Calls(parents.image, lambda model, x: (model[:3](x), model(x).softmax(1), model(x)))
    file = export(more, outputs=("features", "scores", "logits"))
    guessed = convert.add(file, name="theirs", repo=repo)
    assert names(guessed) == ["image", "scores"]
    assert "typical-error" in failed(verdict(guessed))

    chosen = convert.add(file, name="theirs", tensors={"logits": "output__0"}, repo=repo)
    assert verdict(chosen).verdict == "pass"
    command = chosen.manifest.rebuild_command("theirs")
    assert command == "convert add NEW_FILE --from pt --name theirs --tensor logits=output__0"
    assert cli(*shlex.split(command.replace("NEW_FILE", str(file))), "--repo", repo).code == 0
    assert Repository(repo).get("theirs:3").signature == chosen.signature


def test_a_file_of_other_weights_fails_and_claims_no_lineage(parents, repo, export):
    other = copy.deepcopy(parents.image)
    other[3].weight.data *= 1.001
    result = verdict(convert.add(export(other), name="theirs", repo=repo))
    assert "typical-error" in failed(result)
    assert next(c.status for c in result.checks if c.name == "lineage") == "not applicable"


def test_another_layout_is_announced_and_fails(parents, repo, export, caplog):
    channels_last = Calls(parents.image, lambda model, x: model(x.permute(0, 3, 1, 2)))
    file = export(channels_last, {"image": IMAGES[:2].permute(0, 2, 3, 1)})
    assert failed(verdict(convert.add(file, name="theirs", repo=repo))) == {"contract"}
    assert "It will fail `validate compare`: input image FP32 [8, 8, 3]" in caplog.text


def test_fewer_outputs_are_announced(parents, repo, export, caplog):
    one = Calls(parents.text, lambda model, ids, mask: model(ids, mask)["embedding"])
    file = export(one, {"ids": TOKENS, "mask": MASK}, ("pooled",), axes=(0, 1))
    convert.add(file, name="theirs", parent="text", repo=repo)
    assert "1 outputs against the reference's 2" in caplog.text
    assert "`convert trace` of text again with: --output embedding" in caplog.text


def test_an_opset_that_is_too_new(repo, export, monkeypatch, caplog):
    proto, file = onnx.load(export()), repo.parent / "new.onnx"
    proto.opset_import[0].version = 23
    monkeypatch.setenv("NGC_TAG", "24.10")
    convert.add(onnx_graphs.save(proto, file), name="theirs", repo=repo)
    assert "the file has opset 23, and Triton 24.10 loads 21 at most" in caplog.text
    proto.opset_import[0].version = 99
    with pytest.raises(InputError, match="lower opset"):
        convert.add(onnx_graphs.save(proto, file), name="theirs", repo=repo)


@pytest.mark.parametrize(
    ("spoil", "words", "message"),
    [
        (lambda raw: raw[:900], (), "cut short or damaged"),
        (lambda raw: b"", (), "it is empty"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", (), "git lfs pull"),
        (bytes, ("--from", "text"), "its parent takes tokens INT64 [1..16], mask"),
        (bytes, ("--from", "nothing"), "nothing"),
        (bytes, ("--tensor", "logit=output__0"), "The file has no tensor 'logit'"),
        (bytes, ("--tensor", "logits=output"), "The parent has no tensor 'output'"),
        (bytes, ("--tensor", "logits=input__0"), "pairs an input with an output"),
        (bytes, ("--max-batch-size", "8"), "image FP32 [2, 3, 8, 8] has no variable batch"),
        (bytes, ("--max-batch-size", "-1"), "0 or more"),
    ],
)
def test_bad_input_publishes_nothing(cli, repo, export, spoil, words, message):
    file = export(axes=())
    file.write_bytes(spoil(file.read_bytes()))
    done = cli("convert", "add", file, "--name", "theirs", *words, "--repo", repo)
    assert (done.code, (repo / "theirs").exists()) == (2, False)
    assert message in " ".join(done.err.split())


def test_a_pytorch_file_is_sent_to_trace(repo):
    with pytest.raises(InputError, match="convert trace"):
        convert.add(repo / "pt" / "1" / "model.pt", name="theirs", repo=repo)


def test_a_plan(repo, tmp_path, caplog):
    file = tmp_path / "net.engine"
    file.write_bytes(PLAN)
    assert convert.add(file, name="plan", repo=repo).manifest.precision == "fp16"
    assert "judged as FP16" in caplog.text
    assert "does not seem to have 'input__0', 'output__0'" in caplog.text

    caplog.clear()
    tensors = {"image": "input__0", "logits": "output__0"}
    artifact = convert.add(file, name="plan", precision="int8", tensors=tensors, repo=repo)
    assert [each for each in caplog.records if each.levelname == "WARNING"] == []
    assert (artifact.path.name, artifact.manifest.precision) == ("model.plan", "int8")
    assert (artifact.config.platform, names(artifact)) == ("tensorrt_plan", ["image", "logits"])
    assert [group.kind == group.KIND_GPU for group in artifact.config.instance_group] == [True]
    assert "--precision int8 --tensor image=input__0" in artifact.manifest.rebuild_command("plan")


def test_an_onnx_parent_with_no_config(tmp_path):
    onnx_graphs.put(tmp_path / "m", "first", onnx_graphs.model(), None)
    renamed = onnx_graphs.model("(float[n,4] a) => (float[n,3] b) { b = MatMul(a, w) }")
    file = onnx_graphs.save(renamed, tmp_path / "second.onnx")
    artifact = convert.add(file, name="second", parent="first", repo=tmp_path / "m")
    assert verdict(artifact, [np.eye(4, dtype="f4")]).verdict == "pass"
