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

    def publish_again(self, name):
        """Make version 2 of the same bytes, which tracing twice in one process does not give."""
        shutil.copytree(self.repo / name / "1", self.repo / name / "2")
        self.edit(f"{name}/config.pbtxt", "versions: [1]", "versions: [2]")
        self.edit(f"{name}/config.pbtxt", "1/labels", "2/labels")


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
    project.publish_again("clipped")
    assert project.passes("pt", "clipped")
    project.refuses("clipped:2", "failed")


@pytest.mark.parametrize("data", ["small", None])
def test_another_batch_limit_neither_ends_a_failure_nor_keeps_it_from_ending(project, data, caplog):
    assert not project.passes("pt", "fp16", data, precision="fp32")
    project.publish_again("fp16")
    project.edit("fp16/config.pbtxt", "max_batch_size: 8", "max_batch_size: 4")
    project.edit("fp16/2/manifest.json", '"max_batch_size": 8', '"max_batch_size": 4')
    assert project.passes("pt", "fp16", "large")
    assert "fp16:2 passed here, but `promote` will refuse it" in caplog.text
    project.refuses("fp16", "failed")
    assert project.passes("pt", "fp16", data)
    assert project.promote("fp16") == ["fp16:2"]


def test_a_file_whose_labels_were_corrected_is_a_new_model(project):
    project.publish_again("fp16")
    assert not project.passes("pt", "fp16:1", precision="fp32")
    project.edit("fp16/2/labels.txt", "a\nb", "b\na")
    assert convert.list_versions("fp16", repo=project.repo)[1].standing == "unjudged"


def test_a_file_that_failed_under_another_name_is_promoted_with_a_warning(project, caplog):
    assert not project.passes("pt", "fp16", precision="fp32")
    shutil.copytree(project.repo / "fp16", project.repo / "half")
    project.edit("half/config.pbtxt", 'name: "fp16"', 'name: "half"')
    assert project.passes("pt", "half", "large")
    assert project.promote("half") == ["half:1"]
    assert "half:1: as fp16:1, the same file failed `compare`" in caplog.text


def test_a_failure_that_ended_on_other_labels_is_told(project, caplog):
    project.relabelled = project.folder / "relabelled.npz"
    samples = np.load(project.wrongly_labelled)["input__0"]
    np.savez(project.relabelled, input__0=samples, labels=samples.argmax(1))
    assert not project.passes("pt", "fp16", "wrongly_labelled", min_top1=0.9)
    assert project.passes("pt", "fp16", "relabelled", min_top1=0.9)
    assert project.promote("fp16") == ["fp16:1"]
    assert "passed on those samples with other labels" in caplog.text


def test_a_failure_in_staging_reaches_every_repository_promoted_from_it(project):
    assert project.passes("pt", "fp16")
    project.promote()
    second, third = project.folder / "second", project.folder / "third"
    convert.promote(second, repo=project.live)
    assert not project.passes("pt", "fp16", "large", precision="fp32")
    for repo in (project.live, second):
        assert convert.list_versions("fp16", repo=repo)[0].verdict == "fail"
        with pytest.raises(RefusedError, match="failed `compare`"):
            convert.promote(third, ["fp16"], repo=repo)
        with pytest.raises(RefusedError, match="failed `compare`"):
            deploy.kserve(repo, storage_uri="pvc://claim/models")


def test_a_reference_stands_as_passed_and_has_no_verdict_of_its_own(project):
    assert project.passes("pt", "fp16")
    listed = {str(each.artifact): each for each in convert.list_versions(repo=project.repo)}
    assert {name: (each.verdict, each.standing) for name, each in listed.items()} == {
        "clipped:1": (None, "unjudged"),
        "fp16:1": ("pass", "pass"),
        "pt:1": (None, "pass"),
    }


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


def test_select_and_deploy_refuse_a_failed_model_and_warn_of_an_unjudged_one(
    shapes, repo, cli, tmp_path
):
    store = Repository(repo)
    stated = {"preprocessing": shapes.steps, "labels": shapes.classes}
    convert.trace(store.get("fp16").path, name="half", max_batch_size=16, repo=repo, **stated)
    commands = [
        ("deploy", "package", "half", "-o", tmp_path / "model.tar.gz"),
        ("deploy", "python", "half"),
        ("deploy", "ensemble", "half"),
    ]
    for words in commands:
        done = cli(*words, "--repo", repo)
        assert done.code == 0
        assert done.err.count("half:1: it has not passed") == 1
    for name, rate in (("pt", 1), ("half", 2), ("fp16", 3)):
        point = Speed(1, 1, rate, 1, 1, 1)
        results.record(store, profiles=[Profile(VersionId.of(store.get(name)), (point,))])
    location = Location(repo, "local")
    assert validate.compare("pt", ["half", "fp16"], location=location, policy=Policy("fp16")).passed
    selected = validate.select(repo=repo)
    assert selected.winner.name == "half"
    excluded = {each.artifact.name: each.excluded for each in selected.contenders}
    assert excluded["fp16"] == "simulated FP16 is not ranked by speed"

    assert not validate.compare("pt", "half", location=location, policy=Policy("fp32")).passed
    in_ensemble = ("deploy", "package", "classify", "-o", tmp_path / "model.tar.gz")
    for words in (*commands, in_ensemble, ("deploy", "python")):
        done = cli(*words, "--repo", repo)
        assert (done.code, "half:1 is refused" in done.err) == (1, True), words
    with pytest.raises(RefusedError):
        deploy.PyTritonAdapter(deploy.Package(store.get("half"), variants=False))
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


