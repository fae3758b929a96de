"""A stranger's ONNX models, with no manifest and with external data, from staging to production."""

import logging
import tarfile

import numpy as np
import pytest
from buckets import BucketServer, moto_bucket
from onnx_graphs import WEIGHTS, config, model, put
from PIL import Image

from triton_parity import convert, deploy, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime import local
from triton_parity.runtime.runner import Provenance
from triton_parity.serve import EmbeddedServer, Endpoint, connect

X = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
MEAN_COLOUR = """(float[n,3,8,8] pixels) => (float[n,3] logits)
    { means = GlobalAveragePool(pixels) flat = Flatten(means) logits = MatMul(flat, w) }"""


def release(repo, scale, version=1):
    """Add two models that agree: `bare` has no config, and `folder` its files in a folder."""
    put(repo, "bare", model(weights=WEIGHTS * scale), None, version=version, data="weights.bin")
    nested = {"file": "model.onnx/model.onnx", "data": "parts/weights.bin"}
    put(repo, "folder", model(weights=WEIGHTS * scale), config(), version=version, **nested)
    assert validate.compare("bare", "folder", location=validate.Location(repo, "local")).passed


def answer(repo, name):
    return local.open_runner(Repository(repo).get(name)).run({"x": X})["y"]


@pytest.fixture
def staging(tmp_path):
    release(tmp_path / "staging", 1)
    return tmp_path / "staging"


def test_a_reference_with_no_config_is_simulated_and_catches_other_weights(staging):
    put(staging, "noisy", model(weights=WEIGHTS * 1.05), config())
    report = validate.compare("bare", "noisy", location=validate.Location(staging, "local"))
    assert not report.passed
    assert "another signature" not in repr(report)


def test_external_data_are_promoted_and_rolled_back_with_their_graph(staging, tmp_path):
    live = tmp_path / "live"
    convert.promote(live, repo=staging)
    release(staging, 2, version=2)  # The graph's own file is the same.
    assert len({file.read_bytes() for file in staging.glob("bare/*/model.onnx")}) == 1
    assert list(map(str, convert.promote(live, repo=staging))) == ["bare:2", "folder:2"]
    for name in ("bare", "folder"):
        np.testing.assert_allclose(answer(live, name), X @ WEIGHTS * 2, atol=1e-6)
        convert.rollback(name, repo=live)
        np.testing.assert_allclose(answer(live, name), X @ WEIGHTS, atol=1e-6)
    assert validate.lint(live) == []
    (live / "bare/2/weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin"):
        convert.rollback("bare", 2, repo=live)


def test_a_pass_does_not_cover_other_or_missing_weights(staging, tmp_path):
    weights = staging / "bare/1/weights.bin"
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(RefusedError):
        convert.promote(tmp_path / "live", ["bare"], repo=staging)
    weights.unlink()
    with pytest.raises(InputError, match="does not exist"):
        convert.promote(tmp_path / "live", ["bare"], force=True, repo=staging)
    assert not (tmp_path / "live/bare").exists()


def test_a_server_reads_the_promoted_files_from_a_bucket(
    real_server, staging, tmp_path, monkeypatch, caplog
):
    with moto_bucket(monkeypatch) as bucket:
        convert.promote(bucket.url, repo=staging)
        before = bucket.objects()
        convert.promote(bucket.url, repo=staging)
        assert bucket.objects() == before
        release(staging, 2, version=2)
        convert.promote(bucket.url, repo=staging)
        convert.rollback("folder", repo=bucket.url)
        listed = convert.list_versions(repo=bucket.url)
        assert {each.standing for each in listed} == {"pass"}
        with caplog.at_level(logging.WARNING):
            service = deploy.kserve(bucket.url, release="24.10")
        assert (service.models, service.gpus) == (("bare:2", "folder:1"), 0)
        assert "The opset of bare:2, folder:1 was not held against Triton 24.10" in caplog.text
        with BucketServer(staging, bucket) as server:
            for name, scale in (("bare", 2), ("folder", 1)):
                with connect(name, server.url) as served:
                    actual = served.run({"x": X})["y"]
                np.testing.assert_allclose(actual, X @ WEIGHTS * scale, atol=1e-6)


def test_an_archive_holds_the_weights_and_a_release_that_cannot_load_them_is_refused(
    staging, tmp_path
):
    (archive,) = deploy.package(["folder"], output=tmp_path / "m.tar.gz", repo=staging).archives
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "unpacked", filter="data")
    np.testing.assert_allclose(answer(tmp_path / "unpacked", "folder"), X @ WEIGHTS, atol=1e-6)
    put(staging, "recent", model(opset=22), config())
    with pytest.raises(RefusedError, match="opset 22"):
        deploy.package(["recent"], output=tmp_path / "n.tar.gz", release="24.10", repo=staging)
    with pytest.raises(RefusedError, match="opset 22"):
        deploy.kserve(staging, storage_uri="pvc://claim/models", release="24.10")


