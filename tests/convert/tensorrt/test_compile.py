import json
import shlex
import subprocess
import sys
from dataclasses import replace

import networks
import pytest
import torch
from helpers import ROOT, tree

from triton_parity import convert, validate
from triton_parity.convert import EngineOptions
from triton_parity.convert.exporting import programs
from triton_parity.convert.tensorrt import build, library, worker
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt.job import Job, JobResult, Layer, Network, WorkerError
from triton_parity.convert.tensorrt.network import check_bindings, check_precision
from triton_parity.core import InputError, RefusedError, UnavailableError
from triton_parity.core.datasets import synthetic
from triton_parity.core.precision import FP16
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.simulation import simulate

converters = pytest.mark.skipif(library.flavour() is None, reason="needs the trt-check extra")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@converters
def test_the_dry_run_builds_the_real_network(repo, cli, tmp_path):
    before = tree(repo)
    options = ("--keep-fp32", "2", "--keep-fp32", "8", "--opt-batch", 4)
    done = cli(
        "convert", "trt", "--dry-run", "--repo", repo, *options, "--json", tmp_path / "n.json"
    )
    assert done.code == 0
    network = json.loads((tmp_path / "n.json").read_text())
    assert network["math_layers"] == {"fp16": 4, "fp32": 3}
    assert network["batch"] == [1, 4, 16]
    assert {each["precision"] for each in network["inputs"] + network["outputs"]} == {"fp32"}
    assert "2.first.0" in done.out
    assert tree(repo) == before


@converters
@pytest.mark.acceptance
def test_variable_lengths_and_a_layer_in_a_module_list(tmp_path):
    convert.trace(
        networks.Tokens(), input_shape=["1..20:int64", "1..20"], max_batch_size=4, repo=tmp_path
    )
    network = convert.trt_dry_run(options=EngineOptions(keep_fp32=("layers.1",)), repo=tmp_path)
    assert (network.math_layers, network.unsupported) == ({"fp16": 1, "fp32": 1}, ())
    assert [(each["min"], each["max"]) for each in network.inputs] == [([1, 1], [4, 20])] * 2


@converters
@pytest.mark.parametrize(
    ("name", "line", "rewrite"),
    [
        ("Unconvertible", "TensorRT does not support aten::lgamma in module 'special'", True),
        ("LoopsOverRows", "Could not export prim::Loop in module 'LoopsOverRows'", False),
    ],
)
@pytest.mark.acceptance
def test_what_does_not_convert_is_named_with_its_cause(tmp_path, cli, name, line, rewrite):
    convert.trace(getattr(networks, name)(), input_shape="6", max_batch_size=4, repo=tmp_path)
    done = cli("convert", "trt", "--dry-run", "--repo", tmp_path)
    assert done.code == 1
    assert line in done.out
    assert ("Rewrite those operators" in done.out) == rewrite


def test_a_report_stored_with_no_stage_is_tensorrts():
    stored = Network((1, 1, 1)).to_json() | {"unsupported": [{"operator": "aten::a", "module": ""}]}
    assert Network.from_json(stored).exported


@converters
@pytest.mark.acceptance
def test_the_library_imports_for_a_user_id_with_no_account():
    code = (
        "import os, pwd\n"
        "unknown = max(each.pw_uid for each in pwd.getpwall()) + 1\n"
        "os.getuid = lambda: unknown\n"
        "from triton_parity.convert.tensorrt import library\n"
        "print(unknown, library.import_library().dynamo._defaults.DEBUG_LOGGING_DIR)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    unknown, folder = done.stdout.split()[-2:]
    assert f"uid{unknown}" in folder


def test_a_plan_with_other_names_than_the_config_is_refused():
    signature = Signature((TensorSpec("x", "FP32", (4,)),), (TensorSpec("y", "FP32", (4,)),))
    network = Network((1, 1, 1), inputs=({"name": "x"},), outputs=({"name": "output0"},))
    with pytest.raises(RefusedError, match="output0"):
        check_bindings(network, signature)


@converters
def test_the_calls_that_need_a_gpu_fit_the_library(shapes, tmp_path):
    script = ROOT / "tests" / "programs" / "trt_calls.py"
    done = subprocess.run(
        [sys.executable, script, shapes.repo, tmp_path], capture_output=True, text=True
    )
    assert "['input__0', 'output__0'] {'fp16': 7, 'fp32': 0}" in done.stdout, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("model", "shape", "keep"),
    [
        (networks.Overflows(), "6", ("norm",)),
        (networks.Overflows(careful=True), "6", ()),
        (networks.Shuffles(), "3,4..12,4..12", ()),
        (networks.UsesLen(), "6", ()),
        (networks.Structured(), "6", ()),
    ],
)
def test_the_exported_casts_compute_what_the_simulated_model_does(tmp_path, model, shape, keep):
    artifact = convert.trace(model, input_shape=shape, max_batch_size=8, repo=tmp_path)
    program = programs.program_of(artifact, artifact.signature, FP16, keep)
    assert "float16" in str(program.graph)
    for count, fractions in ((3, (0, 1)), (8, (1, 0.5))):
        x = torch.from_numpy(
            synthetic.random_inputs(artifact.signature.inputs, count, fractions=fractions)[
                "input__0"
            ]
        )
        torch.testing.assert_close(
            program.module()(x), simulate.build(artifact.path, keep)(x), atol=2e-3, rtol=2e-3
        )


@no_gpu
def test_with_no_gpu_it_is_exit_3_with_the_command_that_would_work(repo, cli):
    before = tree(repo)
    done = cli("convert", "trt", "--repo", repo, "--engine", "embedded", "--tf32")
    assert done.code == 3
    assert f"run: convert trt --repo {repo} --tf32" in done.err
    assert tree(repo) == before


