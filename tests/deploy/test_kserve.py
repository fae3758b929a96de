"""`deploy kserve`. No GPU is needed: an engine here is a manifest, or a plan's header."""

import json
import shutil

import boto3
import pytest
import yaml
from helpers import config, constant_model
from moto.server import ThreadedMotoServer

from triton_parity import convert, deploy, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.core.triton import releases

URI = "pvc://models/live"
A10, H100 = "NVIDIA A10G (compute capability 8.6)", "NVIDIA H100 (compute capability 9.0)"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    repo = tmp_path_factory.mktemp("kserve") / "models"
    for name, value in (("pt", 0), ("a", 0), ("b", 1)):
        convert.trace(constant_model(value), input_shape="4", name=name, repo=repo)
    return repo


@pytest.fixture
def live(traced, tmp_path):
    return shutil.copytree(traced, tmp_path / "live")


def as_engine(repo, name, tag=None, tensorrt="10.16.1.11", gpu=A10, flags=(), library="tensorrt"):
    path = repo / name / "1" / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest.update(kind="tensorrt", gpu=gpu, libraries={library: tensorrt})
    manifest["options"].update(ngc_tag=tag, flags=list(flags))
    path.write_text(json.dumps(manifest))


def append(repo, name, text):
    with (repo / name / "config.pbtxt").open("a") as file:
        file.write(text)


def model_of(service):
    return yaml.safe_load(service.yaml)["spec"]["predictor"]["model"]


def test_the_command_prints_only_the_yaml(live, cli, tmp_path):
    words = ("deploy", "kserve", "--repo", live, "--storage-uri", URI)
    done = cli(*words)
    assert done.code == 0
    assert "has not passed" in done.err
    document = yaml.safe_load(done.out)
    assert (document["kind"], document["metadata"]) == ("InferenceService", {"name": "live"})
    assert document["spec"]["predictor"]["model"] == {
        "modelFormat": {"name": "triton"},
        "runtime": "kserve-tritonserver",
        "runtimeVersion": f"{releases.DEFAULT}-py3",
        "protocolVersion": "v2",
        "storageUri": URI,
    }
    assert cli(*words, "-o", tmp_path / "out.yaml").out == ""
    assert (tmp_path / "out.yaml").read_text() == done.out


@pytest.mark.parametrize(
    ("engines", "given", "expected"),
    [
        ([{"tag": "26.03"}], None, "26.03"),
        ([{"tag": "26.03"}, {}], None, "26.03"),
        ([{}], None, "26.05"),
        ([{}], "26.03", "26.03"),
        ([{"tensorrt": "11.2.0"}], "26.08", "26.08"),
        ([{}, {"gpu": H100, "flags": ["--hardware-compatible"]}], None, "26.05"),
    ],
)
def test_the_engines_choose_the_tag(live, monkeypatch, engines, given, expected):
    monkeypatch.setenv("NGC_TAG", "25.01")
    for name, fields in zip("ab", engines, strict=False):
        as_engine(live, name, **fields)
    model = model_of(deploy.kserve(live, storage_uri=URI, release=given))
    assert model["runtimeVersion"] == f"{expected}-py3"
    assert model["resources"]["limits"] == {"nvidia.com/gpu": "1"}


@pytest.mark.parametrize(
    ("engines", "given", "error", "words"),
    [
        ([{"tag": "26.03"}, {"tag": "26.05"}], None, RefusedError, "a:1 .*26.03.*b:1 .*26.05"),
        ([{}, {"tensorrt": "11.0.1"}], None, RefusedError, "No one Triton image"),
        ([{"tag": "26.03"}], "26.05", RefusedError, "built in the image 26.03"),
        ([{}], "26.10", RefusedError, "has TensorRT 11.4"),
        ([{}, {"gpu": H100}], None, RefusedError, "No one GPU"),
        ([{"library": "tensorrt-rtx"}], None, RefusedError, "TensorRT-RTX"),
        ([{"tensorrt": "10.1.0"}], None, InputError, "--release"),
    ],
)
def test_conflicting_needs_write_nothing(live, tmp_path, engines, given, error, words):
    for name, fields in zip("ab", engines, strict=False):
        as_engine(live, name, **fields)
    with pytest.raises(error, match=words):
        deploy.kserve(live, storage_uri=URI, release=given, output=tmp_path / "out.yaml")
    assert not (tmp_path / "out.yaml").exists()


