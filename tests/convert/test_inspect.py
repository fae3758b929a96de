import argparse
import base64
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import config
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from triton_parity import convert
from triton_parity.core import InputError
from triton_parity.runtime.formats import detect, tensorrt_engine
from triton_parity.serve import EmbeddedServer


def write_engine_file(path):
    """The layout that Torch-TensorRT's source gives a saved engine. It holds no real plan."""
    plan = base64.b64encode(b"ftrt" + bytes(20) + bytes([11, 1, 0, 3]) + bytes(40)).decode()
    fields = [
        "10",
        "_run_on_acc_0_engine",
        "0%7%5%0%Tesla T4",
        plan,
        "x",
        "output0",
        "0",
        "gASV",
        "linux_x86_64",
    ]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "m/data.pkl",
            b"\x80\x02c__torch__.torch.classes.tensorrt\nEngine\n" + pickle.dumps(fields, 2)[2:],
        )
        archive.writestr("m/constants.pkl", pickle.dumps(()))
        archive.writestr("m/code/__torch__.py", "engine : __torch__.torch.classes.tensorrt.Engine")


def test_a_published_model_is_described_without_torch(shapes):
    code = (
        "import sys; from triton_parity.cli.main import run; run(sys.argv[1:]); "
        "print('torch' in sys.modules)"
    )
    words = ["convert", "inspect", shapes.repo / "pt" / "1" / "model.pt"]
    out = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert "Sequential.forward(input__0: Tensor) -> Tensor" in out
    assert "input__0 FP32 [3, 32, 32]" in out
    assert out.endswith("False\n")


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_files(tmp_path, zipped):
    torch.save(
        {"w": torch.ones(1), "args": argparse.Namespace()},
        tmp_path / "a.pt",
        _use_new_zipfile_serialization=zipped,
    )
    assert "argparse.Namespace" in convert.inspect(tmp_path / "a.pt").pickled
    save_file({"w": torch.ones(1)}, tmp_path / "b.pt")
    info = convert.inspect(tmp_path / "b.pt")
    assert (info.kind, info.tensors) == ("safetensors", 1)


def test_an_engines_abi_version_and_gpu(tmp_path):
    write_engine_file(tmp_path / "model.pt")
    (engine,) = convert.inspect(tmp_path / "model.pt").engines
    assert (
        str(engine) == "TensorRT 11.1.0.3, Torch-TensorRT ABI 10, Tesla T4 (compute capability 7.5)"
    )


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("Unknown type name '__torch__.torch.classes.tensorrt.Engine'", "Torch-TensorRT runtime"),
        (
            "Program to be deserialized targets a different Torch-TensorRT ABI Version (9)",
            "another ABI",
        ),
        ("tensorrt: engine plan file is generated on an incompatible device", "another GPU"),
        ("Unable to deserialize the TensorRT engine", "not the version"),
    ],
)
def test_a_load_failure_is_explained(reason, cause):
    assert cause in tensorrt_engine.explain_load_failure(reason, None)
    assert tensorrt_engine.explain_load_failure("no such file", None) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_compare_explains_an_engine_that_will_not_load(real_server, tmp_path, cli):
    (tmp_path / "trt" / "1").mkdir(parents=True)
    (tmp_path / "trt" / "config.pbtxt").write_text(config())
    write_engine_file(tmp_path / "trt" / "1" / "model.pt")
    with EmbeddedServer(tmp_path) as server:
        done = cli("validate", "compare", "trt", "trt", "--url", server.url, "--repo", tmp_path)
    assert done.code == 3
    assert "Tesla T4" in done.err
    assert "convert trt" in done.err


@given(
    st.sampled_from([b"", b"PK\3\4", b"\x80\x02", b"ftrt", b"\5\0\0\0\0\0\0\0{"]),
    st.binary(max_size=60),
)
def test_any_bytes_get_a_kind_or_a_clear_error(tmp_path, head, rest):
    (tmp_path / "f").write_bytes(head + rest)
    try:
        assert detect.description(convert.inspect(tmp_path / "f").kind)
    except InputError as error:
        assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("text", "file"),
    [
        ('platform: "torch_aoti"', "model.pt2"),
        ('backend: "pytorch" runtime: "model.py"', "model.py"),
        ("", "model.onnx"),
    ],
)
def test_a_name_leads_to_the_file_that_triton_loads(tmp_path, text, file):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "config.pbtxt").write_text(text)
    (tmp_path / "m" / "1" / file).write_bytes(b"content")
    assert convert.inspect("m", repo=tmp_path).path == str(tmp_path / "m" / "1" / file)
