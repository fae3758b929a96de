"""A format needs one definition and its place in FORMATS. This one is a matrix in a .npy file."""

import numpy as np
import pytest
import torch
from helpers import failed

from triton_parity import convert, validate
from triton_parity.convert import publishing
from triton_parity.core import InputError
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.triton.findings import warning
from triton_parity.runtime import formats
from triton_parity.runtime.executor import Executor
from triton_parity.runtime.formats import archives
from triton_parity.runtime.formats.format import Contents, Format
from triton_parity.validate import Location

WEIGHTS = np.arange(12, dtype="f4").reshape(4, 3) / 7


class MatrixExecutor(Executor):
    def __init__(self, config, path, device):
        super().__init__(config, device)
        self.matrix = np.load(path)

    def forward(self, inputs):
        return {self.config.output[0].name: inputs[self.config.input[0].name] @ self.matrix}


MATRIX = Format(
    name="matrix",
    description="a matrix",
    backend="tensorflow",
    platform="tensorflow_graphdef",
    filename="model.graphdef",
    how_to_make="Save one with numpy.",
    matches=lambda path: archives.head(path).startswith(b"\x93NUMPY"),
    load=MatrixExecutor,
    check=lambda file: [warning("matrix", f"it is {np.load(file.path).shape}", "")],
    describe=lambda path: Contents(forward="x @ matrix"),
)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, MATRIX))
    repo = tmp_path / "models"
    model = torch.nn.Linear(4, 3, bias=False)
    model.weight.data = torch.from_numpy(WEIGHTS.T)
    signature = convert.trace(model, input_shape="4", max_batch_size=4, repo=repo).signature

    def run(name, matrix):
        with (tmp_path / "file").open("wb") as file:
            np.save(file, matrix)
        target = publishing.Target.checked(repo, name, None, "refuse")
        manifest = Manifest("imported", signature, file=MATRIX.filename)
        return publishing.publish(target, tmp_path / "file", manifest)

    return run


def test_it_is_published_inspected_and_linted(publish):
    artifact = publish("matrix", WEIGHTS)
    assert artifact.config.platform == "tensorflow_graphdef"
    assert not {"INFERENCE_MODE"} & set(artifact.config.parameters)
    info = convert.inspect(artifact.path)
    assert (info.kind, info.description, info.forward) == ("matrix", "a matrix", "x @ matrix")
    model_folder = artifact.folder.parent
    assert [each.message for each in validate.lint(model_folder, run=False)] == ["it is (4, 3)"]
    artifact.path.write_bytes(b"something else")
    assert [each.fix for each in validate.lint(model_folder, run=False)] == [MATRIX.how_to_make]


def test_it_is_compared_as_either_side(publish):
    location = Location(publish("same", WEIGHTS).repo.path, "local")
    publish("scaled", WEIGHTS * 1.1)
    same, scaled = validate.compare("pt", ["same", "scaled"], location=location).candidates
    assert failed(same) == set()
    assert "typical-error" in failed(scaled)
    (result,) = validate.compare("same", "pt", location=location).candidates
    assert result.verdict == "pass"
    assert result.limits["output__0"].startswith("defaults")


def test_a_format_that_is_not_listed_does_not_run_in_process(publish, monkeypatch):
    location = Location(publish("matrix", WEIGHTS).repo.path, "local")
    monkeypatch.undo()
    with pytest.raises(InputError, match="tensorflow backend, which cannot run in process"):
        validate.compare("pt", "matrix", location=location)