def test_the_pytriton_adapter_takes_its_tensors_from_the_graph(staging):
    adapter = deploy.PyTritonAdapter(deploy.Package.load("bare", repo=staging))
    assert adapter.batching
    assert (adapter.inputs, adapter.outputs) == (
        [deploy.Tensor((4,), np.float32, "x")],
        [deploy.Tensor((3,), np.float32, "y")],
    )
    with adapter.runner as runner:
        np.testing.assert_allclose(runner.infer({"x": X})["y"], X @ WEIGHTS, atol=1e-6)


def test_a_weight_that_a_request_may_replace_can_be_left_out(tmp_path):
    proto = model("(float[n,4] x, float[4,3] w) => (float[n,3] y) { y = MatMul(x, w) }")
    optional = 'input { name: "w" data_type: TYPE_FP32 dims: [4, 3] optional: true }'
    put(tmp_path, "m", proto, config("x:FP32:3,4", "y:FP32:-1,3", 0, optional))
    assert validate.lint(tmp_path) == []
    runner = local.open_runner(Repository(tmp_path).get("m"))
    np.testing.assert_allclose(runner.answer({"x": X})["y"], X @ WEIGHTS, atol=1e-6)
    assert not runner.answer({"x": X, "w": np.zeros_like(WEIGHTS)})["y"].any()


def test_options_are_set_on_a_model_with_no_config(staging):
    convert.configure("bare", convert.ServingOptions(instances=3), repo=staging)
    assert not Repository(staging).get("bare").config.input
    assert {each.standing for each in convert.list_versions("bare", repo=staging)} == {"pass"}
    convert.configure("bare", convert.ServingOptions(warmup=True), repo=staging)
    written = Repository(staging).get("bare").config
    assert (written.instance_group[0].count, written.max_batch_size) == (3, 4)
    assert [list(each.inputs["x"].dims) for each in written.model_warmup] == [[4], [4]]


def test_a_python_model_and_an_ensemble_serve_it(real_server, staging, tmp_path, cli):
    deploy.python_model("folder", repo=staging)
    text = config("pixels:FP32:3,8,8", "logits:FP32:3")
    text = text.replace("dims: [3] }", 'dims: [3] label_filename: "names.txt" }')
    folder = put(staging, "colours", model(MEAN_COLOUR, weights=2 * np.eye(3, dtype="f4")), text)
    (folder / "names.txt").write_text("red\ngreen\nblue\n")
    assert "Pass --mean" in cli("deploy", "ensemble", "colours", "--repo", staging).err
    assert cli("deploy", "ensemble", "colours", "--mean", "none", "--repo", staging).code == 0
    Image.new("RGB", (8, 8), (0, 255, 0)).save(tmp_path / "green.png")
    with EmbeddedServer(staging, models=["folder_python", "classify"]) as server:
        with connect("folder_python", server.url) as served:
            np.testing.assert_allclose(served.run({"x": X})["y"], X @ WEIGHTS, atol=1e-6)
        location = validate.Location(staging, server=Endpoint(server.url))
        best = validate.predict("classify", tmp_path / "green.png", location=location).guesses[0]
        (profile,) = validate.profile(
            "colours", batch_sizes=[8], concurrency=[1], window_seconds=0.05, location=location
        )
    assert (best.label, best.probability) == ("green", pytest.approx(np.e**2 / (np.e**2 + 2)))
    assert [point.batch_size for point in profile.points] == [8]


def test_a_wrapped_graph_keeps_its_precision(staging):
    graph = """(float[n,4] x) => (float[n,3] y) <float step = {0.02}>
        { v = DequantizeLinear(w, step) y = MatMul(x, v) }"""
    put(staging, "int8", model(graph, weights=np.ones((4, 3), "i1")), config())
    for name, precision in (("int8", "int8"), ("bare", "fp32")):
        wrapped = Repository(staging).get(deploy.python_model(name, repo=staging).name)
        assert Provenance.of(wrapped).precision == precision


def test_inspect_lists_the_graph_and_hashes_its_weights(staging):
    before = convert.inspect("folder", repo=staging)
    assert before.details["inputs"] == "x FP32 [-1, 4]"
    assert before.details["data files"] == "parts/weights.bin (48 bytes)"
    (staging / "folder/1/model.onnx/parts/weights.bin").write_bytes(bytes(48))
    assert convert.inspect("folder", repo=staging).sha256 != before.sha256


def test_lineage_follows_the_files_of_a_reference_with_no_manifest(staging):
    def lineage(reference):
        report = validate.compare(reference, "added", location=validate.Location(staging, "local"))
        return next(c.status for c in report.candidates[0].checks if c.name == "lineage")

    convert.add(staging / "bare/1/model.onnx", name="added", parent="bare", repo=staging)
    assert (lineage("bare"), lineage("folder")) == ("not applicable", "not applicable")
    put(staging, "bare", model(weights=WEIGHTS + 1e-7), None, version=2, data="weights.bin")
    assert lineage("bare") == "fail"