def test_asking_whether_the_old_version_is_as_good_blocks_neither(retrains, caplog):
    assert retrains.passes("pt", "pt", "large")
    retrains.trace(linear(torch.eye(4)))
    assert retrains.passes("pt:1", "pt:2", "large", retrained=True)
    assert not retrains.passes("pt:2", "pt:1", "large", retrained=True)
    assert "The old model comes first" in caplog.text
    assert retrains.promote("pt") == ["pt:2"]
    assert convert.rollback("pt", repo=retrains.repo).version == 1


def test_being_better_than_its_reference_does_not_void_a_retrains_pass(retrains):
    retrains.trace(linear(torch.eye(4)), "new")
    assert not retrains.passes("new", "pt", "large", retrained=True)
    assert retrains.passes("pt", "new", "large", retrained=True)
    assert retrains.promote("new") == ["new:1"]
    retrains.refuses("pt", "failed")


def test_a_retrain_under_another_name_recovers_from_a_plain_compare(retrains, caplog):
    retrains.trace(linear(torch.eye(4)), "new")
    assert not retrains.passes("pt", "new", "large")
    assert retrains.passes("pt", "new", "large", limit=1500, retrained=True)
    retrains.refuses("new", "failed `compare` against")
    assert retrains.passes("pt", "new", "large", retrained=True)
    assert retrains.promote("new") == ["new:1"]
    assert "it differs from pt, and passed as a retrain of it" in caplog.text


def test_a_variant_cannot_end_its_failure_as_a_retrain(retrains):
    convert.fp16(repo=retrains.repo)
    assert not retrains.passes("pt", "fp16", "large", precision="fp32")
    assert retrains.passes("pt", "fp16", "large", retrained=True)
    assert retrains.passes("pt", "fp16")
    retrains.refuses("fp16", "failed")


@pytest.mark.parametrize("is_judged", [True, False])
def test_promoting_new_weights_says_what_was_not_judged_or_replaced(retrains, caplog, is_judged):
    convert.fp16(repo=retrains.repo)
    assert retrains.passes("pt", "fp16")
    retrains.promote()
    retrains.trace(linear(torch.eye(4)))
    convert.fp16(repo=retrains.repo)
    assert retrains.passes("pt", "fp16")
    if is_judged:
        assert retrains.passes("pt:1", "pt:2", "large", retrained=True)
    caplog.clear()
    retrains.promote("pt")
    assert ("pt:2 replaces other weights" in caplog.text) is not is_judged
    assert "still serves fp16:1, made from other weights" in caplog.text
    assert "other weights now" in convert.list_versions("fp16", repo=retrains.live)[0].note
    retrains.promote("pt:1")
    assert "pt:1 is pt:3 in the destination" in caplog.text


def test_results_of_format_1_keep_counting(project):
    write_format_1(project, ("fp16", "pass"), ("clipped", "fail"))
    assert project.promote() == ["fp16:1", "pt:1"]
    assert project.passes("pt", "clipped", limit=1)
    assert project.passes("pt", "clipped", data=None)
    project.refuses("clipped", "failed")
    assert project.promote("fp16") == ["fp16:1"]
    assert project.passes("pt", "clipped")
    assert project.promote("clipped") == ["clipped:1"]


def test_a_chain_of_variants_has_to_reach_the_original(project):
    """An added file with other weights agrees with what is made from it."""
    project.trace(constant_model(2), "old")
    stale = convert.onnx("old", name="old_onnx", repo=project.repo).path
    sound = convert.onnx(repo=project.repo).path
    for name, file in (("stale", stale), ("sound", sound)):
        convert.add(file, name=name, repo=project.repo)
        convert.add(file, name=f"{name}_child", parent=name, repo=project.repo)
        assert project.passes(name, f"{name}_child")
        project.refuses(name, "has not passed")
        project.refuses(f"{name}_child", f"only against the variant {name}:1")

    assert not project.passes("pt", "stale")
    project.refuses("stale_child", "made from stale:1, which failed")
    assert project.passes("pt", "sound")
    assert project.promote("sound_child") == ["sound_child:1"]
    assert convert.promote(project.folder / "next", ["sound_child"], repo=project.live)
