"""SageMaker's wire format, archives, journal and image URIs."""

import json
import os
import tarfile

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scenarios import check_endpoints

from triton_parity import convert, deploy
from triton_parity.core import InputError, RefusedError
from triton_parity.core.signature import NUMPY_TYPES, triton_type
from triton_parity.core.triton.releases import Release
from triton_parity.deploy.sagemaker import image_uri
from triton_parity.deploy.sagemaker.journal import Journal

SHAPES = arrays.array_shapes(min_dims=1, min_side=0, max_side=3)


def tensors(dtype):
    return arrays.arrays(dtype, SHAPES, elements=st.binary(max_size=5) if dtype.hasobject else None)


@pytest.mark.parametrize("dtype", NUMPY_TYPES.values(), ids=NUMPY_TYPES)
def test_every_data_type_round_trips_and_a_cut_is_caught(dtype):
    @given(st.dictionaries(st.text(max_size=4), tensors(dtype), min_size=1, max_size=2))
    def check(named):
        body, content_type = deploy.encode(named)
        for given_type in (content_type, None, "binary/octet-stream"):
            decoded = deploy.decode(body, given_type)
            assert list(decoded) == list(named)
            for name, array in named.items():
                np.testing.assert_array_equal(decoded[name], array, strict=True)
            with pytest.raises(InputError):
                deploy.decode(body[:-1], given_type)

    check()


def test_it_reads_what_tritonclient_writes():
    named = {
        "wörds": np.array([b'{"', b""], object),
        "x": np.array([[32, 123]], "u1"),
        "f": np.array([0.5, 2], "f4"),
    }
    inputs = [
        triton.InferInput(n, a.shape, triton_type(a.dtype)).set_data_from_numpy(
            a, binary_data=n != "f"
        )
        for n, a in named.items()
    ]
    np.testing.assert_equal(
        deploy.decode(triton.InferenceServerClient.generate_request_body(inputs)[0]), named
    )


def reply(tail=b"", **fields):
    return (
        json.dumps(
            {"outputs": [{"name": "y", "datatype": "INT32", "shape": [2]} | fields]}
        ).encode()
        + tail
    )


def test_the_decode_command(cli, tmp_path):
    def decode(body):
        (tmp_path / "body").write_bytes(body)
        return cli("deploy", "decode", tmp_path / "body")

    eight = {"parameters": {"binary_data_size": 8}}
    assert json.loads(decode(reply(b" \0\0\0}\0\0\0", **eight)).out) == {"y": [32, 125]}
    assert json.loads(
        decode(
            reply(b"\x80\x3f", datatype="BF16", shape=[1], parameters={"binary_data_size": 2})
        ).out
    ) == {"y": [1]}
    bad = [
        b"",
        b"[]",
        b'{"error": "no"}',
        reply()[:20],
        reply(bytes(7), **eight),
        reply(bytes(9), **eight),
        reply(bytes(8), shape=[3], **eight),
    ]
    bad += [
        reply(data=[1]),
        reply(data=[1.5, 2]),
        reply(bytes(8), datatype="X", **eight),
        reply(b"\xff" * 8, datatype="BYTES", **eight),
    ]
    assert [(done.code, done.out) for done in map(decode, bad)] == [(2, "")] * len(bad)


@given(st.integers(0, 110), st.binary(max_size=3))
def test_any_damage_is_decoded_or_a_clear_error(index, patch):
    body = reply(bytes(8), parameters={"binary_data_size": 8})
    try:
        assert len(deploy.decode(body[:index] + patch + body[index + len(patch) :])) <= 1
    except InputError as error:
        assert "cannot be decoded" in str(error)


