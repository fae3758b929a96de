"""The main job, and what follows it, on a published ResNet-20 and the CIFAR-10 test set."""

import ast
import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from helpers import ROOT
from PIL import Image
from scenarios import check_endpoints, check_in_real_pytriton, resolved
from torchvision import transforms

from triton_parity import convert, deploy, validate
from triton_parity.core.datasets import labels
from triton_parity.serve import EmbeddedServer, Endpoint, compose
from triton_parity.serve.embedded import install
from triton_parity.validate import Location

pytestmark = pytest.mark.acceptance


def test_served_from_end_to_end(real_server, resnet, tmp_path):
    repo = shutil.copytree(resnet.repo, tmp_path / "models")
    deploy.ensemble(repo=repo)
    image = Image.fromarray(np.load(resnet.data)["images"][0])
    image.save(tmp_path / "0.png")
    with EmbeddedServer(repo) as server:
        location = Location(repo, server=Endpoint(server.url))
        report = validate.compare("pt", "fp16", data=resnet.data, location=location)
        assert (report.verdict, report.samples, report.reference.top1) == ("pass", 10_000, 0.9173)
        assert (
            validate.predict("classify", tmp_path / "0.png", location=location).guesses[0].label
            == "cat"
        )
        # A client that knows nothing of this tool: one image, as JSON, with its own normalisation.
        pixels = transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))(
            transforms.ToTensor()(image)
        )
        given = triton.InferInput("input__0", pixels.shape, "FP32").set_data_from_numpy(
            pixels.numpy(), False
        )
        with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
            reply = client.infer(
                "one", [given], "1", [triton.InferRequestedOutput("output__0", False, 10)]
            )
        assert reply.as_numpy("output__0")[0].split(":")[1:] == ["3", "cat"]


@pytest.mark.parametrize(("keep", "counts"), [((), (20, 0)), (("layer2.0", "linear"), (17, 3))])
def test_the_network_that_the_converters_build(resnet, keep, counts):
    network = convert.trt_dry_run(options=convert.EngineOptions(keep_fp32=keep), repo=resnet.repo)
    assert (tuple(network.math_layers.values()), network.batch) == (counts, (1, 8, 64))
    assert [each["precision"] for each in (*network.inputs, *network.outputs)] == ["fp32", "fp32"]


