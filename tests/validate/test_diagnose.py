import copy
import json
import shlex

import networks
import pytest
from torch import nn

from triton_parity import convert, validate


@pytest.mark.parametrize(("name", "module"), [("Overflows", "norm"), ("Underflows", "faint")])
def test_it_names_the_module_and_its_command_makes_compare_pass(tmp_path, cli, name, module):
    repo = tmp_path / "models"
    convert.trace(getattr(networks, name)(), input_shape="6", max_batch_size=8, repo=repo)
    done = cli(
        "validate",
        "diagnose",
        "--repo",
        repo,
        "--json",
        tmp_path / "d.json",
        "--plot",
        tmp_path / "d.png",
    )
    found = json.loads((tmp_path / "d.json").read_text())
    reading = next(each for each in found["modules"] if each["module"] == module)
    assert found["keep_fp32"] == [module] and (
        reading["headroom"] < 1 or reading["underflow"] > 0.9
    )
    assert "may round differently" in done.out and (tmp_path / "d.png").stat().st_size
    assert cli(*shlex.split(found["commands"][1])).code == 0
    assert cli("validate", "compare", "pt", "fp16", "--local", "--repo", repo).code == 0


def test_an_overflow_in_one_block_gets_that_block_and_no_other(tmp_path, shapes):
    model = copy.deepcopy(shapes.model)
    model[5].first[1].weight.data *= 1e5
    model[5].first[1].bias.data *= 1e5
    model[5].second[0].weight.data /= 1e5
    convert.trace(model, max_batch_size=16, preprocessing=shapes.steps, repo=tmp_path)
    assert validate.diagnose(data=shapes.data, repo=tmp_path).keep_fp32 == ("5",)


def test_a_sound_model_needs_nothing_kept(shapes):
    found = validate.diagnose("fp16", data=shapes.data, repo=shapes.repo)
    assert (found.model, found.keep_fp32, found.samples) == ("pt:1", (), 1000)
    assert all(each.headroom > 100 and each.error < 0.01 for each in found.modules)


def test_an_overflow_in_forward_itself_cannot_be_kept(tmp_path, cli):
    convert.trace(networks.OverflowsAtTheTop(), input_shape="6", max_batch_size=8, repo=tmp_path)
    done = cli("validate", "diagnose", "--repo", tmp_path)
    assert done.code == 1 and "mul in forward()" in done.out and "--precision fp32" in done.out


def test_it_follows_a_scripted_loop(tmp_path):
    model = networks.LoopsOverRows()
    model.body.insert(0, networks.Norm())
    convert.trace(nn.Sequential(model), input_shape="6", max_batch_size=4, repo=tmp_path)
    assert validate.diagnose(repo=tmp_path).keep_fp32 == ("0.body.0",)


def test_its_commands_leave_the_variants_of_another_model_alone(tmp_path):
    convert.trace(networks.Overflows(), name="hot", input_shape="6", repo=tmp_path)
    convert.fp16("hot", name="hot16", repo=tmp_path)
    commands = validate.diagnose("hot16", repo=tmp_path).commands
    assert [shlex.split(each)[-2:] for each in commands] == [
        ["--name", "hot_trt"],
        ["--name", "hot16"],
    ]
