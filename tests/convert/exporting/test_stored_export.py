"""The export that `convert trace` stores: its audit, when it is used, and where it must not go."""

import logging
import shutil
import tarfile
import zipfile
from dataclasses import replace

import networks
import pytest
import torch
from torch import nn

from triton_parity import convert, deploy, validate
from triton_parity.convert import publishing
from triton_parity.convert.exporting import programs, stored
from triton_parity.core import UnavailableError, files
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.validate import Location

pytestmark = pytest.mark.usefixtures("exports")


class OtherWhenExported(networks.Plain):
    def forward(self, x):
        return self.scores(x) * (1.001 if torch.compiler.is_exporting() else 1)


class RaisesWhenExported(networks.Plain):
    def forward(self, x):
        assert not torch.compiler.is_exporting(), "not for export"
        return self.scores(x)


class OtherAtOneLength(nn.Module):
    """Export takes one side for every length, and only notes that it assumed so."""

    def forward(self, x):
        return x * 2 if x.size(1) == 77 else x + 1


class Remembers(networks.Plain):
    def forward(self, x):
        self.last = self.scores(x)
        return self.last


def trace(model, repo, shape="6", **more):
    return convert.trace(model, input_shape=shape, max_batch_size=4, repo=repo, **more)


def has_export(artifact):
    found = (artifact.folder / store.EXPORT).exists()
    assert found == (stored.SHA256 in artifact.manifest.options)
    return found


def route(artifact, signature=None):
    return programs.route_of(programs.program_of(artifact, signature or artifact.signature))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    return trace(networks.Plain(), tmp_path_factory.mktemp("exported"))


@pytest.fixture
def exported(original, tmp_path):
    return Repository(shutil.copytree(original.repo.path, tmp_path / "models")).get("pt")


def test_what_triton_loads_is_the_same_without_the_export(exported, tmp_path):
    torch.manual_seed(0)
    plain = trace(networks.Plain(), tmp_path / "plain", export=False)
    assert (has_export(exported), has_export(plain)) == (True, False)
    # One process numbers its TorchScript classes, so two traces of a model differ in their hashes.
    texts = [str(each.config).replace(each.manifest.sha256, "") for each in (exported, plain)]
    assert texts[0] == texts[1]
    assert exported.content.keys() == plain.content.keys()
    assert exported.manifest.weights_sha256 == plain.manifest.weights_sha256
    assert exported.manifest.options.keys() - plain.manifest.options.keys() == {stored.SHA256}
    x = torch.randn(4, 6)
    assert torch.equal(torch.jit.load(exported.path)(x), torch.jit.load(plain.path)(x))


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (OtherWhenExported, "6", "it differs from the model"),
        (RaisesWhenExported, "6", "not for export"),
        (OtherAtOneLength, "1..200", "it differs from the model"),
        (networks.LoopsOverRows, "6", "cannot keep the batch variable"),
    ],
)
def test_without_a_sound_export_the_trace_is_published(tmp_path, caplog, model, shape, reason):
    with caplog.at_level(logging.INFO, "triton_parity"):
        artifact = trace(model(), tmp_path, shape)
    assert not has_export(artifact)
    (message,) = (each for each in caplog.messages if each.startswith("No export is stored"))
    assert reason in message


def test_the_export_leaves_the_model_as_it_was(tmp_path):
    model = Remembers()
    assert has_export(trace(model, tmp_path))
    assert model.training
    assert not hasattr(model, "last")
    assert type(model.head.weight) is nn.Parameter


def test_a_torchscript_source_goes_through_the_converter(original, tmp_path):
    artifact = trace(original.path, tmp_path)
    assert not has_export(artifact)
    assert route(artifact) == "converter"


def test_a_pt2_source_does_not(tmp_path):
    batch = ({0: torch.export.Dim("batch", max=4)},)
    program = torch.export.export(
        networks.Plain().eval(), (torch.ones(2, 6),), dynamic_shapes=batch
    )
    torch.export.save(program, tmp_path / "plain.pt2")
    assert route(trace(tmp_path / "plain.pt2", tmp_path / "models")) == "export"


def test_an_export_that_this_torch_cannot_read_is_left_for_the_converter(exported, original):
    path = exported.folder / store.EXPORT
    with zipfile.ZipFile(original.folder / store.EXPORT) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"major": ', b'"major": 9'))
    options = exported.manifest.options | {stored.SHA256: files.sha256(path)}
    from_the_future = replace(exported, manifest=replace(exported.manifest, options=options))
    assert stored.file_of(from_the_future, exported.signature)
    assert (route(original), route(from_the_future)) == ("export", "converter")


def test_an_export_is_used_only_as_it_was_audited(exported, caplog):
    signature = exported.signature
    assert stored.file_of(exported, replace(signature, max_batch_size=2))
    assert stored.file_of(exported, replace(signature, max_batch_size=5)) is None
    with (exported.folder / store.EXPORT).open("ab") as file:
        file.write(b" ")
    assert stored.file_of(exported, signature) is None
    assert "has changed since it was published" in caplog.text


def test_a_disk_with_no_room_for_the_export_still_gets_the_trace(tmp_path, monkeypatch):
    publish = publishing.publish

    def on_a_small_disk(*arguments, beside=(), **options):
        if beside:
            raise UnavailableError("No space left on device.")
        return publish(*arguments, **options)

    monkeypatch.setattr(publishing, "publish", on_a_small_disk)
    assert not has_export(trace(networks.Plain(), tmp_path))


def test_the_export_is_not_shipped(exported, tmp_path):
    repo = exported.repo.path
    convert.fp16(repo=repo)
    assert validate.compare("pt", "fp16", location=Location(repo, "local")).passed
    (promoted,) = convert.promote(tmp_path / "production", ["pt"], repo=repo)
    deploy.python_model("pt", repo=repo)
    deploy.package(["pt"], output=tmp_path / "model.tar.gz", repo=repo)
    with tarfile.open(tmp_path / "model.tar.gz") as archive:
        names = [name.rpartition("/")[2] for name in archive.getnames()]
    assert ("model.pt" in names, store.EXPORT in names) == (True, False)
    assert list(tmp_path.rglob("*.pt2")) == [exported.folder / store.EXPORT]
    assert route(promoted) == "converter"
