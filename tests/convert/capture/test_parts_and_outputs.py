"""`--submodule`, `--output` and `--tokenizer`, from the trace to the commands that follow it."""

import shutil
from pathlib import Path

import pytest
import text_models
import torch
import typer
from buckets import moto_bucket
from helpers import ROOT

from triton_parity import convert, validate
from triton_parity.cli import main, model_tables
from triton_parity.convert.ci import builds
from triton_parity.core import InputError
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.sources import load
from triton_parity.validate import Location

SOURCE = """
import torch
from torch import nn

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(128, 8), nn.Linear(8, 3)

    def forward(self, ids, mask):
        pooled = (self.words(ids) * mask.unsqueeze(-1)).sum(1)
        return {"pooled": pooled, "logits": self.head(pooled), "size": pooled.abs().sum(1)}

class Three(nn.Module):
    def forward(self, x):
        return x + 1, x + 2, x + 3

def whole():
    towers = nn.ModuleDict({"text": Text(), "three": Three(), "spare": nn.Linear(2, 2)})
    return nn.ModuleDict({"towers": towers})

def half_trained():
    model = Text()
    nn.init.eye_(model.words.weight)
    return model
"""
WHOLE, LOCAL = "net.py:whole", Location("model_repository", "local")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "net.py").write_text(SOURCE)
    (folder / "texts.txt").write_text("\n".join(text_models.sentences(24)))
    text_models.tokenizer(model_max_length=16).save_pretrained(folder / "words")
    with load.open_model(load.Source(f"{folder}/{WHOLE}")) as loaded:
        state = {key: value * 2 for key, value in loaded.model.state_dict().items()}
    torch.save(state, folder / "w.pt")
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))


def text_part(**options):
    given = {"submodule": "text", "outputs": ["logits", "pooled"], "tokenizer": "words"}
    return convert.trace(WHOLE, weights="w.pt", max_batch_size=4, **given | options)


def outputs_of(artifact):
    return [spec.name for spec in artifact.signature.outputs]


@pytest.mark.acceptance
def test_all_three_reach_the_export_the_variants_and_the_eager_model(exports, cli):
    artifact = text_part(data="texts.txt")
    assert str(artifact.signature) == (
        "ids INT64 [1..16], mask INT64 [1..16] -> logits FP32 [3], pooled FP32 [8]"
    )
    weight = torch.jit.load(artifact.path).head.weight
    assert torch.equal(weight, torch.load("w.pt")["towers.text.head.weight"])
    variants = [convert.fp16(keep_fp32=["head"]), convert.onnx()]
    assert variants[1].manifest.options["route"] == "export"
    assert all(each.processor.has_tokenizer for each in variants)
    report = validate.compare("pt", ["pt", "onnx"], eager=True, data="texts.txt", location=LOCAL)
    assert report.passed, str(report)

    flags = "--submodule towers.text --output logits --output pooled --tokenizer words"
    assert artifact.manifest.rebuild_command("pt").endswith(flags)
    shown = " ".join(cli("convert", "inspect", "pt").out.split())
    assert flags in shown
    assert "processor/tokenizer.json" in shown


def test_the_next_version_keeps_them_until_told_otherwise():
    first = text_part()
    shutil.rmtree("words")
    second = convert.trace(WHOLE, weights="w.pt")
    assert second.signature == first.signature
    assert second.manifest.trace_flags == first.manifest.trace_flags
    assert second.processor.has_tokenizer

    third = convert.trace(WHOLE, weights="w.pt", outputs="all", tokenizer="none")
    assert (outputs_of(third), third.processor) == (["pooled", "logits", "size"], None)
    text_part(tokenizer="none")
    another = convert.trace(WHOLE, submodule="three", input_shape="2")
    assert (len(outputs_of(another)), another.processor) == (3, None)


def test_a_hub_models_inputs_and_tokenizer_do_not_pass_to_another_source():
    convert.trace(f"hf:{text_models.save_bert(Path('bert'))}", input_shape="4")
    with pytest.raises(InputError) as error:
        convert.trace("net.py:Text")
    assert error.value.hint.startswith("Those inputs are kept from pt:1.")
    given = convert.trace("net.py:Text", tokenizer="words")
    assert [spec.name for spec in given.signature.inputs] == ["ids", "mask"]

    convert.trace("hf:bert", input_shape="4")
    assert convert.trace("net.py:Text", input_shape=["4:int64", "4:int64"]).processor is None


