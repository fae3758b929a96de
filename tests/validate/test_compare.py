import copy
import itertools
import json
import pickle
import threading
import time
from dataclasses import dataclass, replace

import networks
import numpy as np
import pytest
import torch
from helpers import NETWORKS, ROOT, config, failed, put
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError, ModelError, Signature, TensorSpec, UnavailableError
from triton_parity.core.precision import BF16
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import wire
from triton_parity.runtime.local import FileRunner, ModuleRunner, open_runner
from triton_parity.runtime.runner import Provenance
from triton_parity.serve import Endpoint
from triton_parity.validate import DataOptions, Identity, Location, Policy
from triton_parity.validate.checks import verdict
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.tolerance import cache


@dataclass
class Altered:
    """A sound simulated FP16 model, with `change(inputs, outputs)` applied to its answers."""

    inner: FileRunner
    change: object
    identity = Identity("altered", "1")

    @property
    def signature(self):
        return self.inner.signature

    def run(self, inputs):
        answer = self.inner.run(inputs)["output__0"]
        return {"output__0": np.asarray(self.change(inputs["input__0"], answer), "f4")}


@pytest.fixture(scope="module")
def judge(shapes):
    store = Repository(shapes.repo)
    reference, simulated = open_runner(store.get("pt")), open_runner(store.get("fp16"))

    def run(change, **options):
        candidate = change if hasattr(change, "run") else Altered(simulated, change)
        options = {"data": shapes.data, "location": Location(shapes.repo)} | options
        return validate.compare(reference, [candidate], **options).candidates[0]

    return run


def is_image(x, pixels):
    return np.abs(x - (pixels.transpose(2, 0, 1) / 255 - 0.3) / 0.25).max((1, 2, 3))[:, None] < 1e-4


def remembering():
    last = [np.zeros((1, 6), "f4")]

    def change(_, y):
        last.append(y)
        return y + 0.05 * last[-2][:1]

    return change


def wrong_when_repeated():
    last = [None]

    def change(x, y):
        before, last[0] = last[0], x.tobytes()
        return y + (len(y) == 5 and before == last[0])

    return change


def stale_rows():
    """A buffer that is right only while batches grow."""
    size = [0]

    def change(_, y):
        before, size[0] = size[0], len(y)
        return y + (before == 16 and len(y) == 2)

    return change


def racing():
    busy = threading.Lock()

    def change(_, y):
        if not busy.acquire(blocking=False):
            return y + 1
        time.sleep(0.02 * (len(y) < 4))
        busy.release()
        return y

    return change


def fails_when_large(_, y):
    if len(y) == 13:
        raise ModelError("the profile ends at 12")
    return y


