import json
import shlex
import shutil
import zipfile

import junitparser
import pytest
import torch
from helpers import config, put
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from triton_parity import validate
from triton_parity.core import InputError
from triton_parity.validate import DataOptions, Location, golden_reader

HOSTILE = "<img src=x>|[red]$\\x$\x07"


@pytest.fixture
def broken(repo, shapes):
    model = torch.jit.trace(
        torch.nn.Sequential(shapes.model, torch.nn.Threshold(-2, float("nan"))),
        torch.zeros(2, 3, 32, 32),
        check_trace=False,
    )
    put(repo, "bad", model, config("x:FP32:3,32,32", "y:FP32:6", 16))
    return repo


def test_every_format_renders_one_report_and_keeps_text_as_text(broken, shapes, cli, tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(shapes.images[0]).save(tmp_path / "images" / f"{HOSTILE}.png")
    (tmp_path / "labels.json").write_text(json.dumps([f"{HOSTILE}{at}" for at in range(6)]))
    formats = {name: tmp_path / "out" / name for name in ("json", "junit", "markdown", "html")}
    flags = [word for name, path in formats.items() for word in (f"--{name}", path)]
    done = cli(
        "validate",
        "compare",
        "pt",
        "fp16",
        "bad",
        "--local",
        "--repo",
        broken,
        "--data",
        tmp_path / "images",
        "--labels",
        tmp_path / "labels.json",
        *flags,
    )
    assert done.code == 1 and "[red]" in done.out and "\x07" not in done.out
    texts = {name: path.read_text() for name, path in formats.items()}
    report = json.loads(texts["json"], parse_constant=pytest.fail)
    assert (report["format_version"], report["verdict"], report["reference"]["top1"]) == (
        1,
        "fail",
        None,
    )
    for text in texts.values():
        assert (
            report["data"]["sha256"] in text
            and report["reference"]["sha256"] in text
            and torch.__version__.split("+")[0] in text
        )
    sound, faulty = junitparser.JUnitXml.fromfile(str(formats["junit"]))
    assert (sound.failures, faulty.failures) == (
        0,
        sum(c["status"] == "fail" for c in report["candidates"][1]["checks"]),
    )
    assert "<img src=x>" not in texts["html"] + texts["markdown"] and "\\|" in texts["markdown"]
    assert texts["html"].count('src="data:image/png') == 6 and "http" not in texts["html"].replace(
        "base64", " "
    ).split(" ")


def test_a_golden_file_stands_in_for_the_reference_and_the_data(broken, shapes, cli, tmp_path):
    file = tmp_path / "pt.golden"
    location, options = Location(broken, "local"), DataOptions(300)
    direct = validate.compare(
        "pt", ["fp16", "bad"], data=shapes.data, data_options=options, location=location
    )
    assert (
        cli(
            "validate",
            "record",
            "pt",
            "--data",
            shapes.data,
            "--limit",
            300,
            "-o",
            file,
            "--local",
            "--repo",
            broken,
        ).code
        == 0
    )
    shutil.rmtree(broken / "pt")
    replayed = validate.compare(file, ["fp16", "bad"], location=location)
    assert [c.verdict for c in replayed.candidates] == ["pass", "fail"]
    assert (replayed.data.sha256, replayed.reference.top1) == (
        direct.data.sha256,
        direct.reference.top1,
    )
    for one, other in zip(replayed.candidates[0].checks, direct.candidates[0].checks, strict=True):
        assert (one.name, one.status, one.limit) == (
            other.name,
            other.status,
            other.limit and pytest.approx(other.limit, rel=0.2),
        )
    assert {name.rpartition(".")[2] for name in zipfile.ZipFile(file).namelist()} == {"npy", "json"}


def test_a_failed_run_saves_its_worst_with_a_command_that_replays_them(
    broken, shapes, cli, tmp_path
):
    done = cli(
        "validate",
        "compare",
        "pt",
        "bad",
        "--local",
        "--repo",
        broken,
        "--data",
        shapes.data,
        "--save-worst",
        tmp_path / "my worst.golden",
    )
    again = cli(*shlex.split(done.out.partition("Replay the worst samples:")[2]))
    assert again.code == 1 and "shapes.npz[" in again.out


def test_a_damaged_or_later_golden_file_is_a_clear_error(repo, tmp_path):
    file = tmp_path / "pt.golden"
    validate.record(
        "pt", output=file, data_options=DataOptions(2), location=Location(repo, "local")
    )
    whole = file.read_bytes()

    @given(st.integers(-1500, 200), st.binary(min_size=1, max_size=2))
    def check(at, patch):
        file.write_bytes(whole[:at] + patch + whole[at:][len(patch) :])
        try:
            with golden_reader.opened(file) as recording:
                assert sum(map(len, recording.dataset(None).read())) == 2
        except InputError as error:
            assert "pt.golden" in str(error)

    check()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("golden.json", '{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        validate.compare(file, "fp16", location=Location(repo, "local"))