def test_unnamed_outputs_of_a_torchscript_file_are_numbered_anew():
    file = convert.trace(WHOLE, submodule="three", input_shape="2", name="all").path
    picked = convert.trace(file, input_shape="2", outputs=["output__2", "output__0"])
    assert outputs_of(picked) == ["output__0", "output__1"]
    answers = torch.jit.load(picked.path)(torch.zeros(1, 2))
    assert [each.tolist() for each in answers] == [[[3, 3]], [[1, 1]]]


def test_a_torchscript_file_takes_a_tokenizer():
    file = text_part(tokenizer="none", input_shape=["1..8:int64", "1..8:int64"], name="a").path
    artifact = convert.trace(file, tokenizer="words", data="texts.txt")
    assert [spec.name for spec in artifact.signature.inputs] == ["ids", "mask"]
    assert artifact.processor.has_tokenizer


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"outputs": ["logit"]}, "no output 'logit'. It has pooled, logits, size"),
        ({"outputs": ["size", "size"]}, "'size' twice"),
        ({"submodule": "towers.txt"}, "Did you mean: towers.text"),
        ({"submodule": "towers"}, "own parts: towers.text, towers.three"),
        ({"tokenizer": "./nowhere"}, "does not exist"),
        ({"tokenizer": "w.pt"}, "is a file"),
        ({"tokenizer": "."}, "save_pretrained"),
        ({"submodule": "three", "outputs": [], "input_shape": "2:fp64"}, "takes token ids"),
    ],
)
def test_a_wrong_choice_says_what_there_is(options, said):
    with pytest.raises(InputError) as error:
        text_part(**options)
    assert said in f"{error.value.message} {error.value.hint}"


def test_a_part_has_the_inputs_that_the_model_gives_it():
    def part(path):
        source = load.Source("torchvision:squeezenet1_1", pretrained=False, submodule=path)
        with load.open_model(source) as loaded:
            return [spec.shape for spec in loaded.inputs], bool(loaded.preprocessing), loaded.labels

    assert part("features") == ([(3, 224, 224)], True, ())
    assert part("classifier") == ([(512, 13, 13)], False, ())


def test_a_random_head_is_no_concern_if_it_is_not_served(caplog):
    convert.trace("net.py:half_trained", tokenizer="words", outputs=["pooled"])
    assert "trained" not in caplog.text
    convert.trace("net.py:half_trained", outputs=["logits"])
    assert "RANDOM WEIGHTS: nothing loaded trained ones into head.weight" in caplog.text


def test_check_reads_them_from_a_table_and_notices_a_new_tokenizer(cli):
    Path("pyproject.toml").write_text(
        '[tool.triton-parity]\nlocal = true\noutput = "a.golden"\n'
        f'[tool.triton-parity.models.net]\nsource = "{WHOLE}"\nweights = "w.pt"\n'
        'submodule = "text"\noutput = ["logits"]\ntokenizer = "words"\ndata = "texts.txt"\n'
    )

    def update():
        (model,) = model_tables.read(typer.main.get_command(main.app))[1]
        return builds.update_model(model, Repository("model_repository"))

    artifact = update().artifact
    assert (outputs_of(artifact), artifact.processor.has_tokenizer) == (["logits"], True)
    assert update().reason is None
    text_models.tokenizer(model_max_length=8).save_pretrained("words")
    assert update().reason == "words changed"
    # The shared `output` names a file for other commands.
    assert cli("convert", "trace", "net.py:Three", "--input-shape", "2").code == 0


def test_the_processor_goes_where_its_version_goes(monkeypatch):
    with moto_bucket(monkeypatch) as bucket:
        for length in (16, 12):
            text_models.tokenizer(model_max_length=length).save_pretrained("words")
            text_part()
            assert validate.compare("pt", "pt", eager=True, location=LOCAL).passed
            convert.promote("live")
            convert.promote(bucket.url)
        convert.rollback("pt", repo=bucket.url)
        listed = convert.list_versions(repo=bucket.url)
        assert [each.artifact.version for each in listed if each.served] == [1]
    convert.rollback("pt", repo="live")
    assert Repository("live").get("pt").processor.tokenizer.model_max_length == 16
    convert.prune(keep=1)
    assert [path.parent.name for path in Path("model_repository").glob("pt/*/processor")] == ["2"]


def test_a_stored_manifest_with_these_keys_is_read():
    manifest = Manifest.read(ROOT / "tests/stored/tasks-1/manifest.json")
    assert (manifest.task, manifest.output_kinds) == ("token-classification", {"tags": "class-map"})
    assert manifest.labels == ("O", "B-LOC", "I-LOC")
    assert manifest.trace_flags == ["--output", "tags", "--tokenizer", "words"]
    part = Manifest.read(ROOT / "tests/stored/tasks-1/manifest-of-a-part.json")
    assert part.trace_flags == ["--submodule", "bert"]
