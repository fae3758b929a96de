"""Against the reference material: a zoo of faults, traps, recorded backend cases, public
configs."""

import csv
import json
import runpy
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from helpers import TOOL, config

from triton_parity import convert, validate
from triton_parity.core import RefusedError
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.runner import SimulatedErrors
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.serve.embedded.server import claim_port
from triton_parity.validate import DataOptions, Location
from triton_parity.validate.tolerance import simulated_errors

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def zoo(shared, tmp_path_factory):
    module, repo = runpy.run_path(shared / "faults" / "zoo.py"), tmp_path_factory.mktemp("zoo")
    subprocess.run([sys.executable, "-B", shared / "faults" / "zoo.py", repo], check=True)
    return repo, dict.fromkeys(module["SOUND"], "pass") | dict.fromkeys(module["FAULTY"], "fail")


@pytest.mark.parametrize("where", ["local", "served", "files unknown"])
def test_the_zoo(real_server, zoo, resnet, tmp_path, where):
    repo, expected = zoo

    def verdicts(location, reference="pt"):
        options = DataOptions(1000, resnet.steps)
        report = validate.compare(
            reference, list(expected), data=resnet.data, data_options=options, location=location
        )
        return {each.name: each.verdict for each in report.candidates}

    if where == "local":
        assert verdicts(Location(repo, "local")) == expected
    elif where == "served":
        assert verdicts(Location(repo, "start-server")) == expected
    else:
        (repo / "theirs" / "1").mkdir(parents=True)
        (repo / "theirs" / "1" / "model.pt").hardlink_to(repo / "pt" / "1" / "model.pt")
        (repo / "theirs" / "config.pbtxt").write_text(
            config("image:FP32:3,32,32", "logits:FP32:10", 24)
        )
        with EmbeddedServer(repo, models=["theirs", *expected]) as server:
            assert verdicts(Location(tmp_path, server=Endpoint(server.url)), "theirs") == expected