def test_a_simulated_variant_is_warned_of(live, caplog):
    convert.fp16(repo=live)
    deploy.kserve(live, storage_uri=URI)
    assert caplog.text.count("only simulates FP16") == 1


def test_a_plan_with_no_manifest_is_read(live):
    (live / "plan" / "1").mkdir(parents=True)
    (live / "plan/1/model.plan").write_bytes(b"ftrt" + bytes(20) + bytes([11, 0]) + bytes(42))
    (live / "plan/config.pbtxt").write_text(config().replace("pytorch_libtorch", "tensorrt_plan"))
    service = deploy.kserve(live, storage_uri=URI)
    assert (service.release, service.gpus) == ("26.06", 1)


def test_the_configs_decide_gpus_the_cache_and_a_rollout(live):
    before = deploy.kserve(live, storage_uri=URI)
    assert (before.gpus, deploy.kserve(live, storage_uri=URI, gpu=True).gpus) == (0, 1)
    append(live, "a", "instance_group { kind: KIND_GPU gpus: [1] }")
    append(live, "b", "response_cache { enable: true }")
    after = deploy.kserve(live, storage_uri=URI, memory="8Gi")
    assert model_of(after)["resources"]["limits"] == {"nvidia.com/gpu": "2", "memory": "8Gi"}
    assert model_of(after)["args"] == ["--cache-config=local,size=67108864"]
    first, second = (each.document["spec"]["predictor"]["annotations"] for each in (before, after))
    assert first != second


def test_a_failed_damaged_or_unloadable_model_stops_it(live, cli):
    words = ("deploy", "kserve", "--repo", live, "--storage-uri", URI)
    (live / "stray").mkdir()
    assert cli(*words).code in (1, 2)
    (live / "stray").rmdir()
    assert not validate.compare("pt", "b", location=validate.Location(live, "local")).passed
    done = cli(*words)
    assert (done.code, done.out) == (1, "")
    assert "b:1" in done.err
    (live / "a/1/manifest.json").write_text("{")
    done = cli(*words)
    assert done.code == 2
    assert "manifest.json" in done.err


@pytest.mark.parametrize(
    ("uri", "name"),
    [
        ('s3://bucket/a: "b" #c\\ {{d}} é😀', "a-b-c-d"),
        ("gs://bucket/2024_Models/", "models-2024-models"),
        ("pvc://claim/模型", "models"),
        ("s3://bucket/y", "y"),
        ("s3://bucket/" + "a" * 52 + "_b", "a" * 52),
    ],
)
def test_text_stays_text_and_the_name_is_valid(live, uri, name):
    service = deploy.kserve(live, storage_uri=uri, namespace="1e3", service_account="null")
    assert yaml.safe_load(service.yaml) == service.document
    assert (service.name, model_of(service)["storageUri"]) == (name, uri)
    assert f'name: "{name}"' in service.yaml


@pytest.mark.parametrize(
    "bad",
    [
        {"storage_uri": None},
        {"storage_uri": "ftp://host/models"},
        {"storage_uri": "s3://"},
        {"storage_uri": "s3://bucket/a\nkind: Pod"},
        {"name": "My_Model"},
        {"name": "1st"},
        {"name": "a" * 54},
        {"name": "a\n"},
        {"namespace": ""},
        {"service_account": "a b"},
        {"memory": "8 GB"},
        {"release": "latest"},
    ],
    ids=str,
)
def test_bad_arguments(live, bad):
    with pytest.raises(InputError):
        deploy.kserve(live, **({"storage_uri": URI} | bad))


@pytest.fixture
def bucket(monkeypatch):
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    for key, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{moto.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(key, value)
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="kserve")
    yield client
    moto.stop()


def test_a_bucket_is_judged_by_its_manifests(live, bucket, cli):
    as_engine(live, "a", tag="26.03")
    for path in filter(lambda each: each.is_file(), live.rglob("*")):
        bucket.upload_file(str(path), "kserve", f"prod/{path.relative_to(live)}")
    done = cli("deploy", "kserve", "--repo", "s3://kserve/prod")
    assert done.code == 0, done.err
    assert done.out == deploy.kserve(live, storage_uri="s3://kserve/prod").yaml
    assert '"26.03-py3"' in done.out
    bucket.delete_object(Bucket="kserve", Key="prod/b/1/model.pt")
    with pytest.raises(RefusedError, match="b:1"):
        deploy.kserve("s3://kserve/prod")


def test_an_empty_repository(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        deploy.kserve(tmp_path, storage_uri=URI)
