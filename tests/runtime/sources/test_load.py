import argparse
import os
import threading
import warnings
import zipfile

import networks
import pytest
import torch
from helpers import NETWORKS
from safetensors.torch import save_file
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources.weights import untrusted

MODEL = networks.Plain().eval()
MODEL.body[1].running_mean += 0.5
STATE = MODEL.state_dict()


def trace(source, folder, **options):
    return convert.trace(
        source, **{"input_shape": "6", "max_batch_size": 4, "repo": folder / "models"} | options
    )


def assert_equal(artifact, model=MODEL):
    x = torch.randn(3, 6)
    actual = torch.jit.load(artifact.path)(x)
    torch.testing.assert_close(actual, model(x))


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


CHECKPOINTS = {
    "a state dict": STATE,
    "nested prefixes": {"epoch": 3, "state_dict": prefixed("model._orig_mod.module.")},
    "with an optimiser": {"net": STATE, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    "lightning with a loss": {
        "state_dict": prefixed("model.") | {"criterion.weight": torch.ones(3)}
    },
    "a compiled child": {
        key.replace("body.", "body._orig_mod."): value for key, value in STATE.items()
    },
    "no batch counter": {key: value for key, value in STATE.items() if "num_batches" not in key},
    "beside an average": {"ema": {key: value * 0 for key, value in STATE.items()}, "model": STATE},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints(tmp_path, form, caplog):
    torch.save(
        CHECKPOINTS[form], tmp_path / "w.ckpt", _use_new_zipfile_serialization="nested" not in form
    )
    assert_equal(trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.ckpt"))
    assert "RANDOM" not in caplog.text


def test_a_files_kind_is_detected_from_its_content(tmp_path):
    save_file(STATE, tmp_path / "w.pth")
    torch.save(STATE, tmp_path / "w.safetensors")
    for name in ("w.pth", "w.safetensors"):
        assert_equal(trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / name))
    with pytest.raises(InputError, match="--weights"):
        trace(tmp_path / "w.pth", tmp_path)


def test_weights_that_do_not_fit_are_listed(tmp_path):
    state = STATE | {"tail.bias": torch.ones(1)}
    del state["head.bias"]
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError) as error:
        trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.pt", arguments={"classes": 5})
    for part in (
        "missing: head.bias",
        "unexpected: tail.bias",
        "head.weight (file [3, 8], model [5, 8])",
    ):
        assert part in str(error.value)


def test_two_sets_of_weights_need_a_choice(tmp_path):
    torch.save(
        {"student": {key: value * 0 for key, value in STATE.items()}, "teacher": STATE},
        tmp_path / "w.pt",
    )
    with pytest.raises(InputError, match="--weights-key"):
        trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.pt")
    assert_equal(
        trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.pt", weights_key="teacher")
    )


def test_objects_are_unpickled_only_when_trusted(tmp_path):
    torch.save({"state_dict": STATE, "args": argparse.Namespace(rate=1)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"(?s)argparse\.Namespace.*--trust-pickle"):
        trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.pt")
    assert_equal(trace(f"{NETWORKS}:Plain", tmp_path, weights=tmp_path / "w.pt", trust_pickle=True))


@pytest.mark.parametrize(
    ("kind", "helps"), [("argparse.Namespace", True), ("torch.ScriptObject", False)]
)
def test_saving_only_the_state_dict_is_advised_where_it_helps(tmp_path, kind, helps):
    error = untrusted(tmp_path / "w.pt", [kind], reason="")
    assert kind in error.message
    assert ("model.state_dict()" in error.hint) == helps


def test_a_file_with_siblings_and_a_factory_that_loads_its_weights(tmp_path, caplog):
    for folder, factor in ((tmp_path / "a", 2), (tmp_path / "b", 3)):
        folder.mkdir()
        (folder / "utils.py").write_text(f"FACTOR = {factor}")
        (folder / "my net.py").write_text(
            "import torch, utils\n"
            "def make():\n"
            "    model = torch.nn.Linear(6, 6, bias=False)\n"
            "    model.load_state_dict({'weight': utils.FACTOR * torch.eye(6)})\n"
            "    return model\n"
        )
        assert_equal(
            trace(f"{folder}/my net.py:make", tmp_path), lambda x, factor=factor: x * factor
        )
    assert "RANDOM" not in caplog.text


def test_wrappers_are_removed(tmp_path):
    artifact = trace(nn.DataParallel(torch.compile(MODEL)), tmp_path)
    assert_equal(artifact)
    assert "body.0" in dict(torch.jit.load(artifact.path).named_modules())


def test_a_module_whose_property_raises(tmp_path):
    class Attached(networks.Plain):
        @property
        def trainer(self):
            raise RuntimeError("not attached")

    model = Attached().eval()
    assert_equal(trace(model, tmp_path), model)


def test_torchscript_files(tmp_path):
    scripted = networks.Defaults()
    torch.jit.script(scripted).save(tmp_path / "training.pt")
    assert_equal(trace(tmp_path / "training.pt", tmp_path), scripted.eval())
    convert.fp16(keep_fp32=["head"], repo=tmp_path / "models")
    torch.jit.trace(nn.BatchNorm2d(3).train(), torch.randn(2, 3, 4, 4)).save(tmp_path / "baked.pt")
    with pytest.raises(RefusedError, match="training mode"):
        trace(tmp_path / "baked.pt", tmp_path, input_shape="3,4,4", max_batch_size=0)


def test_an_exported_program(tmp_path):
    model = networks.Shuffles().eval()
    program = torch.export.export(
        model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    torch.export.save(program, tmp_path / "m.pt2")
    artifact = trace(tmp_path / "m.pt2", tmp_path, input_shape=None)
    x = torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(torch.jit.load(artifact.path)(x), model(x))

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Payload(), tmp_path / "payload")
    with (
        zipfile.ZipFile(tmp_path / "m.pt2") as old,
        zipfile.ZipFile(tmp_path / "bad.pt2", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(
                name,
                (tmp_path / "payload").read_bytes() if "sample_inputs" in name else old.read(name),
            )
    with pytest.raises(InputError, match="mkdir"):
        trace(tmp_path / "bad.pt2", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "resize"), [("torchvision:squeezenet1_1", 73), ("timm:test_resnet", 67)]
)
def test_a_hub_model_brings_its_preprocessing_and_classes(tmp_path, source, resize):
    manifest = trace(
        source, tmp_path, pretrained=False, input_shape="3,64,64", max_batch_size=2
    ).manifest
    assert manifest.labels[1].startswith("goldfish")
    assert manifest.preprocessing.resize == (resize,)


def test_extra_keys_are_named_and_can_be_left_out(tmp_path):
    extra = {"n_averaged": torch.tensor(3), "ema_a": torch.ones(2), "ema_b": torch.ones(2)}
    torch.save(prefixed("module.") | extra, tmp_path / "w.pt")
    source, weights = f"{NETWORKS}:Plain", tmp_path / "w.pt"
    with pytest.raises(InputError, match=r"(?s)n_averaged.*--ignore-weights"):
        trace(source, tmp_path, weights=weights)
    with pytest.raises(InputError, match="1 unexpected: n_averaged"):
        trace(source, tmp_path, weights=weights, ignore_weights=["ema_*"])
    assert_equal(trace(source, tmp_path, weights=weights, ignore_weights=["n_averaged", "ema_*"]))
    location = validate.Location(tmp_path / "models", "local")
    assert validate.compare("pt", "pt", eager=True, location=location).passed


def test_threads_that_hide_warnings_leave_the_filters_as_they_were():
    before, inside, may_leave = list(warnings.filters), threading.Event(), threading.Event()

    def other_thread():
        with script_io.quiet():
            inside.set()
            may_leave.wait()

    thread = threading.Thread(target=other_thread)
    with script_io.quiet():
        thread.start()
        inside.wait()
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", append=True)
            warnings.warn("this thread's", stacklevel=1)
    finally:
        may_leave.set()
        thread.join()
    assert len(seen) == 1
    assert warnings.filters == before


def test_a_script_that_parses_arguments_is_told_its_own_line(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import argparse\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--epochs', required=True)\n"
        "parser.parse_args([])\n"
    )
    with pytest.raises(InputError, match=r"failed at \S*train\.py:4: SystemExit"):
        trace(f"{script}:Net", tmp_path)


@pytest.mark.parametrize("call", ["json.loads('{')", "re.compile('(')"])
def test_an_error_in_a_standard_package_is_told_at_the_users_line(tmp_path, call):
    script = tmp_path / "settings.py"
    script.write_text(f"import json, re\n{call}\n")
    with pytest.raises(InputError, match=r"failed at \S*settings\.py:2: "):
        trace(f"{script}:Net", tmp_path)
