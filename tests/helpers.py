import os
import resource
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("TRITON_PARITY_SHARED", ROOT.parent / "shared"))
NETWORKS = ROOT / "tests" / "networks.py"
TOOL = str(Path(sys.executable).with_name("triton-parity"))


def program(name):
    """A tool from the PATH, or from where `.ci/run` installs it."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.prefix, "tools", "bin"))
    return found or pytest.skip(f"needs {name}")


def config(inputs="x:FP32:4", outputs="y:FP32:4", batch=0, extra=""):
    """A libtorch config from `name:TYPE:dims` words."""
    lines = ['platform: "pytorch_libtorch"', f"max_batch_size: {batch}"]
    for side, words in (("input", inputs), ("output", outputs)):
        for name, dtype, dims in (word.split(":") for word in words.split()):
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{dtype} dims: [{dims}] }}')
    return "\n".join([*lines, extra])


def put(repo, name, module, text, version=1):
    """A model as a person lays it out, with no manifest."""
    folder = Path(repo, name, str(version))
    folder.mkdir(parents=True)
    scripted = isinstance(module, torch.jit.ScriptModule)
    (module if scripted else torch.jit.script(module.eval())).save(str(folder / "model.pt"))
    (folder.parent / "config.pbtxt").write_text(text, encoding="utf-8")
    return folder.parent


def tree(folder):
    """Every folder and file that Triton could see."""
    found = (
        path for path in Path(folder).rglob("*") if path.parent != Path(folder) or path.is_dir()
    )
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in found}


@contextmanager
def files_limited_to(size):
    """Make any write beyond this size fail, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def failed(candidate):
    return {check.name for check in candidate.checks if check.failed}


def constant_model(value):
    """x + value, so that an answer tells which weights gave it."""
    model = torch.nn.Linear(4, 4)
    model.load_state_dict({"weight": torch.eye(4), "bias": torch.full((4,), float(value))})
    return model


@contextmanager
def traffic(url, name):
    """Requests without pause, for up to five minutes. Yields (version, offset) pairs or errors."""
    import tritonclient.http as triton

    replies, stop = [], threading.Event()

    def send():
        deadline = time.monotonic() + 300
        with triton.InferenceServerClient(url.removeprefix("http://")) as client:
            given = triton.InferInput("input__0", [4], "FP32").set_data_from_numpy(
                np.zeros(4, "f4")
            )
            while not stop.wait(0.005) and time.monotonic() < deadline:
                try:
                    reply = client.infer(name, [given])
                    replies.append(
                        (int(reply.get_response()["model_version"]), reply.as_numpy("output__0")[0])
                    )
                except Exception as error:
                    replies.append((None, error))

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield replies
    finally:
        stop.set()
        thread.join()
