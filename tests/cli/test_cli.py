import json
import subprocess
import sys

import pytest
import torch
from helpers import NETWORKS, ROOT

from triton_parity import convert, core, deploy, serve, validate
from triton_parity.cli import main
from triton_parity.core.repository import results
from triton_parity.core.repository.store import Repository
from triton_parity.deploy.sagemaker.journal import Journal
from triton_parity.validate import golden

STORED = ROOT / "tests" / "stored"


def test_help_does_not_import_torch():
    code = (
        "import sys; from triton_parity.cli.main import run; run(['validate', 'compare', "
        "'--help']); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "--start-server" in words and not {"torch", "matplotlib", "boto3"} & set(words)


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
    assert (done.code, done.out, f"\n{done.err}".count("\nError:")) == (
        2,
        "",
        1,
    ) and cause in done.err


def test_a_crash_is_exit_3_and_debug_shows_where(cli, monkeypatch):
    monkeypatch.setattr(convert, "list_versions", lambda *_, **__: 1 / 0)
    assert cli("convert", "list").code == 3
    assert "Traceback" in cli("convert", "list", "--debug").err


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


def test_what_format_1_stored_still_opens(tmp_path):
    store = Repository(STORED / "format-1")
    variant = store.get("fp16")
    assert (variant.manifest.parent.name, variant.labels, variant.manifest.preprocessing.std) == (
        "pt",
        ("a", "b"),
        (0.25,),
    )
    assert str(variant.signature) == "input__0 FP32 [1, 2, 2] -> output__0 FP32 [2]"
    noted = results.read(store)
    assert (
        noted.verdicts[0].verdict,
        noted.profiles[0].points[0].batch_size,
        noted.choices[0].strategy,
    ) == ("pass", 1, "both")
    with golden.opened(store.path / "pt.golden") as recording:
        (batch,) = recording.dataset(None).batches(8)
        assert batch.labels.tolist() == [0, 1] and len(recording.rounding(batch.inputs).errors) == 1
        assert recording.run(batch.inputs)["output__0"].tolist() == [[-8, 8], [8, -8]]
    assert Journal(store.path / "job.journal", "nightly").get("abc-1") == (
        "s3://b/out",
        "s3://b/failure",
    )
