"""Real models, with no wrapper written for them. The pretrained ones are downloaded."""

import copy

import numpy as np
import pytest
import torch
import torchvision
import transformers
from helpers import config, failed, put

from triton_parity import convert, validate
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.runtime.sources import flatten_io, load
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.validate import DataOptions, Location

pytestmark = pytest.mark.acceptance

RESNET, VIT = "timm:resnet18.a1_in1k", "hf:google/vit-base-patch16-224"
BERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def data(shared, tmp_path):
    """Twelve photographs; or for text, 192 padded sentences."""

    def make(source):
        if source != BERT:
            np.save(
                tmp_path / "d.npy", np.load(shared / "cifar10" / "cifar10-test.npz")["images"][:12]
            )
            return tmp_path / "d.npy"
        subjects = (
            "The film",
            "Her second novel",
            "Dinner",
            "This phone",
            "The ending",
            "Our trip to the coast",
        )
        verbs = ("was", "never felt", "turned out, to my surprise, to be", "is hardly")
        words = (
            "good",
            "dull",
            "a mess",
            "fine, I suppose",
            "wonderful",
            "too long",
            "cheap",
            "worth it",
        )
        texts = [
            f"{subject} {verb} {word}." for subject in subjects for verb in verbs for word in words
        ]
        tokens = transformers.AutoTokenizer.from_pretrained(source[3:])(
            texts, padding=True, return_tensors="np"
        )
        np.savez(tmp_path / "d.npz", **tokens)
        return tmp_path / "d.npz"

    return make


def serve_and_compare(repo, data):
    convert.fp16(repo=repo)
    report = validate.compare("pt", "fp16", data=data, location=Location(repo, "start-server"))
    assert report.passed, [check for check in report.candidates[0].checks if check.failed]


@pytest.mark.parametrize("source", [RESNET, "hf:microsoft/resnet-50", VIT, BERT])
def test_pretrained_models_trace_serve_and_compare(real_server, tmp_path, data, source):
    artifact = convert.trace(source, max_batch_size=4, repo=tmp_path / "m")
    assert len(artifact.labels) == (2 if source == BERT else 1000)
    serve_and_compare(tmp_path / "m", data(source))


def test_dinov2_on_a_server_whose_files_are_unknown(real_server, tmp_path, data):
    repo = tmp_path / "m"
    artifact = convert.trace("hf:facebook/dinov2-small", max_batch_size=2, repo=repo)
    convert.fp16(repo=repo)
    noisy = torch.jit.load(artifact.path)
    torch.manual_seed(0)
    for weight in noisy.parameters():
        weight.data *= 1 + 0.01 * torch.randn_like(weight)
    outputs = "last_hidden_state__0:FP32:257,384 pooler_output__1:FP32:384"
    put(repo, "noisy", noisy, config("pixel_values:FP32:3,224,224", outputs, 2))

    with EmbeddedServer(repo) as server:
        report = validate.compare(
            "pt",
            ["fp16", "noisy"],
            data=data(VIT),
            data_options=DataOptions(preprocessing=artifact.manifest.preprocessing),
            location=Location(tmp_path / "nothing", server=Endpoint(server.url)),
        )

    sound, faulty = report.candidates
    print(
        [
            f"{k.value / k.limit:.2f}"
            for c in (sound, faulty)
            for k in c.checks
            if k.name == "typical-error"
        ]
    )
    assert "not available locally" in sound.limits["pooler_output"]
    assert failed(sound) == set()
    assert "typical-error" in failed(faulty)


