import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import NETWORKS, ROOT

from triton_parity import convert, core, deploy, serve, validate
from triton_parity.cli import main
from triton_parity.convert.tensorrt.job import Network
from triton_parity.core.repository import results
from triton_parity.core.repository.store import Repository
from triton_parity.deploy.sagemaker.journal import Journal
from triton_parity.validate import golden_reader

STORED = ROOT / "tests" / "stored"


def test_help_does_not_import_torch():
    code = (
        "import sys; from triton_parity.cli.main import run; run(['validate', 'compare', "
        "'--help']); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "--start-server" in words
    assert not {"torch", "matplotlib", "boto3"} & set(words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("convert trace missing.py:Net", "missing.py does not exist"),
        ("convert trace {net}:Plian", "Did you mean: Plain"),
        ("convert trace {net}:Plain --input-shape 7", "--input-shape"),
        ("convert trace {net}:Plain --input-shape 6 --weights {tmp}/none.pt", "does not exist"),
        ("convert trace {net}:Plain --input-shape 6 --weights {tmp}/wrong.pt", "missing"),
        ("convert trace {net}:Plain --name ../out", "name"),
        ("convert trace {net}:Plain --arg size=3", "--arg"),
        ("convert trace {net}:Plain --mean 1,2,3", "go together"),
        ("convert trace torchvision:resnet81", "resnet18"),
        ("convert fp16 --from tp", "no model 'tp'"),
        ("convert fp16 --from fp16 --name again", "itself a variant"),
        ("convert trt --opt-batch 99 --dry-run", "1 to 16"),
        ("convert inspect {tmp}/none", "does not exist"),
        ("validate compare pt fp61 --local", "Did you mean: fp16"),
        ("validate compare pt:7 fp16 --local", "no version 7"),
        ("validate compare pt nope --url {url}", "no model 'nope' on the server"),
        ("validate compare pt fp16:7 --url {url}", "no version 7"),
        ("validate compare pt fp16 --url ftp://x", "Cannot read the URL"),
        ("validate compare pt fp16 --local --start-server", "exclude"),
        ("validate compare pt fp16 --local --data {tmp}/none", "does not exist"),
        ("validate compare pt fp16 --local --limit 0", "at least 1"),
        ("validate compare pt fp16 --local --json {tmp}", "is a folder"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(server, shapes, cli, tmp_path, words, cause):
    torch.save({"other": torch.ones(1)}, tmp_path / "wrong.pt")
    given = (word.format(net=NETWORKS, tmp=tmp_path, url=server.url) for word in words.split())
    done = cli(*given, "--repo", shapes.repo)
    assert (done.code, done.out) == (2, "")
    assert f"\n{done.err}".count("\nError:") == 1
    assert cause in done.err


def test_a_crash_is_exit_3_and_debug_shows_where(cli, monkeypatch):
    monkeypatch.setattr(convert, "list_versions", lambda *_, **__: 1 / 0)
    assert cli("convert", "list").code == 3
    assert "Traceback" in cli("convert", "list", "--debug").err


def test_trt_says_published_only_for_a_new_version(repo, cli, monkeypatch):
    network = Network((1, 8, 16)).to_json()

    def existing(*_, **__):
        artifact = Repository(repo).get("fp16")
        return replace(artifact, manifest=replace(artifact.manifest, options={"network": network}))

    words = ("convert", "trt", "--name", "fp16", "--repo", repo)
    monkeypatch.setattr(convert, "trt", existing)
    skipped = cli(*words).out
    assert "fp16:1 is up to date" in skipped
    assert "Published" not in skipped
    (repo / "fp16" / "2").mkdir()  # An empty folder is still a free version.
    monkeypatch.setattr(convert, "trt", lambda *_, **__: replace(existing(), version=2))
    assert "Published fp16:2" in cli(*words).out


def test_defaults_from_pyproject(repo, shapes, cli, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    settings = f"""
        [tool.triton-parity]
        repo = "models"
        local = true
        mean = [0.3, 0.3, 0.3]
        std = 0.25
        [tool.triton-parity.compare]
        data = "{shapes.data}"
        limit = 40
    """
    (tmp_path / "pyproject.toml").write_text(settings)
    assert "on 40 samples of" in cli("validate", "compare", "pt", "fp16").out
    assert "on 7 samples of" in cli("validate", "compare", "pt", "fp16", "--limit", 7).out
    (tmp_path / "pyproject.toml").write_text(settings + "min_top_1 = 0.5")
    assert "Did you mean: min-top1" in cli("convert", "list").err


def surface():
    def options(node, path):
        if not hasattr(node, "commands"):
            return {
                path: sorted(
                    flag for each in node.params for flag in (*each.opts, *each.secondary_opts)
                )
            }
        return {
            k: v
            for name, child in node.commands.items()
            for k, v in options(child, f"{path} {name}").items()
        }

    names = {
        package.__name__: package.__all__ for package in (core, convert, validate, serve, deploy)
    }
    return names | options(main.typer.main.get_command(main.app), "triton-parity")


def test_the_public_surface_only_grows():
    now = surface()
    for owner, names in json.loads((STORED / "surface.json").read_text()).items():
        assert set(names) <= set(now[owner]), owner


def test_results_of_format_2_still_open():
    recorded = results.read(Repository(STORED / "format-2"))
    failure = recorded.verdicts[0]
    assert (failure.verdict, failure.question, failure.samples) == ("fail", "parity", 8)
    assert sorted(failure.covered) == ["config", "labels of output__0", "manifest.json"]
    assert failure.tolerances == ("--tolerance worst-error=0",)
    assert recorded.overrides[0].failures == (failure.id,)
    assert list(map(str, recorded.rolled_back)) == ["pt:2"]
    assert recorded.origins == ("/srv/staging",)


def test_a_stored_export_and_onnx_variants_still_work(tmp_path):
    repo = shutil.copytree(STORED / "variants-1", tmp_path / "models")
    assert convert.onnx(name="again", repo=repo).manifest.options["route"] == "export"
    # The first 64 of these are the INT8 variant's calibration samples.
    samples = np.random.default_rng(0).normal(size=(256, 8)).astype("f4")
    location = validate.Location(repo, "local")
    report = validate.compare("pt", ["onnx", "added", "int8"], data=[samples], location=location)
    assert report.passed, str(report)
    assert [each.precision for each in report.candidates] == ["fp32", "fp32", "int8"]
    assert any("64" in note and "calibrat" in note for note in report.candidates[2].notes)


def test_inspect_says_how_an_int8_file_was_calibrated(cli):
    done = cli("convert", "inspect", "int8", "--repo", STORED / "variants-1")
    assert "INT8 ONNX, made with --target cpu" in done.out
    assert "on 64 samples of calibration.npy" in done.out


@pytest.mark.parametrize("command", ["trace", "add"])
def test_someone_with_only_an_onnx_file_is_told_where_to_put_it(cli, tmp_path, command):
    file = STORED / "variants-1" / "onnx" / "1" / "model.onnx"
    done = cli("convert", command, file, "--name", "theirs", "--repo", tmp_path / "models")
    assert done.code == 2
    assert "copy" in done.err
    assert "/1/model.onnx" in done.err.partition("copy")[2]


def test_what_format_1_stored_still_opens(tmp_path):
    store = Repository(STORED / "format-1")
    variant = store.get("fp16")
    assert variant.manifest.parent.name == "pt"
    assert variant.labels == ("a", "b")
    assert variant.manifest.preprocessing.std == (0.25,)
    assert str(variant.signature) == "input__0 FP32 [1, 2, 2] -> output__0 FP32 [2]"
    recorded = results.read(store)
    assert recorded.verdicts[0].verdict == "pass"
    assert recorded.profiles[0].points[0].batch_size == 1
    assert recorded.choices[0].strategy == "both"
    with golden_reader.opened(store.path / "pt.golden") as recording:
        (batch,) = recording.dataset(None).batches(8)
        assert batch.labels.tolist() == [0, 1]
        assert len(recording.simulated_errors(batch.inputs).errors) == 1
        assert recording.run(batch.inputs)["output__0"].tolist() == [[-8, 8], [8, -8]]
    assert Journal(store.path / "job.journal", "nightly").get("abc-1") == (
        "s3://b/out",
        "s3://b/failure",
    )
