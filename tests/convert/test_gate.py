"""Each way in which a failed model could reach production is closed, and sound ones get through."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import constant_model, files_limited_to, tree

from triton_parity import convert, deploy, validate
from triton_parity.convert import ServingOptions
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository import results
from triton_parity.core.repository.results import Profile, Speed, VersionId
from triton_parity.core.repository.store import Repository
from triton_parity.serve import Endpoint
from triton_parity.serve.embedded.server import EmbeddedServer
from triton_parity.validate import DataOptions, Location, Policy

SOURCE = """
import torch

def build():
    model = torch.nn.Linear(4, 4)
    model.load_state_dict({{"weight": torch.eye(4), "bias": torch.full((4,), {bias})}})
    return model
"""


class Clipped(torch.nn.Module):
    """The same as `constant_model(1)`, until an input is above 50."""

    def forward(self, x):
        return x.clamp(max=50) + 1


@dataclass
class Project:
    folder: Path

    def __post_init__(self):
        self.repo, self.live = self.folder / "staging", self.folder / "live"
        small = np.random.default_rng(0).normal(size=(40, 4)).astype("f4")
        large = np.concatenate([small[:1], small[1:] * 100])
        self.small, self.large = self.folder / "small.npz", self.folder / "large.npz"
        np.savez(self.small, input__0=small, labels=small.argmax(1))
        np.savez(self.large, input__0=large)
        self.wrongly_labelled = self.folder / "wrong.npz"
        np.savez(self.wrongly_labelled, input__0=small[::-1], labels=small.argmax(1))

    def trace(self, model, name="pt", **options):
        options = {"input_shape": "4", "max_batch_size": 8, "labels": list("abcd")} | options
        return convert.trace(model, name=name, repo=self.repo, **options)

    def passes(self, reference, candidate, data="small", limit=None, eager=False, **policy):
        return validate.compare(
            reference,
            candidate,
            data=getattr(self, data) if data else None,
            data_options=DataOptions(limit=limit),
            location=Location(self.repo, "local"),
            policy=Policy(**policy),
            eager=eager,
        ).passed

    def promote(self, *models, **options):
        return list(map(str, convert.promote(self.live, models, repo=self.repo, **options)))

    def refuses(self, model, why, **options):
        before = tree(self.live)
        with pytest.raises(RefusedError, match=why):
            self.promote(model, **options)
        assert tree(self.live) == before

    def edit(self, path, old, new):
        file = self.repo / path
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("gate"))
    made.trace(constant_model(1))
    made.trace(Clipped(), "clipped")
    convert.fp16(repo=made.repo)
    return made


@pytest.fixture
def project(template, tmp_path):
    shutil.copytree(template.repo, tmp_path / "staging")
    return Project(tmp_path)


@pytest.mark.parametrize("later", [{"data": "large", "limit": 1}, {}, {"data": None}])
def test_a_failure_outlasts_a_pass_on_fewer_or_other_samples(project, later):
    assert not project.passes("pt", "clipped", "large")
    assert project.passes("pt", "clipped", **later)
    project.refuses("clipped", r"failed `compare` against pt:1 on 40 samples of .*large\.npz")
    with pytest.raises(RefusedError, match="clipped:1"):
        project.promote()


def test_a_pass_on_the_same_data_ends_a_failure_and_its_tolerances_are_told(project, caplog):
    assert not project.passes("pt", "fp16", precision="fp32")
    project.refuses("fp16", "failed")
    assert project.passes("pt", "fp16", tolerances={"worst-error": 0.5})
    assert project.passes("pt", "fp16", "large")
    assert project.promote("fp16") == ["fp16:1"]
    assert "given tolerances: --tolerance worst-error=0.5" in caplog.text


def test_a_pass_without_the_labels_does_not_end_a_failure_on_them(project):
    assert not project.passes("pt", "fp16", "wrongly_labelled", min_top1=0.9)
    project.unlabelled = project.folder / "unlabelled.npz"
    np.savez(project.unlabelled, input__0=np.load(project.wrongly_labelled)["input__0"])
    assert project.passes("pt", "fp16", "unlabelled")
    project.refuses("fp16", "min-top1")


def test_publishing_a_failed_file_again_does_not_end_its_failure(project):
    assert not project.passes("pt", "clipped", "large")
    folder = project.repo / "clipped"
    shutil.copytree(folder / "1", folder / "2")
    project.edit("clipped/config.pbtxt", "versions: [1]", "versions: [2]")
    project.edit("clipped/config.pbtxt", "1/labels", "2/labels")
    assert project.passes("pt", "clipped")
    project.refuses("clipped:2", "failed")


@pytest.mark.parametrize("candidate", ["pt", "fp16"])
def test_a_failure_under_eager_stands_until_a_pass_under_eager(project, candidate):
    source = project.folder / "net.py"
    source.write_text(SOURCE.format(bias=1.0))
    project.trace(f"{source}:build")
    convert.fp16(repo=project.repo)
    assert project.passes("pt", "fp16")
    source.write_text(SOURCE.format(bias=20.0))
    assert not project.passes("pt", candidate, eager=True)
    assert project.passes("pt", "fp16")
    project.refuses("pt", "--eager")
    project.refuses("fp16", "--eager")
    source.write_text(SOURCE.format(bias=1.0))
    assert project.passes("pt", candidate, eager=True)
    assert project.promote() == ["fp16:2", "pt:2"]


def test_a_failure_that_a_full_disk_has_no_room_for_stands(project):
    assert project.passes("pt", "clipped")
    stored = (project.repo / results.FILE).read_bytes()
    with files_limited_to(0):
        assert not project.passes("pt", "clipped", "large")
    assert (project.repo / results.FILE).read_bytes() == stored
    project.refuses("clipped", "failed `compare` on 40 samples")
    assert project.passes("pt", "clipped")
    assert not list(project.repo.glob("*/*/failed*"))
    project.refuses("clipped", "failed `compare` on 40 samples")


def test_a_reference_below_the_floor_fails_with_its_variants(project, caplog):
    assert project.passes("pt", "fp16")
    assert not project.passes("pt", "clipped", "wrongly_labelled", min_top1=0.9)
    project.refuses("pt", "failed as the reference")
    project.refuses("fp16", "made from pt:1, which failed")
    assert project.passes("pt", "clipped", "wrongly_labelled")
    assert project.promote("pt") == ["pt:1"]
    assert "it failed --min-top1 0.9" in caplog.text


def test_agreeing_with_a_failed_model_is_no_pass(project):
    for name in ("second", "third", "fourth"):
        project.trace(Clipped(), name)
    assert not project.passes("pt", ["clipped", "second"], "large")
    assert project.passes("clipped", ["second", "third"], "large")
    assert project.passes("fourth", "clipped", "large")
    project.refuses("clipped", "failed")
    project.refuses("second", "failed")
    project.refuses("third", "agrees only with clipped:1, which failed")
    project.refuses("fourth", "has not passed")


@pytest.mark.parametrize("model", ["pt", "fp16"])
@pytest.mark.parametrize(
    ("path", "old", "new", "part"),
    [
        ("config.pbtxt", "max_batch_size: 8", "max_batch_size: 4", "config"),
        ("config.pbtxt", 'label_filename: "1/labels.txt"', "", "config"),
        ("config.pbtxt", "input__0", "x__0", "config"),
        ("1/labels.txt", "a\nb", "b\na", "labels of output__0"),
        ("1/manifest.json", '"a"', '"z"', "manifest.json"),
    ],
)
def test_an_edit_after_the_verdict_needs_a_new_one(project, model, path, old, new, part):
    assert project.passes("pt", "fp16")
    project.edit(f"{model}/{path}", old, new)
    project.refuses(model, f"its {part}.* changed since it passed")
    assert convert.list_versions(model, repo=project.repo)[0].verdict is None


def test_a_file_added_after_the_verdict_needs_a_new_one(project):
    assert project.passes("pt", "fp16")
    (project.repo / "fp16" / "1" / "extra.bin").write_bytes(b"1")
    project.refuses("fp16", "extra.bin")


def test_scheduling_may_change_after_the_verdict(project):
    assert project.passes("pt", "fp16")
    options = ServingOptions(
        instances=2,
        queue_delay_microseconds=100,
        warmup=True,
        parameters={"INTRA_OP_THREAD_COUNT": "1"},
    )
    convert.configure("fp16", options, repo=project.repo)
    assert project.promote("fp16") == ["fp16:1"]
    assert convert.list_versions("fp16", repo=project.live)[0].verdict == "pass"


def test_a_model_with_no_config_is_not_promoted_even_by_force(project):
    assert project.passes("pt", "fp16")
    (project.repo / "fp16" / "config.pbtxt").unlink()
    project.refuses("fp16", "no config.pbtxt", force=True)
    assert not project.live.exists()


def test_a_python_model_needs_no_config_and_its_code_is_covered(project, real_server):
    generated = deploy.python_model("pt", repo=project.repo)
    location = Location(project.repo, "start-server")
    assert validate.compare("pt", "pt_python", location=location).passed
    assert project.promote("pt_python") == ["pt_python:1"]
    assert convert.list_versions("pt_python", repo=project.live)[0].verdict == "pass"
    with (generated.folder / "model.py").open("a") as file:
        file.write("SCALE = 2\n")
    project.refuses("pt_python", "changed since")


def test_a_served_pass_covers_only_the_config_that_was_served(project, real_server, caplog):
    with EmbeddedServer(project.repo, models=["pt", "fp16"]) as server:
        location = Location(project.repo, server=Endpoint(server.url))
        assert validate.compare("pt", "fp16", location=location).passed
        assert project.promote("fp16") == ["fp16:1"]
        project.edit("fp16/config.pbtxt", "max_batch_size: 8", "max_batch_size: 4")
        assert validate.compare("pt", "fp16", location=location).passed
    assert "under another config" in caplog.text
    project.refuses("fp16", "config has changed")


@pytest.mark.parametrize("prune", [False, True])
def test_a_version_that_production_rolled_back_is_not_served_again(project, prune):
    assert project.passes("pt", "fp16")
    project.promote()
    for value in (2, 3)[: 1 + prune]:
        project.trace(constant_model(value))
        convert.fp16(repo=project.repo)
        assert project.passes("pt", "fp16")
        project.promote("pt")
        if value == 2:
            convert.rollback("pt", repo=project.live)
    if prune:
        assert "pt:2" in map(str, convert.prune(keep=1, repo=project.live))
    project.refuses("pt:2", "it was rolled back in the destination")
    project.refuses("fp16:2", "its parent was rolled back in the destination")
    project.promote("pt:2", force=True)
    assert convert.list_versions("pt", repo=project.live)[-1].served
    project.promote("pt:2", "fp16:2")


def test_rollback_refuses_a_version_that_has_failed_since(project):
    assert project.passes("pt", "clipped")
    project.promote("clipped")
    project.trace(constant_model(1), "clipped")
    assert project.passes("pt", "clipped")
    project.promote("clipped")
    assert not project.passes("pt", "clipped:1", "large")
    with pytest.raises(RefusedError, match="clipped:1 is refused"):
        convert.rollback("clipped", repo=project.live)
    assert convert.rollback("clipped", force=True, repo=project.live).version == 1
    assert convert.list_versions("clipped", repo=project.live)[0].verdict == "forced"


def test_a_stale_variants_failure_does_not_block_a_rollback(project):
    assert project.passes("pt", "fp16")
    project.promote()
    project.trace(constant_model(2))
    assert not project.passes("pt", "fp16")
    with pytest.raises(RefusedError, match="lineage"):
        deploy.python_model("fp16", repo=project.repo)
    convert.fp16(repo=project.repo)
    assert project.passes("pt", "fp16")
    project.promote()
    assert [convert.rollback(name, repo=project.live).version for name in ("fp16", "pt")] == [1, 1]


def test_force_is_recorded_and_holds_for_one_destination_and_one_failure(project, cli):
    assert not project.passes("pt", "clipped", "large")
    done = cli(
        "convert", "promote", "clipped", "--force", "--to", project.live, "--repo", project.repo
    )
    assert done.code == 0
    assert "clipped:1 is promoted by --force, although it failed" in done.err
    for repo in (project.repo, project.live):
        (override,) = results.read(Repository(repo)).overrides
        assert override.subject.name == "clipped"
        assert "large.npz" in override.reason
    assert convert.list_versions("clipped", repo=project.live)[0].verdict == "forced"
    assert convert.list_versions("clipped", repo=project.repo)[0].verdict == "fail"
    assert project.promote("clipped") == ["clipped:1"]
    with pytest.raises(RefusedError):
        convert.promote(project.folder / "other", ["clipped"], repo=project.repo)
    assert not project.passes("pt", "clipped", "large", limit=20)
    project.refuses("clipped", "20 samples")


def test_a_pass_on_random_inputs_says_so_and_require_data_refuses_it(project, caplog):
    assert project.passes("pt", "fp16", data=None)
    project.refuses("fp16", "real data", require_data=True)
    project.promote()
    assert "fp16:1: it passed on random inputs only" in caplog.text
    assert project.passes("pt", "fp16")
    caplog.clear()
    assert project.promote("pt", "fp16", require_data=True) == ["pt:1", "fp16:1"]
    assert not caplog.text


def test_a_damaged_manifest_stops_a_promotion_of_all_models(project):
    assert project.passes("pt", "fp16")
    (project.repo / "fp16" / "1" / "manifest.json").write_text("{")
    with pytest.raises(InputError, match="'fp16' cannot be read"):
        project.promote()
    assert not project.live.exists()


def test_select_and_deploy_refuse_a_failed_model_and_warn_of_an_unjudged_one(repo, cli, tmp_path):
    store = Repository(repo)
    commands = [
        ("deploy", "package", "fp16", "-o", tmp_path / "model.tar.gz"),
        ("deploy", "python", "fp16"),
        ("deploy", "ensemble", "fp16"),
    ]
    for words in commands:
        done = cli(*words, "--repo", repo)
        assert done.code == 0
        assert done.err.count("fp16:1: it has not passed") == 1
    for name, rate in (("pt", 1), ("fp16", 2)):
        point = Speed(1, 1, rate, 1, 1, 1)
        results.record(store, profiles=[Profile(VersionId.of(store.get(name)), (point,))])
    location = Location(repo, "local")
    assert validate.compare("pt", "fp16", location=location).passed
    assert validate.select(repo=repo).winner.name == "fp16"

    assert not validate.compare("pt", "fp16", location=location, policy=Policy("fp32")).passed
    in_ensemble = ("deploy", "package", "classify", "-o", tmp_path / "model.tar.gz")
    for words in (*commands, in_ensemble, ("deploy", "python")):
        done = cli(*words, "--repo", repo)
        assert (done.code, "fp16:1 is refused" in done.err) == (1, True), words
    with pytest.raises(RefusedError):
        deploy.PyTritonAdapter(deploy.Package(store.get("fp16"), variants=False))
    assert validate.select(repo=repo).winner.name == "pt"


def write_format_1(project, *verdicts):
    store = Repository(project.repo)
    entries = [
        {
            "subject": vars(VersionId.of(store.get(name))),
            "reference": vars(VersionId.of(store.get("pt"))),
            "verdict": verdict,
            "samples": 40,
            "generated_data": False,
            "created": "2026-12-25T09:56:31+00:00",
        }
        for name, verdict in verdicts
    ]
    (project.repo / results.FILE).write_text(json.dumps({"format_version": 1, "verdicts": entries}))


def linear(weight):
    model = torch.nn.Linear(4, 4, bias=False)
    model.load_state_dict({"weight": weight})
    return model


@pytest.fixture
def retrains(tmp_path):
    """A project whose `pt:1` gets most of 2,000 samples right."""
    project = Project(tmp_path)
    samples = np.random.default_rng(1).normal(size=(2000, 4)).astype("f4")
    np.savez(project.large, input__0=samples, labels=samples.argmax(1))
    project.trace(linear(torch.diag(torch.tensor([1.5, 1, 1, 1]))))
    return project


def test_a_retrain_that_is_no_worse_is_promoted_once_the_samples_can_tell(retrains):
    retrains.trace(linear(torch.eye(4)))
    convert.fp16(repo=retrains.repo)
    assert not retrains.passes("pt:1", "pt:2", "large")  # They differ, which counts for nothing.
    retrains.refuses("pt", "has not passed")
    assert not retrains.passes("pt:1", "pt:2", "large", limit=10, retrained=True)
    assert retrains.passes("pt", "fp16", "large")
    retrains.refuses("fp16", "made from pt:2, which was not decided")
    assert retrains.passes("pt:1", "pt:2", "large", retrained=True)
    assert retrains.promote("pt", "fp16") == ["pt:2", "fp16:1"]


def test_a_ruined_retrain_keeps_its_faithful_variant_out_too(retrains):
    retrains.trace(linear(-torch.eye(4)))
    convert.fp16(repo=retrains.repo)
    assert not retrains.passes("pt:1", "pt:2", "large", retrained=True)
    assert retrains.passes("pt", "fp16", "large")
    retrains.refuses("pt", "failed `compare --retrained`")
    retrains.refuses("fp16", "made from pt:2, which failed")
    retrains.trace(linear(-2 * torch.eye(4)))
    assert retrains.passes("pt:3", "pt:2", "large", retrained=True, max_drop=0.05)
    retrains.refuses("pt:2", "against pt:1")


def test_results_of_format_1_keep_counting(project):
    write_format_1(project, ("fp16", "pass"), ("clipped", "fail"))
    assert project.promote() == ["fp16:1", "pt:1"]
    assert project.passes("pt", "clipped", limit=1)
    assert project.passes("pt", "clipped", data=None)
    project.refuses("clipped", "failed")
    assert project.promote("fp16") == ["fp16:1"]
    assert project.passes("pt", "clipped")
    assert project.promote("clipped") == ["clipped:1"]
