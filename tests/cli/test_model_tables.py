"""The tables of models in pyproject.toml, and the defaults that `check` shares with the rest."""

from pathlib import Path
from typing import Annotated

import pytest
import typer
from helpers import ROOT

from triton_parity.cli import commands, defaults, main, model_tables
from triton_parity.core import InputError

COMMANDS = typer.main.get_command(main.app)
NET = "[tool.triton-parity.models.my_net]\nsource = 'model.py:Net'\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text):
    Path("pyproject.toml").write_text(text)
    return model_tables.read(COMMANDS)[1]


def test_keys_take_the_forms_of_the_shared_table():
    (model,) = read(
        NET + "input_shape = [3, 8, 8]\nmax-batch-size = '4'\nmean = [0.5, 0.5, 0.5]\nstd = 0.25\n"
        "arg = {hidden_size = 5, mode = '1'}\ntolerance = {worst-error = 0.5}\nmin_top1 = 0.9\n"
        "labels = ['cat', 'dog']\nlimit = 7\ninstances = 2\npretrained = false\ndepends_on = 'x'"
    )
    assert (model.name, model.input_shape, model.max_batch_size) == ("my_net", ["3,8,8"], 4)
    assert (model.preprocessing.mean, model.preprocessing.std) == ((0.5,) * 3, (0.25,))
    assert model.arguments == {"hidden_size": 5, "mode": "1"}
    assert (model.policy.tolerances, model.policy.min_top1) == ({"worst-error": 0.5}, 0.9)
    assert (model.labels, model.data_options.limit) == (["cat", "dog"], 7)
    assert (model.serving.instances, model.pretrained, model.depends_on) == (2, False, ["x"])


@pytest.mark.parametrize(
    "text",
    [
        "variants = [{kind = 'fp16', keep_fp32 = 'head'}, 'freeze']",
        "variants = {fp16 = {keep-fp32 = ['head']}, freeze = {}}",
        "variants = ['fp16', 'freeze']\nkeep-fp32 = 'head'",
        "variants = ['fp16', 'freeze']\nfp16.keep-fp32 = 'head'",
        "[tool.triton-parity]\nvariants = ['fp16', 'freeze']\nfp16.keep-fp32 = 'head'",
    ],
)
def test_variants_in_any_form(text):
    (model,) = read(NET + text)
    assert model.names == ["my_net", "my_net.fp16", "my_net.freeze"]
    assert [each.keep_fp32 for each in model.variants] == [("head",), ()]


