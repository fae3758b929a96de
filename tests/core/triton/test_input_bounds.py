"""A generated config carries the bounds of its inputs, for clients that have no manifest."""

import json
from dataclasses import replace

import pytest
import torch

from triton_parity import convert, validate
from triton_parity.convert import ServingOptions
from triton_parity.core import Signature, TensorSpec
from triton_parity.core.repository.store import LAST_CONFIG, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import input_bounds
from triton_parity.serve import EmbeddedServer, connect

TOKENS = TensorSpec("tokens", "INT32", (-1,), ((8, 128),), (0, 999), steps=(8,))
KIND = TensorSpec("kind", "INT64", (2,), values=(1, 3))
OUTPUTS = (TensorSpec("y", "FP32", (4,)),)


def config_of(*inputs, limit=4):
    config = configs.new()
    configs.set_signature(config, Signature(inputs, OUTPUTS, limit))
    return configs.parse(configs.render(config))


@pytest.mark.parametrize("limit", [0, 4])
def test_bounds_steps_and_values_are_read_back(limit):
    assert configs.signature_of(config_of(TOKENS, KIND, limit=limit)).inputs == (TOKENS, KIND)


def test_fixed_sizes_write_nothing():
    assert not config_of(KIND).parameters


def entry(**fields):
    return json.dumps({"tokens": {"shape": [-1], "bounds": [[1, 9]], **fields}})


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1..128",
        "[]",
        pytest.param("[" * 100_000, id="nested"),
        '{"tokens": 3}',
        '{"other": {"shape": [-1], "bounds": [[1, 9]]}}',
        entry(shape=[-1, 4]),
        entry(bounds=[[9, 1]]),
        entry(bounds=[[1, 9], [1, 9]]),
        entry(bounds=[[1, 2**31 - 1]]),
        entry(bounds="wide"),
        entry(steps=[0]),
        entry(values=[0, 2**40]),
    ],
)
def test_a_value_that_is_malformed_or_does_not_fit_is_ignored(text):
    config = config_of(TOKENS)
    config.parameters[input_bounds.KEY].string_value = text
    assert configs.signature_of(config).inputs == (TensorSpec("tokens", "INT32", (-1,)),)


def publish(repo, shape, **options):
    return convert.trace(torch.nn.Tanh(), input_shape=shape, max_batch_size=2, repo=repo, **options)


def bounds_in_config(repo, reference="pt"):
    return configs.signature_of(Repository(repo).get(reference).config).inputs[0].bounds


def test_the_bounds_follow_the_served_version(tmp_path):
    repo, live = tmp_path / "models", tmp_path / "live"
    publish(repo, "1..8", serving=ServingOptions(serve_versions=2))
    second = publish(repo, "2..16")
    assert list(second.config.version_policy.specific.versions) == [2]
    assert (bounds_in_config(repo), bounds_in_config(repo, "pt:1")) == (((2, 16),), ((1, 8),))
    assert input_bounds.KEY not in publish(repo, "4").config.parameters

    convert.rollback("pt", repo=repo)
    assert bounds_in_config(repo) == ((2, 16),)
    (repo / "pt" / "1" / LAST_CONFIG).unlink()
    convert.rollback("pt", repo=repo)
    assert bounds_in_config(repo) == ((1, 8),)

    convert.fp16(repo=repo)
    assert validate.compare("pt", "fp16", location=validate.Location(repo, "local")).passed
    convert.promote(live, repo=repo)
    assert bounds_in_config(live) == bounds_in_config(live, "fp16") == ((1, 8),)
    assert validate.lint(live) == []


def test_a_version_without_a_manifest_does_not_take_anothers_bounds(tmp_path):
    first = publish(tmp_path, "1..8")
    publish(tmp_path, "2..16")
    for name in ("manifest.json", LAST_CONFIG):
        (first.folder / name).unlink()
    assert bounds_in_config(tmp_path, "pt:1") == ()
    convert.rollback("pt", repo=tmp_path)
    assert bounds_in_config(tmp_path) == ()


def test_the_real_server_reports_the_bounds(real_server, tmp_path):
    (expected,) = publish(tmp_path / "models", "8..64/8:fp32:-2..2").signature.inputs
    assert expected == replace(expected, bounds=((8, 64),), steps=(8,), values=(-2, 2))
    with EmbeddedServer(tmp_path / "models", grpc_port=0) as server:
        for url in (server.url, server.grpc_url):
            with connect("pt", url, repo=tmp_path / "nothing") as model:
                assert model.signature.inputs == (expected,)