def test_archives_are_reproducible_and_hold_what_is_served(repo, cli, tmp_path):
    convert.fp16(repo=repo)
    deploy.ensemble("fp16", repo=repo)
    done = cli(
        "deploy",
        "package",
        "classify",
        "-o",
        tmp_path / "a.tar.gz",
        "--region",
        "eu-south-1",
        "--repo",
        repo,
    )
    assert json.loads(done.out) == {
        "Image": "692866216735.dkr.ecr.eu-south-1.amazonaws.com/sagemaker-tritonserver:26.05-py3",
        "Mode": "SingleModel",
        "Environment": {"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "classify"},
    }
    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        names = archive.getnames()
    assert {
        "classify/1",
        "classify_preprocess/1/model.py",
        "fp16/2/model.pt",
        "fp16/config.pbtxt",
    } <= set(names)
    assert not any(name.startswith(("fp16/1", "pt")) for name in names)
    for path in repo.rglob("*"):
        os.utime(path, (1, 1))
    several = deploy.package(
        ["classify", "classify_preprocess"], multi_model=True, output=tmp_path / "set", repo=repo
    )
    assert several.mode == "MultiModel"
    assert several.archives[0].read_bytes() == (tmp_path / "a.tar.gz").read_bytes()
    (repo / "fp16" / "2" / "labels.txt").unlink()
    with pytest.raises(RefusedError, match="labels"):
        deploy.package(["classify"], output=tmp_path / "b.tar.gz", repo=repo)


def test_a_journal_survives_a_cut_line_and_knows_its_endpoint(tmp_path):
    path = tmp_path / "j"
    Journal(path, "a").put("k-1", ("s3://b/1", None))
    path.write_text(path.read_text() + '["k-2", ["s3:')
    Journal(path, "a").put("k-3", ("s3://b/3", None))
    journal = Journal(path, "a")
    assert [journal.get(journal.key("k")) for _ in range(3)] == [
        ("s3://b/1", None),
        None,
        ("s3://b/3", None),
    ]
    with pytest.raises(InputError, match="another endpoint"):
        Journal(path, "b")


def test_a_journal_may_lack_or_add_fields_but_not_have_wrong_types(tmp_path):
    path = tmp_path / "journal"
    header = '{"format_version": 1, "endpoint": "a", "later": 1}\n'
    path.write_text(header + '["k-1", ["s3://b/1"]]\n["k-2", ["s3://b/2", null, 1], 1]\n')
    journal = Journal(path, "a")
    assert journal.get("k-1") == ("s3://b/1", None)
    assert journal.get("k-2") == ("s3://b/2", None)
    for line in (b'["k-1", [1, 2]]', b'["k-1", "ab"]', b"not JSON", b'["\xff"]'):
        path.write_bytes(header.encode() + line + b"\n")
        with pytest.raises(InputError, match="is damaged"):
            Journal(path, "a")


@pytest.mark.acceptance
def test_endpoints_through_the_real_sagemaker_port(real_server, repo, shapes, tmp_path):
    check_endpoints(repo, shapes.data, tmp_path)


@pytest.mark.parametrize(
    ("region", "registry"),
    [
        ("us-west-2", "763104351884.dkr.ecr.us-west-2.amazonaws.com"),
        ("ap-northeast-3", "364406365360.dkr.ecr.ap-northeast-3.amazonaws.com"),
        ("il-central-1", "780543022126.dkr.ecr.il-central-1.amazonaws.com"),
        ("cn-north-1", "727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn"),
    ],
)
def test_each_region_has_its_own_account(region, registry, caplog):
    uri = image_uri.uri(region, Release("26.05"))
    assert uri == f"{registry}/sagemaker-tritonserver:26.05-py3"
    assert ("pass --release 25.04" in caplog.text) == region.startswith("cn-")


def test_package_names_the_driver_and_guesses_no_account(cli, tmp_path):
    (tmp_path / "models" / "m" / "1").mkdir(parents=True)
    (tmp_path / "models" / "m" / "1" / "model.py").touch()
    words = ("deploy", "package", "m", "-o", tmp_path / "m.tar.gz", "--repo", tmp_path / "models")
    unknown = cli(*words, "--region", "us-gov-west-1")
    assert unknown.code == 2
    assert "--image" in unknown.err
    assert not (tmp_path / "m.tar.gz").exists()
    words += ("--region", "us-gov-west-1", "--image", "own")
    assert '"InferenceAmiVersion": "al2023-ami-sagemaker-inference-gpu-4-1"' in cli(*words).err
    assert "al2-ami-sagemaker-inference-gpu-3-1" in cli(*words, "--release", "25.04").err