@pytest.mark.parametrize("source", [RESNET, VIT, BERT])
def test_native_half_passes_and_noisy_weights_fail(tmp_path, data, source):
    artifact = convert.trace(source, max_batch_size=2, repo=tmp_path / "m")
    with load.open_model(load.Source(source)) as loaded:
        half, noisy = copy.deepcopy(loaded.model).half(), loaded.model
    torch.manual_seed(0)
    for weight in noisy.parameters():
        weight.data *= 1 + 0.01 * torch.randn_like(weight)

    def runner(model, dtype):
        answers = {}

        # Native half is very slow on a CPU, so each sample is computed once.
        def one(*row):
            key = b"".join(each.numpy().tobytes() for each in row)
            if key not in answers:
                given = (
                    each[None].to(dtype) if each.is_floating_point() else each[None] for each in row
                )
                answers[key] = flatten_io.flat_outputs(model(*given))[0].float()
            return answers[key]

        return ModuleRunner(
            lambda *inputs: torch.cat(list(map(one, *inputs))), artifact.signature, str(dtype)
        )

    candidates = [runner(half, torch.half), runner(noisy, torch.float)]
    report = validate.compare(open_runner(artifact), candidates, data=data(source))
    typical = [
        next(k for k in each.checks if k.name == "typical-error") for each in report.candidates
    ]
    print(source, [f"{3 * check.value / check.limit:.2f}" for check in typical])
    assert [each.verdict for each in report.candidates] == ["pass", "fail"]
    assert "simulating FP16" in next(iter(report.candidates[0].limits.values()))


def calibrated(name, folder, images):
    """Random weights, with BatchNorm statistics from one pass, or the outputs vanish in FP16."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        name, **({"weights_backbone": None} if "lraspp" in name else {})
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    pixels = torch.nn.functional.interpolate(
        torch.tensor(np.load(images)).permute(0, 3, 1, 2) / 255, 224, mode="bilinear"
    )
    with torch.no_grad():
        model.train()((pixels - 0.45) / 0.225)
    torch.save(model.state_dict(), folder / "w.pt")
    options = {"input_shape": "3,224,224", "max_batch_size": 4, "repo": folder / "m"}
    return convert.trace(f"torchvision:{name}", weights=folder / "w.pt", **options)


@pytest.mark.parametrize(
    ("name", "survives_fp16"),
    [
        ("mobilenet_v3_small", True),
        ("mobilenet_v3_large", True),
        ("efficientnet_b0", False),
        ("convnext_tiny", True),
        ("lraspp_mobilenet_v3_large", False),
    ],
)
def test_torchvision_models_trace_serve_and_compare(
    real_server, tmp_path, data, name, survives_fp16
):
    """Untrained BatchNorm networks amplify rounding, some of them beyond the ceiling of 1%."""
    calibrated(name, tmp_path, data(name))
    convert.fp16(repo=tmp_path / "m")
    convert.freeze(repo=tmp_path / "m")
    location = Location(tmp_path / "m", "start-server")
    frozen, simulated = validate.compare(
        "pt", ["frozen", "fp16"], data=data(name), location=location
    ).candidates
    assert frozen.verdict == "pass", [check for check in frozen.checks if check.failed]
    assert (simulated.verdict == "pass") == survives_fp16
    assert survives_fp16 or "also breaks on these data in simulated FP16" in simulated.causes[0]


@pytest.mark.parametrize(
    ("source", "keep", "counts", "attention"),
    [
        ("timm:resnet50.a1_in1k", (), (54, 0), (0, 0)),
        ("mobilenet_v3_small", (), (54, 0), (0, 0)),
        (VIT, (), (74, 0), (12, 0)),
        (BERT, ("distilbert.transformer.layer.1",), (32, 6), (5, 1)),
    ],
)
def test_the_dry_run(tmp_path, data, source, keep, counts, attention):
    if ":" in source:
        convert.trace(source, max_batch_size=4, repo=tmp_path / "m")
    else:
        calibrated(source, tmp_path, data(source))
    network = convert.trt_dry_run(
        options=convert.EngineOptions(keep_fp32=keep), repo=tmp_path / "m"
    )
    assert (tuple(network.math_layers.values()), tuple(network.attention_layers.values())) == (
        counts,
        attention,
    )
    assert (network.batch, network.unsupported, network.engines) == ((1, 4, 4), (), 1)
    assert source != BERT or (network.inputs[0]["min"], network.inputs[0]["max"]) == (
        [1, 1],
        [4, 512],
    )