@pytest.mark.parametrize("options", [[], ["--remote"]])
def test_the_tasks_beyond_classifiers(real_server, shared, options):
    command = [sys.executable, "-B", shared / "tasks" / "score.py", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    wrong = [line for line in done.stdout.splitlines() if "WRONG" in line]
    assert done.stdout.endswith("caught 25/25, false alarms 0/21\n"), wrong or done.stderr


def keys(inputs):
    return [hash(row.tobytes()) for row in inputs["input__0"]]


@dataclass
class Stored:
    """A model's answers, looked up."""

    signature: object
    identity: object
    answers: dict

    def run(self, inputs):
        return {"output__0": np.stack([self.answers[key] for key in keys(inputs)])}


def test_no_sound_model_fails_on_200_subsets(zoo, resnet, monkeypatch):
    repo, expected = zoo
    store = Repository(repo)
    batches = list(
        open_data(resnet.data, DataSpec(store.get("pt").signature, resnet.steps)).batches(64)
    )
    images, truth = (
        np.concatenate([b.inputs["input__0"] for b in batches]),
        np.concatenate([b.labels for b in batches]),
    )
    order, runners = keys({"input__0": images}), []
    for name in ["pt", *(name for name, verdict in expected.items() if verdict == "pass")]:
        real = open_runner(store.get(name))
        answers = np.concatenate([real.run(batch.inputs)["output__0"] for batch in batches])
        identity = replace(real.identity, timed=False, sha256=None)
        runners.append(Stored(real.signature, identity, dict(zip(order, answers, strict=True))))
    simulation = simulated_errors.build_simulation(store.get("pt"), Twin(), beside_server=False)
    runs = [simulation(batch.inputs) for batch in batches]
    errors = [
        replace(
            runners[0],
            answers=dict(
                zip(
                    order,
                    np.concatenate([run.errors[at]["output__0"] for run in runs]),
                    strict=True,
                )
            ),
        )
        for at in range(2)
    ]
    monkeypatch.setattr(
        "triton_parity.validate.tolerance.simulator.simulation_of",
        lambda *_: (
            lambda inputs: SimulatedErrors(
                runners[0].run(inputs), [each.run(inputs) for each in errors]
            )
        ),
    )
    rng, nearest = np.random.default_rng(0), 0
    for _ in range(200):
        rows = rng.choice(len(images), 100, replace=False)
        report = validate.compare(
            runners[0], runners[1:], data=[(images[rows], truth[rows])], location=Location(repo)
        )
        assert report.passed
        nearest = max(
            nearest,
            *(
                k.value / k.limit
                for c in report.candidates
                for k in c.checks
                if k.limit and not k.at_least
            ),
        )
    print(f"The nearest that a sound model came to a limit: {nearest:.0%}")


def test_the_traps(shared, tmp_path):
    path = shared / "traps" / "models.py"
    kinds = {
        name: kind
        for name, kind in runpy.run_path(path).items()
        if name[0].isupper() and isinstance(kind, type)
    }
    tried = {}
    for name, kind in kinds.items():
        text = kind.__doc__ or ""
        shapes = ["16:int64", "16"] if name == "TwoInputs" else "3,32,32"
        options = {"input_shape": shapes, "max_batch_size": 8, "name": name, "repo": tmp_path}
        if text.startswith("Refused"):
            with pytest.raises(RefusedError, match=r"models\.py:\d+"):
                convert.trace(f"{path}:{name}", **options)
            tried[name] = None
        elif "Converts" in text:
            tried[name] = convert.trace(f"{path}:{name}", **options)
            assert ("scripting" in text) == (tried[name].manifest.kind == "scripted")
            assert validate.compare(
                name, name, eager=True, location=Location(tmp_path, "local")
            ).passed
    assert len(tried) == 14
    assert [spec.name for spec in tried["DictOutput"].signature.outputs] == ["logits", "embedding"]
    assert (
        len(tried["NestedOutput"].signature.outputs),
        len(tried["OptionalArgument"].signature.inputs),
    ) == (3, 1)
    assert "cpu" not in str(torch.jit.load(tried["DeviceBakedIn"].path).inlined_graph).replace(
        str(path), ""
    )
    convert.trace(f"{path}:MixesRows", name="unbatched", repo=tmp_path)
    assert "prim::Loop in module 'LoopOverBatch'" in str(
        convert.trt_dry_run("LoopOverBatch", repo=tmp_path).unsupported[0]
    )
    assert validate.diagnose("OverflowsInHalf", repo=tmp_path).keep_fp32 == ("rms",)
    for keep in ((), ("rms",)):
        convert.fp16("OverflowsInHalf", keep_fp32=keep, repo=tmp_path)
        assert validate.compare(
            "OverflowsInHalf", "fp16", location=Location(tmp_path, "local")
        ).passed == bool(keep)


def test_the_backend_replays_nvidias(real_server, shared):
    server = (
        f"{TOOL} serve --engine embedded --repo {{repo}} --http-port {{port}} "
        "--no-grpc --no-metrics"
    )
    command = [
        sys.executable,
        "-B",
        shared / "libtorch" / "replay.py",
        server,
        "--port",
        str(claim_port(0)),
    ]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "70 passed, 0 failed\n"


def test_lint_on_the_recorded_cases(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / "libtorch")
    lay_out = runpy.run_path(shared / "libtorch" / "replay.py")["lay_out"]
    cases = json.loads((shared / "libtorch" / "cases.json").read_text())
    for case in cases:
        lay_out(case, tmp_path)
    failing = {
        case["id"]
        for case in cases
        if not case["expect"]["loads"] or case["expect"]["infers"] is False
    }
    # The server fails these, though the model and its config are valid.
    no_fault_in_the_files = {
        "batch_over_max",  # The request holds 5 samples, and max_batch_size is 4.
        "kind_gpu",  # It was recorded with no GPU. The linter cannot know the server's devices.
    }
    # The server reports success on these, since it never checks an output's shape.
    silently_wrong = {
        "dims_output_wrong",  # The config promises [7], and the reply is [4].
        "reshape_output_too_small",  # The reply claims the shape [2], and carries 4 values.
        "dynamic_output_unbatched",  # The model sums the batch away, and Triton cuts [4] to [2].
    }
    errors = {each.model for each in validate.lint(tmp_path) if each.severity == "error"}
    assert errors == (failing - no_fault_in_the_files) | silently_wrong


def test_lint_on_public_configs(shared):
    with (shared / "configs" / "index.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["lint"] != "either"]
    for row in rows:
        errors = [
            each
            for each in validate.lint(shared / "configs" / row["file"])
            if each.severity == "error"
        ]
        assert bool(errors) == (row["lint"] == "error"), row["file"]
    assert len(rows) == 98
