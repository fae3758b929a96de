"""INT8 and BF16 verdicts on published models, with default options. Run with -s for the figures."""

import runpy

import numpy as np
import pytest
import torch
import transformers
from helpers import failed
from int8_recipes import add_all, export, headlines, noise_like, quantise

from triton_parity import convert, validate
from triton_parity.validate import Location

pytestmark = pytest.mark.acceptance

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
HONEST = ("tensorrt", "percentile", "uint8", "per-tensor")
CAUSES = {
    "noise": "Calibrated on noise",
    "noise-uint8": "Calibrated on noise",
    "unit": "Calibrated on pixels in 0..1 or -1..1",
    "bytes": "Calibrated on pixels in 0..255",
    "weights": "Other weights or operations",
}


def pixels(shared, rows, size):
    images = torch.from_numpy(np.load(shared / "cifar10" / "cifar10-test.npz")["images"][rows])
    scaled = torch.nn.functional.interpolate(
        images.permute(0, 3, 1, 2) / 255, size, mode="bilinear"
    )
    return scaled.contiguous().numpy()


def show(report):
    for each in report.candidates:
        figures = [
            f"{check.name} {check.value / check.limit:.2f}"
            for check in each.checks
            if check.limit and check.name.startswith(("typical", "range", "weight"))
        ]
        print(each.name, each.verdict, *figures, *each.causes, *each.warnings, sep=" | ")


def resnet20(shared):
    model = runpy.run_path(shared / "cifar10" / "cifar_resnet.py")["resnet20"]()
    stored = torch.load(shared / "cifar10" / "resnet20-12fca82f.th", "cpu")["state_dict"]
    model.load_state_dict({name.removeprefix("module."): each for name, each in stored.items()})
    return model


def resnet18(_shared):
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


@pytest.mark.parametrize(
    ("build", "size", "calibrated_on", "compared"),
    [(resnet20, 32, 128, 1000), (resnet18, 224, 32, 32)],
)
def test_honest_recipes_pass_and_the_others_fail_with_their_cause(
    shared, tmp_path, build, size, calibrated_on, compared
):
    model, repo = build(shared).eval(), tmp_path / "models"
    convert.trace(model, input_shape=f"3,{size},{size}", max_batch_size=4, export=False, repo=repo)
    raw = pixels(shared, slice(5000, 5000 + calibrated_on), size)
    real = (raw - MEAN) / STD
    cases = {recipe: (recipe, real, 0) for recipe in HONEST} | {
        "noise": ("tensorrt", noise_like(real), 0),
        "noise-uint8": ("uint8", noise_like(real), 0),
        "unit": ("tensorrt", raw, 0),
        "bytes": ("tensorrt", 255 * raw, 0),
        "weights": ("tensorrt", real, 0.1),
        "one-image": ("uint8", real[:1], 0),
    }
    add_all(model, repo, tmp_path, real, cases)
    data = [(pixels(shared, slice(1000, 1000 + compared), size) - MEAN) / STD]

    report = validate.compare("pt", list(cases), data=data, location=Location(repo, "local"))

    show(report)
    found = headlines(report)
    one_image = report.candidates[-1]
    del found["one-image"]
    assert found == dict.fromkeys(HONEST, "pass") | CAUSES
    assert "samples" in " ".join((*one_image.causes, *one_image.warnings))


def test_distilbert_fails_where_int8_itself_breaks_it(tmp_path):
    subjects = ("The film", "Her second novel", "Dinner", "This phone", "The ending", "Our trip")
    verbs = ("was", "never felt", "turned out to be", "is hardly")
    words = ("good", "dull", "a mess", "fine, I suppose", "wonderful", "too long")
    texts = [f"{who} {verb} {word}." for who in subjects for verb in verbs for word in words]
    texts = np.random.default_rng(0).permutation(texts).tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    tokens = tokenizer(texts, padding=True, return_tensors="np")
    names, repo = ["input_ids", "attention_mask"], tmp_path / "models"
    convert.trace(f"hf:{BERT}", max_batch_size=4, export=False, repo=repo)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        BERT, attn_implementation="eager"
    )
    example = [tokens[name][:2] for name in names]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    source = export(model.eval(), example, tmp_path / "fp32.onnx", inputs=names, axes=axes)
    recipes = ["tensorrt", "uint8", "dynamic"]
    for recipe in recipes:
        calibration = {name: tokens[name][96:] for name in names}
        file = quantise(source, tmp_path / "int8.onnx", recipe, calibration)
        convert.add(file, name=recipe, repo=repo)
    data = [{name: tokens[name][:96] for name in names}]

    report = validate.compare("pt", recipes, data=data, location=Location(repo, "local"))

    show(report)
    for each in report.candidates[:2]:
        assert "typical-error" in failed(each)
        assert f"validate diagnose pt {each.name}" in each.summary
    assert "quantised dynamically" in " ".join(report.candidates[2].warnings)