@pytest.mark.parametrize(
    ("flavour", "hint"), [(None, "pip install torch-tensorrt &&"), ("rtx", "--engine compose")]
)
def test_with_a_gpu_and_the_wrong_library(shapes, monkeypatch, flavour, hint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(library, "flavour", lambda: flavour)
    with pytest.raises(UnavailableError, match=hint):
        worker._require_tools(
            Job(Repository(shapes.repo).get("pt").signature, EngineOptions(), False, "convert trt")
        )


def test_a_crash_is_a_message_with_a_replay_command(repo, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        trt_compile,
        "WORKER",
        [sys.executable, "-uc", "import os; print('bad kernel'); os.kill(os.getpid(), 9)"],
    )
    done = cli("convert", "trt", "--repo", repo, "--engine", "embedded")
    assert done.code == 3
    assert "SIGKILL" in done.err
    assert "bad kernel" in done.err
    assert not (repo / "trt").exists()
    assert "bad kernel" in cli(*shlex.split(done.err.partition("again: ")[2])).err


def test_an_fp32_network_is_refused_as_fp16(shapes):
    signature = Repository(shapes.repo).get("pt").signature
    network = Network((1, 8, 16), (Layer("convolution", "fp32", "stem", "fp16"),))
    with pytest.raises(RefusedError, match="convolution in 'stem' is fp32"):
        check_precision(network, signature, EngineOptions())


def test_the_check_before_publishing_covers_the_optimal_batch(shapes, tmp_path):
    parent = Repository(shapes.repo).get("pt")
    job, sound = (
        Job(parent.signature, EngineOptions(opt_batch=11), False, ""),
        simulate.build(parent.path),
    )
    worker.verify(sound, "cpu", parent, job, tmp_path)
    with pytest.raises(RefusedError, match="up to 11"):
        worker.verify(lambda x: sound(x) + (len(x) == 11), "cpu", parent, job, tmp_path)


def test_a_job_gets_defaults_and_ignores_unknown_keys(shapes, tmp_path):
    job = Job(Repository(shapes.repo).get("pt").signature, EngineOptions(keep_fp32=("head",)))
    job.write(tmp_path)
    assert Job.read(tmp_path) == job
    signature = json.loads((tmp_path / Job.FILE).read_text())["signature"]
    sparse = {"format_version": 1, "signature": signature, "options": {"added_later": 1}}
    (tmp_path / Job.FILE).write_text(json.dumps(sparse))
    assert Job.read(tmp_path) == Job(job.signature)


@pytest.mark.parametrize("options", [{"opt_batch": "many"}, {"precision": "fp7"}, None])
def test_replaying_a_damaged_job_is_a_clear_error(shapes, tmp_path, cli, options):
    Job(Repository(shapes.repo).get("pt").signature).write(tmp_path)
    document = json.loads((tmp_path / Job.FILE).read_text())
    (tmp_path / Job.FILE).write_text(json.dumps(document | {"options": options}))
    done = cli("convert", "replay", tmp_path)
    assert done.code == 2
    assert "job.json is damaged" in done.err


@pytest.mark.parametrize("kind", [RefusedError, InputError, UnavailableError])
def test_a_workers_error_keeps_its_type_and_hint(tmp_path, kind):
    JobResult(error=WorkerError(kind.exit_code, "It failed.", "Try this.")).write(tmp_path)
    error = JobResult.read(tmp_path).error.to_exception()
    assert type(error) is kind
    assert (error.message, error.hint) == ("It failed.", "Try this.")


def test_publishing_a_plan_and_skipping_an_unchanged_compile(repo, monkeypatch, cli, tmp_path):
    """The real worker runs in this process, with only the steps that need a GPU replaced."""
    machine, builds = {"gpu": "card one", "libraries": {"tensorrt": "11.1"}}, []
    network = Network((1, 8, 16), (Layer("convolution", "fp16", "stem", "fp16"),))

    def build_plan(_parent, job, folder):
        builds.append(job)
        plan = b"ftrt" + bytes(20) + bytes([11, 1, 0, len(builds)])
        (folder / job.options.file).write_bytes(plan)
        return network

    monkeypatch.setattr(trt_compile, "_run_worker", lambda folder, _echo: worker.main(folder))
    monkeypatch.setattr(worker, "_require_tools", lambda _job: None)
    monkeypatch.setattr(worker, "_build_and_verify", build_plan)
    monkeypatch.setattr(library, "import_library", lambda: None)
    monkeypatch.setattr(build, "environment", lambda: machine)
    options = EngineOptions(format="plan")

    def publish(options=options, **more):
        return convert.trt(options=options, engine="embedded", repo=repo, **more)

    artifact = publish()
    assert artifact.manifest.options == artifact.repo.get("trt").manifest.options
    config = artifact.config
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 16)
    assert "INFERENCE_MODE" not in config.parameters

    before, report = tree(repo), tmp_path / "network.json"
    same = ("--format", "plan", "--engine", "embedded")
    done = cli("convert", "trt", "--repo", repo, *same, "--json", report)
    assert done.code == 0
    assert "Not compiling: trt:1" in done.err
    assert len(builds) == 1
    assert tree(repo) == before
    assert Network.from_json(json.loads(report.read_text())) == network

    assert publish(force=True).version == 2
    machine["gpu"] = "card two"
    assert publish().version == 3
    assert publish(replace(options, tf32=True)).version == 4
    (finding,) = validate.lint(repo / "trt", release="26.10")
    assert finding.rule == "engine"
    assert "convert trt --from pt --name trt --format plan --tf32" in finding.fix
