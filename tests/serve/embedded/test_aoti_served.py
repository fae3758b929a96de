"""`torch_aoti` is production's platform, and the embedded server's core is too old to know it."""

import logging
import shutil
import zipfile

import numpy as np
import pytest
from helpers import tree, wait_until
from onnx_graphs import config

from triton_parity import convert, deploy, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs
from triton_parity.serve import EmbeddedServer, Endpoint, connect
from triton_parity.serve.embedded.repository_view import RepositoryView

AOTI = config("INPUT__0:FP32:4", "OUTPUT__0:FP32:3").replace("onnxruntime_onnx", "torch_aoti")
ENSEMBLE = """
ensemble_scheduling { step { model_name: "aoti" model_version: -1
    input_map { key: "INPUT__0" value: "x" } output_map { key: "OUTPUT__0" value: "y" } } }"""


def put_package(repo, text=AOTI, device="cpu", version=1):
    """A package's metadata, with no compiled code."""
    folder = repo / "aoti" / str(version)
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        name = "model/data/aotinductor/model/a.wrapper_metadata.json"
        archive.writestr(name, f'{{"AOTI_DEVICE_KEY": "{device}"}}')
    (folder.parent / "config.pbtxt").write_text(text)


def test_the_view_follows_the_repository_with_an_older_config(tmp_path):
    repo = tmp_path / "models"
    put_package(repo)
    (tmp_path / "scratch").mkdir()
    view = RepositoryView(Repository(repo), tmp_path / "scratch")
    view.refresh()
    put_package(repo, AOTI.replace("max_batch_size: 8", "max_batch_size: 2"), version=2)
    before = tree(repo)
    view.refresh()
    served = Repository(view.path).get("aoti")
    assert (served.config.platform, served.config.backend) == ("", "pytorch")
    assert served.config.max_batch_size == 2
    assert served.path.resolve() == repo / "aoti/2/model.pt2"
    assert configs.as_published(served.config).platform == "torch_aoti"
    assert tree(repo) == before
    shutil.rmtree(repo / "aoti")
    view.refresh()
    assert not list(view.path.iterdir())


def test_an_ensembles_step_reaches_the_backend(real_server, tmp_path):
    put_package(tmp_path, AOTI.replace("OUTPUT__0", "scores"))
    (tmp_path / "chain/1").mkdir(parents=True)
    text = config().replace("onnxruntime_onnx", "ensemble") + ENSEMBLE
    (tmp_path / "chain/config.pbtxt").write_text(text.replace("OUTPUT__0", "scores"))
    with EmbeddedServer(tmp_path, models=["chain"]) as server:
        assert "torch_aoti has no output 'scores'" in server.log()


def test_the_backend_alone_means_torchscript_and_lint_names_the_platform(tmp_path):
    put_package(tmp_path, AOTI.replace('platform: "torch_aoti"', 'backend: "pytorch"'))
    (finding,) = validate.lint(tmp_path)
    assert (finding.rule, 'platform: "torch_aoti"' in finding.fix) == ("model-file", True)


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 0), ("cuda", 1)])
def test_kserve_goes_by_the_packages_device_and_needs_a_release_with_the_platform(
    tmp_path, device, gpus, caplog
):
    put_package(tmp_path, device=device)
    with caplog.at_level(logging.WARNING):
        assert deploy.kserve(tmp_path, storage_uri="pvc://claim/models").gpus == gpus
    assert "aoti:1 is native code" in caplog.text
    with pytest.raises(RefusedError, match="has no platform 'torch_aoti'"):
        deploy.kserve(tmp_path, storage_uri="pvc://claim/models", release="26.02")
    with pytest.raises(InputError, match="it is an AOTInductor package"):
        deploy.python_model("aoti", repo=tmp_path)


@pytest.mark.acceptance
def test_a_compiled_package_is_served_judged_and_promoted(real_server, repo, shapes, tmp_path):
    shutil.rmtree(repo / "one")
    shutil.rmtree(repo / "fp16")
    with EmbeddedServer(repo) as server:
        artifact = convert.aoti(serving=convert.ServingOptions(device="cpu"), repo=repo)
        deploy.ensemble("aoti", repo=repo)
        published = tree(repo / "aoti")
        wait_until(lambda: "successfully loaded 'classify'" in server.log())
        location = validate.Location(repo, server=Endpoint(server.url))
        assert validate.compare("pt", "aoti", data=shapes.data, location=location).passed
        with connect("aoti", server.url, repo=repo) as served:
            assert served.config.platform == "torch_aoti"
        np.savez(tmp_path / "one.npz", images=shapes.images[:1])
        best = validate.predict("aoti", tmp_path / "one.npz", location=location).guesses[0]
        assert best.label == shapes.classes[shapes.labels[0]]
        assert not validate.lint_server(server.url)
    assert tree(repo / "aoti") == published
    (copy,) = convert.promote(tmp_path / "live", ["aoti"], repo=repo)
    assert (copy.config.platform, copy.path.name) == ("torch_aoti", "model.pt2")
    assert copy.path.read_bytes() == artifact.path.read_bytes()
    assert not validate.lint(tmp_path / "live")
    assert deploy.kserve(tmp_path / "live", storage_uri="pvc://claim/models").gpus == 0
    with deploy.PyTritonAdapter(deploy.Package(copy, variants=False)).runner as runner:
        zeros = np.zeros((2, *copy.signature.inputs[0].shape), "f4")
        assert runner.infer({"INPUT__0": zeros})["OUTPUT__0"].shape == (2, len(shapes.classes))