FAULTS = {
    "scaled": (lambda _, y: y * 1.01, "typical-error", "scaled by 1.01"),
    "one class biased": (lambda _, y: y + np.eye(6)[2] * 0.03, "class-bias", "shifted"),
    "classes swapped": (lambda _, y: y[:, [1, 0, 2, 3, 4, 5]], "accuracy-drop", "disc holds ring"),
    "softmax": (lambda _, y: output_kinds.softmax(y), "softmax-distance", "Softmax inside"),
    "eight bits": (lambda _, y: np.round(y * 12) / 12, "typical-error", "coarser precision"),
    "clamped": (lambda _, y: np.minimum(y, np.float32(7)), "worst-error", "a clamp"),
    "all NaN": (lambda _, y: y * np.nan, "finite", "Overflow"),
    "rows rolled": (lambda _, y: np.roll(y, 1, 0), "alone", "Rows mixed"),
    "wrong alone": (lambda _, y: y + (len(y) == 1), "alone", "changes with its batch"),
    "wrong at 11": (lambda _, y: y + (len(y) == 11), "batch-sizes", "changes with its batch"),
    "last row": (
        lambda _, y: y * (np.arange(len(y)) != 15)[:, None],
        "positions",
        "changes with its batch",
    ),
    "state": (remembering(), "repeated", "changes with its batch or from call to call"),
    "state in repeats": (wrong_when_repeated(), "repeated", "the model keeps state between calls"),
    "order of sizes": (stale_rows(), "batch-sizes", "changes with its batch"),
    "race": (racing(), "concurrent", "changes with its batch"),
    "an error at 13": (fails_when_large, "batch-sizes", "a size baked in"),
    "BF16": (lambda _, y: y.astype(BF16.dtype), "worst-error", "it computes in BF16"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_check_and_gets_its_cause(judge, fault):
    change, check, cause = FAULTS[fault]
    result = judge(change)
    assert result.verdict == "fail"
    assert check in failed(result)
    assert cause in " ".join(result.causes)


@pytest.mark.parametrize(
    ("change", "shape"), [(lambda _, y: y[:1], "[1, 6]"), (lambda _, y: y[:, :5], "[16, 5]")]
)
def test_a_missing_row_or_class_breaks_the_contract(judge, change, shape):
    result = judge(change)
    assert failed(result) == {"contract"}
    assert result.checks[0].detail == f"it returned {shape}, and the reference [16, 6]"


def test_the_judge_runs_no_model_and_gives_the_same_checks_again(judge, monkeypatch):
    calls = []

    def recording_judge(*arguments):
        calls.append(arguments)
        return verdict.judge(*arguments)

    monkeypatch.setattr("triton_parity.validate.comparison.judge", recording_judge)
    result = judge(FAULTS["scaled"][0])
    monkeypatch.delattr(FileRunner, "run")
    assert verdict.judge(*copy.deepcopy(calls[0])) == result.checks


def test_a_runner_of_any_class_can_state_its_provenance_and_confirm_itself(judge, shapes):
    def replaced():
        raise UnavailableError("it was replaced")

    runner = Altered(open_runner(Repository(shapes.repo).get("pt")), lambda _, y: y)
    stated = Provenance(description="ours", precision="fp32")
    runner.identity = Identity("own", "1", stated_provenance=stated)
    result = judge(runner, data_options=DataOptions(40))
    assert (result.description, result.precision, result.verdict) == ("ours", "fp32", "pass")
    runner.identity = replace(runner.identity, confirm=replaced)
    with pytest.raises(UnavailableError, match="it was replaced"):
        judge(runner, data_options=DataOptions(40))


def test_a_mistyped_mode_is_refused():
    with pytest.raises(InputError, match="not 'in-process'"):
        Location(mode="in-process")


@pytest.mark.parametrize("wrap", [lambda x: {"y": torch.from_numpy(x)}, lambda x: x])
def test_a_runner_that_returns_no_dict_of_arrays_is_told_so(wrap):
    sound = function(lambda x: x, [TensorSpec("y", "FP32", (6,))])
    wrong = copy.copy(sound)
    wrong.run = lambda inputs: wrap(inputs["x"])
    for reference, candidate in ((sound, wrong), (wrong, sound)):
        with pytest.raises(InputError, match="must return a dict of numpy arrays"):
            validate.compare(reference, [candidate])


def test_an_identity_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(Identity("own", "1"))) == Identity("own", "1")


def test_a_bf16_output_passes_against_itself():
    def through_the_wire(x):
        raw = x.numpy().astype(BF16.dtype).tobytes()
        return torch.from_numpy(wire.decode_tensor("y", "BF16", x.shape, raw))

    model = function(through_the_wire, [TensorSpec("y", "BF16", (6,))])
    assert failed(validate.compare(model, [model]).candidates[0]) == set()


@pytest.mark.parametrize("damage", [0.2, np.inf])
def test_one_image_in_a_thousand_counts_and_is_named(judge, shapes, damage):
    result = judge(lambda x, y: np.where(is_image(x, shapes.images[777]), y + damage, y))
    worst = next(check for check in result.checks if check.name == "worst-error")
    assert worst.failed and worst.worst[0] == "shapes.npz[777]"


@pytest.mark.parametrize("limit", [1, 2, 10, 100, 1000])
def test_native_half_passes_on_any_amount_of_data(judge, shapes, limit):
    half = copy.deepcopy(shapes.model).half()
    runner = ModuleRunner(
        lambda x: half(x.half()).float(), Repository(shapes.repo).get("pt").signature, "half"
    )
    result = judge(runner, data_options=DataOptions(limit))
    assert failed(result) == set()
    assert result.limits["output__0"].startswith("simulating FP16 on")


def test_fp16_noise_fails_a_candidate_that_claims_fp32(judge):
    assert "typical-error" in failed(judge(lambda _, y: y, policy=Policy("fp32")))


def test_only_a_near_miss_says_which_tolerances_would_pass(judge):
    results = {
        factor: judge(lambda _, y, factor=factor: y * factor, data_options=DataOptions(100))
        for factor in (1.001, 1.0015, 1.002, 1.003, 1.004, 1.05)
    }
    factor, missed = next(each for each in results.items() if each[1].verdict == "fail")
    policy = Policy(tolerances=missed.would_pass)
    again = judge(lambda _, y: y * factor, data_options=DataOptions(100), policy=policy)
    assert again.verdict == "pass"
    assert (results[1.05].verdict, results[1.05].would_pass) == ("fail", {})
    assert failed(
        judge(lambda _, y: y, policy=Policy(tolerances={"output__0.typical-error": 1e-6}))
    ) == {"typical-error"}
    assert judge(FAULTS["all NaN"][0]).would_pass == {}
    with pytest.raises(InputError, match="worst-error"):
        Policy(tolerances={"worst": 1})


def test_a_reference_that_breaks_in_fp16_does_not_widen_the_limit(tmp_path):
    convert.trace(networks.Overflows(), input_shape="6", max_batch_size=8, repo=tmp_path)
    convert.fp16(repo=tmp_path)
    (result,) = validate.compare("pt", "fp16", location=Location(tmp_path, "local")).candidates
    assert "breaks in FP16" in result.limits["output__0"] and "Overflow" in result.causes[0]


def function(body, outputs, name="f"):
    return ModuleRunner(body, Signature((TensorSpec("x", "FP32", (6,)),), tuple(outputs), 8), name)


def test_without_a_model_file_the_defaults_apply_and_it_says_so():
    spec = [TensorSpec("y", "FP32", (6,))]
    candidates = [
        function(lambda x: x.half().float(), spec),
        function(lambda x: (x * 32).round() / 32, spec),
    ]
    sound, coarse = validate.compare(function(lambda x: x, spec), candidates).candidates
    assert (sound.verdict, coarse.verdict) == ("pass", "fail")
    assert sound.limits["y"].startswith("defaults for the precision")


def test_a_constant_reference_never_passes():
    constant = function(lambda x: torch.ones(len(x), 3), [TensorSpec("y", "FP32", (3,))])
    for limit in (1, 100):
        (result,) = validate.compare(
            constant, [constant], data_options=DataOptions(limit)
        ).candidates
        assert failed(result) == {"reference-varies"}


def test_each_kind_of_output_gets_the_checks_that_fit(tmp_path):
    class Many(networks.Plain):
        def forward(self, x):
            y = self.scores(x)
            return {
                "chances": y.softmax(1),
                "embedding": self.body(x),
                "best": y.argmax(1),
                "values": x[:, :2] * torch.tensor([1000, 1.0]),
            }

    artifact = convert.trace(Many(), input_shape="6", max_batch_size=8, repo=tmp_path)
    simulated = open_runner(convert.fp16(repo=tmp_path))

    def outcome(name, change):
        runner = copy.copy(simulated)
        runner.run = lambda inputs: (
            (answer := simulated.run(inputs))
            | {name: change(answer[name]).astype(answer[name].dtype)}
        )
        (result,) = validate.compare(
            open_runner(artifact), [runner], location=Location(tmp_path)
        ).candidates
        return failed(result), " ".join(result.causes)

    assert outcome("best", lambda y: y)[0] == set()
    assert "changed-values" in outcome("best", lambda y: (y + 1) % 3)[0]
    assert "cosine-distance" in outcome("embedding", lambda y: y + 0.01)[0]
    hidden = outcome("values", lambda y: y * [1, 1.1])[0]
    assert "column-error" in hidden and "typical-error" not in hidden
    assert "Softmax twice" in outcome("chances", output_kinds.softmax)[1]


def test_names_and_batch_limits_may_differ(repo, shapes):
    file = torch.jit.load(repo / "fp16/1/model.pt")
    put(repo, "theirs", file, config("image:FP32:3,32,32", "logits:FP32:6", 3))
    options = {
        "data": shapes.data,
        "data_options": DataOptions(100),
        "location": Location(repo, "local"),
    }
    for reference in ("pt", "one"):
        assert validate.compare(reference, "theirs", **options).passed
    (unbatched,) = validate.compare("pt", "one", **options).candidates
    assert {c.name for c in unbatched.checks if c.status == "not applicable"} == {
        "batch-sizes",
        "positions",
        "lineage",
    }
    put(repo, "halves", file, config("image:FP16:3,32,32", "logits:FP32:6", 3))
    assert failed(validate.compare("pt", "halves", **options).candidates[0]) == {"contract"}


def test_a_variant_of_other_weights_fails_with_the_command(repo, shapes):
    model = copy.deepcopy(shapes.model)
    model[-1].bias.data += 1e-5
    convert.trace(model, repo=repo)
    (result,) = validate.compare("pt", "fp16", location=Location(repo, "local")).candidates
    assert (
        failed(result) == {"lineage"}
        and "convert fp16 --from pt --name fp16" in result.checks[-2].detail
    )


def test_doubts_are_warnings_and_ci_can_insist(repo, shapes, cli, tmp_path):
    base = ("validate", "compare", "pt", "--local", "--repo", repo)
    assert "bit-identical" in cli(*base, "pt", "--precision", "fp16").out
    assert "random inputs, which prove less" in cli(*base, "fp16").out
    assert "Only 3 sample" in cli(*base, "fp16", "--data", shapes.data, "--limit", 3).out
    assert (
        cli(*base, "fp16", "--require-data").code == cli(*base, "fp16", "--min-top1", 0.5).code == 2
    )
    shuffled = np.random.default_rng(0).permutation(shapes.labels)
    for labels, warning in ((shuffled, "near chance"), ((shapes.labels + 1) % 6, "another order")):
        np.savez(tmp_path / "d.npz", images=shapes.images, labels=labels)
        done = cli(*base, "fp16", "--data", tmp_path / "d.npz", "--min-top1", 0.9)
        assert done.code == 1 and warning in done.out


def test_the_stage_from_the_eager_model_to_the_file(tmp_path):
    torch.save(networks.Plain().state_dict(), tmp_path / "w.pt")
    options = {"input_shape": "6", "weights": tmp_path / "w.pt", "repo": tmp_path / "m"}
    artifact, location = (
        convert.trace(f"{NETWORKS}:Plain", **options),
        Location(tmp_path / "m", "local"),
    )
    convert.fp16(repo=tmp_path / "m")
    assert validate.compare("pt", ["pt", "fp16"], eager=True, location=location).passed
    torch.jit.script(nn.Linear(6, 3)).save(artifact.path)
    for candidate, eager in (("pt", True), ("fp16", False)):
        (result,) = validate.compare("pt", candidate, eager=eager, location=location).candidates
        assert (result.hops[0].step, result.hops[0].status) == ("eager -> traced file", "broken")


def test_the_stage_from_the_file_to_the_server(server, repo, shapes, cli, tmp_path):
    """Here `fp16` is sound on disk, while what answers for it is not."""
    served = Altered(open_runner(Repository(repo).get("fp16")), FAULTS["scaled"][0])
    served.identity = replace(served.inner.identity, location=server.url)
    location = Location(repo, server=Endpoint(server.url))
    (result,) = validate.compare("pt", [served], location=location).candidates
    assert [stage.step for stage in result.hops if stage.status != "ok"] == [
        "file -> served fp16:1"
    ]


@pytest.mark.parametrize(
    ("protocol", "scheme"), list(itertools.product(["url", "grpc_url"], [True, False]))
)
def test_served_over_either_protocol(server, shapes, cli, tmp_path, monkeypatch, protocol, scheme):
    for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    monkeypatch.setenv(
        "TRITON_URL",
        getattr(server, protocol).split("://")[-1] if not scheme else getattr(server, protocol),
    )
    done = cli(
        "validate",
        "compare",
        "pt",
        "fp16",
        "one",
        "--data",
        shapes.data,
        "--limit",
        200,
        "--repo",
        shapes.repo,
        "--json",
        tmp_path / "r.json",
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.code, report["verdict"], report["samples"]) == (0, "pass", 200)
    assert (
        report["reference"]["location"] == getattr(server, protocol)
        and report["reference"]["top1"] > 0.9
    )
    assert [(c["name"], c["version"], c["verdict"]) for c in report["candidates"]] == [
        ("fp16", "1", "pass"),
        ("one", "1", "pass"),
    ]


def test_a_server_whose_files_we_cannot_read(server, shapes, cli, tmp_path):
    base = (
        "validate",
        "compare",
        "pt",
        "fp16",
        "--url",
        server.url,
        "--repo",
        tmp_path,
        "--data",
        shapes.data,
    )
    assert "--mean" in cli(*base).err
    done = cli(*base, "--mean", "0.3", "--std", "0.25")
    assert done.code == 0 and "model file is not available locally" in " ".join(done.out.split())


def test_the_cache_of_simulated_errors_changes_no_result(judge, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path))
    first = judge(lambda _, y: y).checks
    with monkeypatch.context() as patch:
        patch.delattr("triton_parity.validate.tolerance.simulated_errors.build_simulation")
        assert judge(lambda _, y: y).checks == first
    for entry in (tmp_path / "twins").iterdir():
        entry.write_bytes(b"PK damaged")
    assert judge(lambda _, y: y).checks == first


