import json
import os
import sys

import pytest
import torch
from helpers import config, constant_model, put
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn

from triton_parity import validate
from triton_parity.serve import EmbeddedServer
from triton_parity.validate.linter import commands

WARMUP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [%s] zero_data: true } } }"""
STEP = """step { model_name: "%s" model_version: -1
  input_map { key: "%s" value: "%s" } output_map { key: "y" value: "%s" } }"""


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def ensemble(*steps, outputs="y:FP32:4"):
    text = config(
        outputs=outputs,
        extra=f"ensemble_scheduling {{ {' '.join(STEP % step for step in steps)} }}",
    )
    return text.replace("pytorch_libtorch", "ensemble")


CONFIGS = [
    (config(), None),
    ('backend: "onnxruntime" input { name: "x" }', None),
    ("\ufeff" + config(), "error syntax"),
    (config().replace('"x"', "\u201cx\u201d"), "error syntax"),
    (config(extra="max_batch_size: 4"), "error syntax"),
    (config(extra='default_model_name: "m.pt"'), "error unknown-field"),
    (config(extra="preferred_batch_size: [1]"), "error unknown-field"),
    (config(extra="hologram [ { depth: 3 } ]"), "warning unknown-field"),
    (config().replace("pytorch_libtorch", "pytorch"), "error platform"),
    (config(extra='backend: "onnxruntime"'), "error platform"),
    (config(batch=-1), "error max-batch-size"),
    (config("x:FP32:0"), "error dims"),
    (config("x:FP32:"), "error tensor-incomplete"),
    (config("x:FP32:4 x:FP32:4"), "error duplicate-tensor"),
    (config("x:FP32:2,-1").replace("-1]", "-1] reshape { shape: [-1, 2] }"), "error reshape"),
    (config("x:FP32:1,3,8,8").replace("8]", "8] format: FORMAT_NCHW"), "error format"),
    (config(batch=4, extra="dynamic_batching { priority_levels: 2 }"), "error dynamic-batching"),
    (config(extra="dynamic_batching { }"), "warning dynamic-batching"),
    (config(extra="instance_group { kind: KIND_CPU gpus: [0] }"), "error instance-group"),
    (config(extra=WARMUP % 4), None),
    (config(extra=WARMUP % 5), "error warmup"),
    (config("x:BF16:4"), "error libtorch-data-type"),
    (config("x:STRING:2,2"), "error libtorch-string-rank"),
    (config().replace("[4] }", "[4] optional: true }", 1), "error libtorch-optional-input"),
    (config("input__1:FP32:4"), "error libtorch-input-index"),
    (config(extra=parameter("INFERENCE_MODE", "")), "error libtorch-parameter-value"),
    (config(extra=parameter("INFERENCE_MODE", "ON")), None),
    (config(extra=parameter("INFERNCE_MODE", "true")), "warning unknown-parameter"),
    (config(extra=parameter("INTER_OP_THREAD_COUNT", "2")), "warning inter-op-threads"),
    (ensemble(("a", "x", "x", "t"), ("b", "x", "t", "y")), None),
    (ensemble(("a", "x", "x", "t"), ("b", "x", "u", "y")), "error ensemble"),
]


@pytest.mark.parametrize(("text", "expected"), CONFIGS)
def test_a_lone_config(tmp_path, text, expected):
    (tmp_path / "c.pbtxt").write_text(text, encoding="utf-8")
    findings = validate.lint(tmp_path / "c.pbtxt")
    assert {f"{each.severity} {each.rule}" for each in findings} == (
        {expected} if expected else set()
    )
    assert all(each.message and each.fix for each in findings)


def test_the_command_gives_line_column_json_and_an_exit_code(tmp_path, cli):
    folder = put(tmp_path / "r", "m", constant_model(0), config("x:FP32:${SIZE}"))
    done = cli("validate", "lint", folder, "--json", tmp_path / "f.json")
    (finding,) = json.loads((tmp_path / "f.json").read_text())["findings"]
    assert (done.code, finding["model"], finding["line"], finding["column"]) == (1, "m", 3, 47)
    assert "template" in done.out


@given(st.integers(0, 400), st.integers(0, 6), st.text('{}[]<>:"#,;\\ \nax-1'))
def test_any_edit_of_a_config_is_linted_without_a_crash(tmp_path, start, length, patch):
    text = config(extra=WARMUP % 4)
    (tmp_path / "c.pbtxt").write_text(text[:start] + patch + text[start + length :])
    assert all(each.rule for each in validate.lint(tmp_path / "c.pbtxt"))


class Function(nn.Module):
    def __init__(self, how: str):
        super().__init__()
        self.how = how

    def forward(self, x: Tensor) -> Tensor:
        if self.how == "mixes":
            return x - x.mean(0)
        if self.how == "random":
            return torch.rand_like(x)
        if self.how == "sums":
            return x.sum(0)
        return x.view(1, 4) if self.how == "static" else x


class Subtract(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b


def test_a_repository(tmp_path):
    sound, dynamic = constant_model(0), "dynamic_batching { }"
    cases = {
        "sound": (sound, config(), None),
        "any_size": (nn.Linear(7, 4), config("x:FP32:-1"), None),
        "named": (sound, config(extra='name: "other"'), "error name"),
        "shape": (sound, config(outputs="y:FP32:5"), "error output-shape"),
        "kind": (sound, config(outputs="y:FP16:4"), "error request-fails"),
        "count": (Subtract(), config(), "error libtorch-input-count"),
        "swapped": (Subtract(), config("b:FP32:4 A:FP32:4"), "warning input-order"),
        "mixes": (Function("mixes"), config(batch=4, extra=dynamic), "error rows-mixed"),
        "random": (Function("random"), config(), "warning random-output"),
        "sums": (Function("sums"), config(batch=4), "error output-batch"),
        "static": (Function("static"), config(batch=4), "error request-fails"),
        "warm": (sound, config("x:FP32:-1", extra=WARMUP % 5), "error warmup"),
        "unlabelled": (
            sound,
            config().replace('"y"', '"y" label_filename: "l.txt"'),
            "error labels",
        ),
        "pinned": (
            sound,
            config(extra="version_policy { specific { versions: [2] } }"),
            "error no-version",
        ),
        "temporary": (sound, config(), "error version-folder"),
        "weights": (sound, config(), "error model-file"),
        "future": (sound, config(), "warning future-date"),
        "chain": (sound, ensemble(("sound", "x", "x", "y")), None),
        "lost": (sound, ensemble(("suond", "x", "x", "y")), "error ensemble"),
        "miswired": (
            sound,
            ensemble(("sound", "x", "x", "y"), outputs="y:INT32:4"),
            "error ensemble",
        ),
    }
    for name, (module, text, _) in cases.items():
        put(tmp_path, name, module, text)
    (tmp_path / "temporary" / "2.tmp").mkdir()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    torch.save(sound.state_dict(), tmp_path / "weights" / "1" / "model.pt")
    os.utime(tmp_path / "future" / "config.pbtxt", (2**32, 2**32))
    expected = {(name, finding) for name, (_, _, finding) in cases.items() if finding}
    assert {(f.model, f"{f.severity} {f.rule}") for f in validate.lint(tmp_path)} == {
        *expected,
        (".ipynb_checkpoints", "error layout"),
    }


@pytest.mark.acceptance
def test_a_model_that_kills_its_process_is_a_finding_and_no_run_skips_it(tmp_path, monkeypatch):
    for name in "ab":
        put(tmp_path, name, constant_model(0), config())
    monkeypatch.setattr(
        commands, "_RUNNER", [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
    )
    assert [(f.model, f.rule) for f in validate.lint(tmp_path)] == [("a", "crash"), ("b", "crash")]
    assert validate.lint(tmp_path, run=False) == []


def test_a_release_that_is_too_old(repo):
    assert validate.lint(repo / "pt", run=False) == []
    assert [f.rule for f in validate.lint(repo / "pt", run=False, release="22.10")] == ["release"]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (
            'input_map { key: "x" value: "t" }',
            "error input_map of the step 'a' repeats the key 'x'",
        ),
        ("output_map [{ value: 'u', key: 'y' }]", "error output_map of the step 'a' repeats"),
        ('input_map { key: "x" value: "x" }', "warning input_map of the step 'a' repeats"),
    ],
)
def test_a_repeated_key_in_a_step(tmp_path, entries, expected):
    text = ensemble(("a", "x", "x", "y")).replace(
        "model_version: -1", f"model_version: -1 {entries}"
    )
    (tmp_path / "c.pbtxt").write_text(text)
    (finding,) = validate.lint(tmp_path / "c.pbtxt")
    assert f"{finding.severity} {finding.message}".startswith(expected)


@pytest.mark.acceptance
def test_an_ensembles_reshape_counts_and_a_members_does_not(real_server, tmp_path):
    def reshaped(text, dims, shape):
        return text.replace("dims: [4]", f"dims: [{dims}] reshape {{ shape: [{shape}] }}", 1)

    put(tmp_path, "flat", constant_model(0), config())
    put(tmp_path, "square", constant_model(0), reshaped(config(), "2, 2", "4"))
    for member in ("flat", "square"):
        text = ensemble((member, "x", "x", "y"))
        for name, dims, shape in (("flattens", "2, 2", "4"), ("folds", "4", "2, 2")):
            (tmp_path / f"{name}_for_{member}" / "1").mkdir(parents=True)
            (tmp_path / f"{name}_for_{member}" / "config.pbtxt").write_text(
                reshaped(text, dims, shape)
            )
    faulty = {"flattens_for_square", "folds_for_flat"}
    assert {each.model for each in validate.lint(tmp_path, run=False)} == faulty
    with EmbeddedServer(tmp_path) as server:
        assert {each.model for each in validate.lint_server(server.url)} == faulty
