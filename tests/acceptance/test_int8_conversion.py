"""`convert int8` and `validate diagnose` on published models."""

import copy
import itertools
import random
import shlex
import shutil

import int8_recipes
import numpy as np
import pytest
import transformers
from int8_models import kernels, with_noise

from triton_parity import convert, validate
from triton_parity.runtime.sources import load
from triton_parity.validate import DataOptions, Location

pytestmark = pytest.mark.acceptance

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def own(resnet, tmp_path):
    """A repository with only the ResNet-20, and its last 256 images to calibrate on."""
    shutil.copytree(resnet.repo / "pt", tmp_path / "models" / "pt")
    np.save(tmp_path / "last.npy", np.load(resnet.data)["images"][-256:])
    return tmp_path / "models"


def test_resnet_20_passes_in_both_forms(resnet, own, tmp_path):
    made = convert.int8(data=tmp_path / "last.npy", repo=own)
    convert.int8(name="for_trt", target="tensorrt", data=tmp_path / "last.npy", repo=own)
    found = kernels(made.path, tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (19, 9, 1)
    report = validate.compare(
        "pt",
        ["int8", "for_trt"],
        data=resnet.data,
        data_options=DataOptions(limit=3000),
        location=Location(own, "local"),
    )
    print(report.reference.top1, [each.top1 for each in report.candidates])
    assert report.passed


@pytest.mark.parametrize("recipe", [None, "tensorrt", "uint8"])
def test_a_noisy_layer_of_resnet_20_is_named(resnet, own, tmp_path, recipe):
    weights = resnet.folder / "resnet20-12fca82f.th"
    source = load.Source(f"{resnet.folder}/cifar_resnet.py:resnet20", weights=weights)
    with load.open_model(source) as loaded:
        sound = copy.deepcopy(loaded.model)
    scaled = (np.load(tmp_path / "last.npy") / 255 - resnet.steps.mean) / resnet.steps.std
    samples = np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), "f4")
    for module in (None, "conv1", "layer2.0.conv1", "layer3.1.conv2", "linear"):
        model = with_noise(sound, module, 0.5 if recipe else 0.01) if module else sound
        file = int8_recipes.export(model, [samples[:2]], tmp_path / "fp32.onnx")
        if recipe:
            file = int8_recipes.quantise(file, tmp_path / "int8.onnx", recipe, samples)
        int8_recipes.put(own, "theirs", file)
        report = validate.compare(
            "pt",
            "theirs",
            data=resnet.data,
            data_options=DataOptions(limit=128),
            location=Location(own, "local"),
        )
        stages = " ".join(each.detail for each in report.candidates[0].hops)
        assert f" in {module})" in stages if module else report.passed


def test_distilbert_breaks_until_diagnose_has_found_its_layers(tmp_path, cli):
    subjects = (
        *("The film", "Her second novel", "Dinner", "This phone", "The ending"),
        *("Our trip to the coast", "The acting", "His latest album", "The hotel", "That lecture"),
    )
    verbs = (
        *("was", "never felt", "turned out, to my surprise, to be", "is hardly", "seems"),
        "is, for all its flaws,",
    )
    words = (
        *("good", "dull", "a mess", "fine, I suppose", "wonderful", "too long", "cheap"),
        "worth it",
    )
    texts = [f"{' '.join(each)}." for each in itertools.product(subjects, verbs, words)]
    random.Random(0).shuffle(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    tokens = tokenizer(texts, padding=True, return_tensors="np")
    seen, unseen, repo = tmp_path / "seen.npz", tmp_path / "unseen.npz", tmp_path / "m"
    for rows, file in ((slice(128), seen), (slice(128, 256), unseen)):
        np.savez(file, **{name: tokens[name][rows] for name in ("input_ids", "attention_mask")})
    convert.trace(f"hf:{BERT}", max_batch_size=8, repo=repo)
    convert.int8(data=seen, repo=repo)

    found = validate.diagnose("int8", data=seen, repo=repo)
    print(found.compared, found.keep_fp32)
    assert found.compared.failed_checks and 0 < len(found.keep_fp32) < len(found.layers) == 38
    assert cli(*shlex.split(found.commands[0])).code == 0
    assert validate.compare("pt", "int8", data=unseen, location=Location(repo, "local")).passed