def test_the_cache_key_covers_the_code_that_computes_the_errors():
    hashed = {path.relative_to(ROOT).as_posix() for path in cache.source_files()}
    assert hashed >= {
        "core/masked_outputs.py",
        "core/output_diff.py",
        "runtime/jit/memory_passes.py",
        "runtime/simulation/simulate.py",
        "validate/tolerance/simulated_errors.py",
    }


def test_masked_outputs_neither_hide_a_fault_nor_raise_an_alarm(tmp_path):
    reference = open_runner(
        convert.trace(networks.Masks(), input_shape="6", max_batch_size=8, repo=tmp_path)
    )
    simulated = open_runner(convert.fp16(repo=tmp_path))
    changes = (lambda _, y: y, lambda _, y: y + 0.05, lambda _, y: np.maximum(y, -5))
    report = validate.compare(
        reference, [Altered(simulated, each) for each in changes], location=Location(tmp_path)
    )
    assert [each.verdict for each in report.candidates] == ["pass", "fail", "fail"]


def test_class_indexes_on_one_class_and_with_one_row_wrong():
    signature = Signature((TensorSpec("x", "FP32", (6,)),), (TensorSpec("y", "INT64", ()),), 64)
    sound = ModuleRunner(lambda x: x.argmax(1), signature, "sound")
    faulty = ModuleRunner(lambda x: x.argmax(1) + (torch.arange(len(x)) == 63), signature, "faulty")
    one_class = np.random.default_rng(0).random((100, 6), "f4") + np.eye(6, dtype="f4")[0]
    report = validate.compare(sound, [sound, faulty], data=[one_class])
    assert list(map(failed, report.candidates)) == [set(), {"positions"}]


def test_one_sample_for_a_model_whose_output_varies_in_length():
    output = TensorSpec("y", "FP32", (-1,), batch_axis=False)
    finder = ModuleRunner(
        lambda x: x[x > 0], Signature((TensorSpec("x", "FP32", (6,)),), (output,)), "f"
    )
    assert validate.compare(finder, [finder], data_options=DataOptions(1)).passed
