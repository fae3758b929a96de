import json

import int8_models
import int8_recipes
import numpy as np
import onnx_graphs
import pytest
import torch
from int8_models import pixels, sentences, with_noise

from triton_parity import convert, validate
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.onnx import library
from triton_parity.validate import DataOptions, Location, first_layer

onnx = library.load("onnx")


def parting(repo, reference, candidate, inputs):
    batches = [Batch.unlabelled(inputs, map(str, range(len(next(iter(inputs.values()))))))]
    return first_layer.find(*map(Repository(repo).get, (reference, candidate)), batches, batches)


@pytest.fixture
def make(shapes, repo, tmp_path):
    """Publish a foreign file of the shapes model as `name`, perhaps after an edit of its graph."""

    def publish(name, model=shapes.model, recipe=None, edit=None):
        file = int8_recipes.export(model, [pixels(shapes, slice(2))], tmp_path / "fp32.onnx")
        if recipe == "fp16":
            to_fp16 = library.load("onnxruntime.transformers.float16").convert_float_to_float16
            onnx.save(to_fp16(onnx.load(file), keep_io_types=True), file)
        elif recipe:
            samples = pixels(shapes, slice(64))  # With those of `find`, so that none is clipped.
            file = int8_recipes.quantise(file, tmp_path / "int8.onnx", recipe, samples)
        if edit:
            proto = onnx.load(file)
            edit(proto.graph)
            onnx.save(proto, file)
        return int8_recipes.put(repo, name, file)

    return publish


@pytest.fixture
def find(shapes, repo):
    inputs = {"input__0": pixels(shapes, slice(32))}
    return lambda candidate, reference="pt": parting(repo, reference, candidate, inputs)


@pytest.mark.parametrize(
    ("recipe", "module", "share"),
    [
        (None, "0.0", 0.01),
        (None, "8", 0.01),
        ("fp16", "2.second.0", 0.05),
        ("tensorrt", "3.0", 0.5),
        ("uint8", "5.first.0", 0.5),
        ("qoperator", "3.0", 0.5),
    ],
)
def test_noisy_weights_are_found_and_rounding_is_not(shapes, make, find, recipe, module, share):
    assert find(make("sound", recipe=recipe)) is None
    assert find(make("bad", with_noise(shapes.model, module, share), recipe)).module == module


def test_a_file_without_names_is_told_in_the_references(shapes, make, find):
    def anonymise(graph):
        for number, node in enumerate(graph.node):
            node.name = f"n{number}"

    make("plain")
    found = find(make("bad", with_noise(shapes.model, "3.0", 0.1), edit=anonymise), "plain")
    assert str(found) == "'n7' (Conv), where the reference has Conv in 3.0"


@pytest.mark.parametrize("operator", ["Sigmoid", "Identity"])
def test_a_wrong_or_missing_activation_is_found(make, find, operator):
    def replace_relu(graph):
        next(node for node in graph.node if node.name == "/4/Relu").op_type = operator

    assert "where the reference has Relu in 4" in str(find(make("bad", edit=replace_relu)))


def test_a_wrong_range_is_found_at_its_quantiser(make, find):
    def narrow(graph):
        (scale,) = (each for each in graph.initializer if each.name == "/1/Relu_output_0_scale")
        smaller = onnx.numpy_helper.to_array(scale) / 10
        scale.CopyFrom(onnx.numpy_helper.from_array(smaller, scale.name))

    found = find(make("bad", recipe="tensorrt", edit=narrow))
    assert str(found).startswith("the rounding between '/1/Relu'") and found.module == "2.first.0"


@pytest.mark.parametrize("module", [None, "key", "value", "norm"])
def test_attention_that_is_written_in_another_way_is_no_fault(tmp_path, module):
    inputs, other = sentences(4, 9), int8_models.Attention(fused=True)
    axes = {name: {0: "batch", 1: "length"} for name in (*inputs, "y")}
    text = onnx_graphs.config("tokens:INT64:-1 mask:INT64:-1", "y:FP32:-1,5")
    models = {
        "a": int8_models.Attention(),
        "b": with_noise(other, module, 0.1) if module else other,
    }
    for name, model in models.items():
        file = int8_recipes.export(
            model, inputs.values(), tmp_path / "m.onnx", inputs=inputs, outputs=["y"], axes=axes
        )
        onnx_graphs.put(tmp_path / "r", name, onnx.load(file), text)
    found = parting(tmp_path / "r", "a", "b", inputs)
    assert (found and found.module) == module


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compare_and_diagnose_name_the_layer_of_an_added_file(shapes, repo, cli, tmp_path):
    """It has other tensor names, one fixed batch size, and its BatchNorm is not folded."""
    file = tmp_path / "theirs.onnx"
    torch.onnx.export(
        with_noise(shapes.model, "5.first.0", 0.1),
        (torch.zeros(3, 3, 32, 32),),
        file,
        dynamo=False,
        do_constant_folding=False,
    )
    convert.add(file, name="theirs", repo=repo)
    few = {"data": shapes.data, "data_options": DataOptions(limit=16)}
    report = validate.compare("pt", "theirs", location=Location(repo, "local"), **few)
    assert "first part at '/5/first/first.0/Conv'" in report.candidates[0].hops[1].detail
    words = ("--data", shapes.data, "--limit", 16, "--repo", repo, "--json", tmp_path / "d.json")
    done = cli("validate", "diagnose", "theirs", *words)
    assert done.code == 0 and "(Conv in 5.first.0)" in done.out and "FP16" not in done.out
    assert json.loads(words[-1].read_text())["compared"]["parting"]["module"] == "5.first.0"


def test_with_a_module_as_reference_the_parents_file_shows_the_layer(shapes, repo, tmp_path):
    x, noisy = pixels(shapes, slice(16)), with_noise(shapes.model, "3.0", 0.1)
    file = int8_recipes.export(noisy, [x], tmp_path / "m.onnx", inputs=["x"])
    convert.add(file, name="theirs", repo=repo)
    report = validate.compare(shapes.model, "theirs", data=[x], location=Location(repo, "local"))
    assert "(Conv in 3.0)" in report.candidates[0].hops[1].detail


def test_diagnose_says_that_two_sound_files_match_and_saves_no_verdict(shapes, repo, make, cli):
    names = make("a"), make("b", recipe="fp16")
    np.save(repo.parent / "x.npy", pixels(shapes, slice(16)))
    done = cli("validate", "diagnose", *names, "--data", repo.parent / "x.npy", "--repo", repo)
    assert (done.code, done.out.strip()) == (0, "b:1 matches a:1 on 16 samples.")
    assert not list(repo.rglob("*results.json"))
