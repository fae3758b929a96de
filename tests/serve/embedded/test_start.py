"""What makes the embedded server start sooner."""

import os
import sys

import numpy as np
import pytest
from helpers import config, constant_model, put

from triton_parity.serve import EmbeddedServer, connect
from triton_parity.validate import Location, runners

COMPLETES_ITS_CONFIG = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [4]})
        return config

    def execute(self, requests):
        values = [each.inputs()[0].as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", each)]) for each in values]
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python models need numpy 1")
def test_configs_are_completed_only_if_a_model_may_need_it(real_server, tmp_path):
    put(tmp_path, "plain", constant_model(1), config(batch=4))
    folder = put(tmp_path, "completes", constant_model(0), 'backend: "python"')
    (folder / "1" / "model.py").write_text(COMPLETES_ITS_CONFIG)
    inputs = {"x": np.zeros((1, 4), "f4")}
    with EmbeddedServer(tmp_path, models=["plain", "completes"]) as server:
        with connect("completes", server.url, repo=tmp_path) as model:
            assert model.run(inputs)["y"].tolist() == [[0] * 4]
        with connect("plain", server.url, repo=tmp_path) as model:
            completed = model.config
    with (
        EmbeddedServer(tmp_path, models=["plain"]) as server,
        connect("plain", server.url, repo=tmp_path) as model,
    ):
        assert "--disable-auto-complete-config" in server._process.args
        assert model.run(inputs)["y"].tolist() == [[1] * 4]
        assert model.config == completed


def test_work_is_done_once_the_server_is_launched_and_its_failure_stops_it(real_server, tmp_path):
    def fail():
        assert server._process.poll() is None
        raise KeyError

    server = EmbeddedServer(tmp_path, models=[], while_starting=fail)
    with pytest.raises(KeyError), server:
        pass
    assert server._process.poll() is not None


@pytest.mark.parametrize(
    ("will_simulate", "cache_age", "imports"),
    [(True, None, True), (True, 60, True), (True, -60, False), (False, None, False)],
)
def test_torch_is_imported_meanwhile_only_for_a_simulation_that_cannot_be_cached(
    tmp_path, monkeypatch, will_simulate, cache_age, imports
):
    def stop_here(*_, while_starting, **__):
        raise KeyError(while_starting is not None)

    saved = (put(tmp_path / "repo", "pt", constant_model(0), config()) / "1/model.pt").stat()
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path))
    if cache_age is not None:
        (tmp_path / "twins").mkdir()
        os.utime(tmp_path / "twins", (saved.st_mtime - cache_age,) * 2)
    monkeypatch.setattr(runners, "EmbeddedServer", stop_here)
    location = Location(tmp_path / "repo", "start-server")
    with (
        pytest.raises(KeyError, match=str(imports)),
        runners.open_models(["pt"], location, will_simulate=will_simulate),
    ):
        pass


def test_a_model_py_in_the_current_folder_does_not_hide_the_backend(
    real_server, tmp_path, monkeypatch
):
    put(tmp_path / "models", "plain", constant_model(1), config(batch=4))
    (tmp_path / "model.py").write_text("class Net: ...")
    monkeypatch.chdir(tmp_path)
    with (
        EmbeddedServer("models", models=["plain"], log_file="server.log") as server,
        connect("plain", server.url, repo="models") as model,
    ):
        (answer,) = model.run({"x": np.zeros((1, 4), "f4")}).values()
    assert answer.tolist() == [[1] * 4]