def test_the_same_images_score_the_same_in_every_form(resnet, tmp_path):
    stored, classes = np.load(resnet.data), labels.read_labels("cifar10")
    images, truth = stored["images"][:200], stored["labels"][:200]
    rows = ["file;class"]
    for at, (pixels, label) in enumerate(zip(images, truth, strict=True)):
        path = (
            tmp_path
            / "folder"
            / classes[label].upper()
            / f"bild {at}.{('PNG', 'bmp', 'tif')[at % 3]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        path.with_name(f"._{path.name}").write_bytes(b"junk")
        rows.append(f"{path.relative_to(tmp_path)};{classes[label]}")
    (tmp_path / "list.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    flat = images.transpose(0, 3, 1, 2).reshape(200, -1)
    (tmp_path / "test_batch").write_bytes(
        pickle.dumps({b"data": flat, b"labels": truth.tolist()}, 2)
    )
    np.column_stack([truth.astype("u1"), flat]).tofile(tmp_path / "test_batch.bin")
    forms = [
        resnet.data,
        *(tmp_path / name for name in ("folder", "list.csv", "test_batch", "test_batch.bin")),
    ]
    options = {
        "data_options": validate.DataOptions(200),
        "location": Location(resnet.repo, "local"),
    }
    (top1,) = {
        validate.compare("pt", "fp16", data=form, **options).reference.top1 for form in forms
    }
    assert top1 > 0.85


def test_an_overflow_in_one_block(resnet, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(resnet.folder)
    model = importlib.import_module("cifar_resnet").load(resnet.folder / "resnet20-12fca82f.th")
    with torch.no_grad():
        block = model.layer2[1]
        block.bn1.weight *= 5e4
        block.bn1.bias *= 5e4
        block.conv2.weight /= 5e4
    convert.trace(model, max_batch_size=64, preprocessing=resnet.steps, repo=tmp_path)
    assert validate.diagnose(data=resnet.data, repo=tmp_path).keep_fp32 == ("layer2.1",)


def test_in_real_pytriton(real_server, resnet):
    check_in_real_pytriton(resnet.repo, resnet.data)


def test_through_sagemakers_port(real_server, resnet, tmp_path):
    check_endpoints(resnet.repo, resnet.data, tmp_path)


def test_a_published_reply_decodes_with_no_header_size(shared):
    text = next(shared.glob("seeds/003*")).read_text()
    body = ast.literal_eval(next(line for line in text.splitlines() if line.startswith("b'{")))
    assert deploy.decode(body)["labels"][0, :3].tolist() == [375, 434, 85]


def test_a_handler_imports_from_its_packed_environment(real_server, tmp_path):
    assert subprocess.run([sys.executable, "-c", "import humanize"], capture_output=True).returncode
    (tmp_path / "h").mkdir()
    (tmp_path / "h" / "requirements.txt").write_text("humanize")
    (tmp_path / "h" / "inference.py").write_text(
        "import humanize\ndef model_fn(folder): return humanize.intcomma\n"
        "def transform_fn(model, body, content_type, accept): return model(int(body)), "
        "'text/plain'\n"
    )
    repo = tmp_path / "models"
    deploy.handler(
        tmp_path / "h/inference.py",
        requirements=tmp_path / "h/requirements.txt",
        python=install.PYTHON,
        repo=repo,
    )
    assert (
        deploy.call_handler("handler", b"1234567", location=Location(repo, "start-server")).body
        == b"1,234,567"
    )


def outer_environment(folder):
    """An environment with this one's libraries, and without its editable install of this tool."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(np.__path__[0].removesuffix("/numpy"))
    return folder / "bin"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(real_server, tmp_path, route):
    tools, source = outer_environment(tmp_path / "env"), f"git+file://{ROOT}"
    if route == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone"],
            check=True,
            capture_output=True,
        )
        (source,) = tmp_path.glob("*.whl")
    subprocess.run(
        [tools / "pip", "install", "--quiet", "--no-deps", "--ignore-installed", source], check=True
    )
    work = tmp_path / "work"
    work.mkdir()
    where = "import triton_parity.core as c; print(c.__file__)"
    assert str(tmp_path) in subprocess.check_output(
        [tools / "python", "-c", where], cwd=work, text=True
    )
    for words in (["demo"], ["serve", "--export-compose", "."]):
        subprocess.run([tools / "triton-parity", *words], cwd=work, check=True, capture_output=True)
    assert (work / "docker-compose.yml").exists()


@pytest.mark.parametrize("exported", [False, True])
def test_the_converter_containers_script_outside_a_container(resnet, tmp_path, exported):
    """It installs this tool in front of the libraries that are there, and moves none of them."""
    service = resolved(compose.export(tmp_path / "c").parent if exported else ROOT)["convert"]
    script = [word.replace("$$", "$") for word in service["entrypoint"]]
    # A venv made from a venv sees the base's packages, so the libraries come by PYTHONPATH.
    variables = {
        "HOME": str(tmp_path / "home"),
        "SOURCE": service["volumes"][1]["source"],
        "TRITON_PARITY_REPO": str(resnet.repo),
        "PATH": f"{outer_environment(tmp_path / 'image')}:{os.environ['PATH']}",
        "PYTHONPATH": str(libraries_alone(tmp_path / "libraries")),
    }
    subprocess.run(
        [*script, "list", "--json", tmp_path / "l.json"], env=os.environ | variables, check=True
    )
    assert len(json.loads((tmp_path / "l.json").read_text())["versions"]) == 3
    installed = [
        path.name for path in (tmp_path / "home" / "venv").glob("lib/*/site-packages/*.dist-info")
    ]
    assert len(installed) == 1 and installed[0].startswith("triton_parity")


def libraries_alone(folder):
    folder.mkdir()
    for entry in Path(np.__path__[0]).parent.iterdir():
        if "triton_parity" not in entry.name:
            (folder / entry.name).symlink_to(entry)
    return folder