def test_the_most_specific_setting_wins():
    shared = (
        "[tool.triton-parity]\ndata = 'all'\nlimit = 1\nmin-top1 = 0.1\ninstances = 4\n"
        "compare.limit = 2\ntrace.name = 'ignored'\ntrt.opt-batch = 2\n"
    )
    own = (
        "min-top1 = 0.5\ninstances = 2\nprecision = 'bf16'\n"
        "variants = ['trt', {kind = 'trt', name = 'full', precision = 'fp32', min-top1 = 0.7}]"
    )
    (model,) = read(shared + NET + own)
    assert (model.data, model.data_options.limit, model.serving.instances) == ("all", 2, 2)
    default, full = model.variants
    assert [each.engine_options.precision for each in (default, full)] == ["fp16", "fp32"]
    assert [each.policy.min_top1 for each in (model, default, full)] == [0.5, 0.5, 0.7]
    assert default.engine_options.opt_batch == 2
    assert default.serving.instances is None  # It has the model's, from the model's config.


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NET + "wieghts = 'w.pt'", "models.my_net sets 'wieghts'.*\nDid you mean: weights"),
        (NET + "compare.min-top = 1", "Did you mean: min-top1"),
        (NET + "variants = ['fp61']", "'fp61' is no kind.*\nDid you mean: fp16"),
        (NET + "variants = [{kind = 'fp16', keepfp32 = 'a'}]", "Did you mean: keep-fp32"),
        (NET + "variants = [{kind = 'fp16', tf32 = true}]", "'fp16' takes no 'tf32'"),
        (NET + "variants = [{name = 'fast'}]", "needs a 'kind'"),
        (NET + "variants = [{kind = 'fp16', name = '../x'}]", "cannot be a model's name"),
        (NET + "variants = ['fp16', 'fp16']", "both be published as 'my_net.fp16'"),
        (NET + "variants = 3", "3 is no kind"),
        (NET + "trt.tf32 = true", "no such variant"),
        (NET + "min-top1 = 0.5\nmin_top1 = 0.6", "'min-top1' twice"),
        (NET + "min-top1 = 90", "my_net: --min-top1 is a fraction"),
        (NET + "max-batch-size = 'many'", "my_net: Invalid value for 'max-batch-size'"),
        (NET + "data = true", "'data' takes a value"),
        (NET + "data = ''", "empty path"),
        (NET + "input-shape = 'wide'", "my_net: "),
        (NET + "tolerance = {worst-error = '5%'}", "tolerance '5%'"),
        (NET + "local = true", "setting of the whole run"),
        (NET + "retrained = true", "validate compare MODEL:1"),
        ("[tool.triton-parity.models.a]\ndata = 'x'", "needs a 'source'"),
        ("[tool.triton-parity.models]\nsource = 'model.py:Net'", "models.source is not a table"),
        ("[tool.triton-parity.models.'a b']\nsource = 'm.py:N'", "cannot be a model's name"),
        ("[tool.triton-parity.modles.a]\nsource = 'm.py:N'", "Did you mean: models"),
        ("[tool.triton-parity.models.a.v2]\nsource = 'm.py:N'", "dot needs quotes"),
        ("[tool.other]", "has no table"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_mistake_stops_check_before_any_work_and_no_other_command(cli):
    Path("pyproject.toml").write_text(NET + "[tool.triton-parity.models.b]\nsourse = 'm.py:N'")
    done = cli("check", "my_net")
    assert (done.code, "Did you mean: source" in done.err) == (2, True)
    assert not Path("model_repository").exists()
    Path("model_repository").mkdir()
    assert cli("convert", "list").code == 0


def test_an_unknown_model_gets_a_suggestion(cli):
    Path("pyproject.toml").write_text(NET)
    done = cli("check", "my-net")
    assert (done.code, "Did you mean: my_net" in done.err) == (2, True)


def test_a_bucket_is_no_repository_for_check(cli):
    Path("pyproject.toml").write_text(NET + "[tool.triton-parity]\nrepo = 's3://b/dev'")
    done = cli("check")
    assert (done.code, "is a URL" in done.err) == (2, True)


def test_the_example_is_read():
    models = read((ROOT / "examples" / "models.toml").read_text())
    assert [each.names[1] for each in models] == ["classifier.trt", "tagger.trt"]


def defaults_of(text):
    """Return the defaults of three commands that stand in for the real ones, from a subfolder."""
    app = commands.group("")

    @app.command()
    def promote(to: str = "", repo: str = "", force: bool = False): ...

    @app.command()
    def trt(force: bool = False): ...

    @app.command()
    def check(url: Annotated[list[str] | None, typer.Option()] = None, junit: str = ""): ...

    Path("pyproject.toml").write_text(f"[tool.triton-parity]\n{text}")
    Path("below").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("below")
        root = typer.main.get_command(app)
        return defaults.default_map(root, root, [])


def test_force_is_never_a_default_for_promote():
    with pytest.raises(InputError, match="type --force each time"):
        defaults_of("promote.force = true")
    assert defaults_of("force = true") == {"promote": {}, "trt": {"force": True}, "check": {}}


def test_paths_are_from_the_file_and_a_bucket_is_no_path():
    found = defaults_of("repo = 's3://b/dev'\nto = 's3://b/prod'\njunit = 'r.xml'")
    assert found["promote"] == {"repo": "s3://b/dev", "to": "s3://b/prod"}
    assert found["check"] == {"junit": str(Path.cwd() / "r.xml")}


def test_a_repeatable_option_takes_one_string_or_a_list():
    assert defaults_of("url = 'a:1'")["check"] == {"url": ["a:1"]}
    assert defaults_of("url = ['a:1', 'b:1']")["check"] == {"url": ["a:1", "b:1"]}


def test_onnx_int8_and_aoti_variants():
    (model,) = read(
        NET + "data = 'all'\nprecision = 'bf16'\nvariants = ['onnx', 'int8', "
        "{kind = 'aoti', precision = 'fp16'}, "
        "{kind = 'int8', name = 'gpu', target = 'tensorrt', data = 'few'}]"
    )
    onnx, int8, aoti, gpu = model.variants
    assert (onnx.precision, aoti.precision) == ("fp32", "fp16")
    assert [(each.target, each.calibration) for each in (int8, gpu)] == [
        ("cpu", "all"),
        ("tensorrt", "few"),
    ]
    assert model.data == "all"
