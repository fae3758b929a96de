"""An nn.Module or a function as either side of `compare`."""

import copy
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from helpers import config, failed, put
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from triton_parity import convert, validate
from triton_parity.core import InputError, ModelError
from triton_parity.validate import DataOptions, Location, Policy, compare

X = torch.randn(48, 16, generator=torch.Generator().manual_seed(0))


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = (nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 4))
    return nn.Sequential(*layers).eval()


def only(report):
    (candidate,) = report.candidates
    return candidate


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    repo = tmp_path_factory.mktemp("python") / "models"
    convert.trace(mlp(), input_shape=(16,), max_batch_size=8, repo=repo)
    convert.fp16(repo=repo)
    return Location(repo, "local")


def test_a_module_is_either_side(local):
    for pair in (("pt", mlp()), (mlp(), "pt")):
        assert compare(*pair, data=[X], location=local).passed
    for pair in (("pt", mlp(1)), (mlp(1), "pt")):
        assert "typical-error" in failed(only(compare(*pair, data=[X], location=local)))


def test_a_module_gets_the_tolerances_of_its_traced_file(local):
    of_module, of_file = (only(compare(x, "fp16", data=[X], location=local)) for x in (mlp(), "pt"))
    assert of_module.verdict == "pass"
    assert of_module.limits == of_file.limits
    assert of_module.limits["output__0"].startswith("simulating FP16")
    limits = [{check.name: check.limit for check in each.checks} for each in (of_module, of_file)]
    assert limits[0]["typical-error"] == pytest.approx(limits[1]["typical-error"], rel=0.01)


def test_a_reference_that_traces_wrongly_gets_the_default_tolerances():
    class Gated(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.tanh(x.numpy())) + x

    candidate = only(compare(Gated(), lambda x: np.tanh(x) + x, data=[X]))
    assert candidate.verdict == "pass"
    assert candidate.limits["output__0"].startswith("defaults")


def test_a_model_is_left_as_it_was(local):
    class Counting(nn.Sequential):
        def forward(self, x):
            self[1].num_batches_tracked += 1
            self.last = x
            return super().forward(x)

    model = Counting(*mlp()).train()
    model[2].eval()
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    assert compare(model, ["pt", model, model.forward], data=[X], location=local).passed
    with pytest.raises(InputError):
        compare(model, "pt", data=[X[:, :3]], location=local)
    assert [m.training for m in model.modules()] == modes
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    assert not hasattr(model, "last")


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (lambda m: m.half(), "fp16"),
        (lambda m: m.bfloat16(), "bf16"),
        (lambda m: m.double(), "fp16"),
        (lambda m: torch.jit.script(m.train()), "fp16"),
        (lambda m: torch.jit.freeze(torch.jit.trace(m, X)), "fp16"),
        (nn.DataParallel, "fp16"),
        (lambda m: lambda x: m(x), "fp16"),
        (lambda m: lambda x: m(torch.from_numpy(x)).numpy().astype("f8"), "fp16"),
    ],
)
def test_forms_of_one_model(local, make, precision):
    candidate = only(compare("pt", make(mlp()), data=[X], location=local))
    assert (failed(candidate), candidate.precision) == (set(), precision)


@pytest.mark.cuda
def test_a_module_on_the_gpu_stays_there(local):
    model = mlp().cuda()
    for pair in ((model, "fp16"), ("pt", model)):
        assert compare(*pair, data=[X], location=local).passed
    assert all(each.is_cuda for each in model.state_dict().values())


def test_numpy_code_is_never_given_a_tensor():
    """A tensor's std() has another default, and would give another answer without an error."""
    in_numpy = lambda x: x / x.std(axis=1, keepdims=True)  # noqa: E731
    in_torch = lambda x: x / x.std(dim=1, keepdim=True, correction=0)  # noqa: E731
    assert compare(in_numpy, in_torch, data=[X]).passed
    assert compare(np.tanh, torch.tanh, data=[X]).passed
    assert not compare(np.tanh, torch.sigmoid, data=[X]).passed


Pair = namedtuple("Pair", "mean peak")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 8)

    def forward(self, tokens, mask, scale=2.0):
        states = self.table(tokens) * mask[..., None] * scale
        return {"states": states, "pooled": Pair(states.mean(1), states.amax(1)), "cache": None}


def token_batches():
    rng = np.random.default_rng(0)
    return [
        {"mask": np.ones((8, n), "f4"), "tokens": rng.integers(50, size=(8, n)), "label": [0] * 8}
        for n in (5, 9, 7)
    ]


def test_keyword_inputs_and_nested_outputs(tmp_path):
    shapes = ["tokens=4..12:int64", "mask=4..12"]
    convert.trace(Nested(), input_shape=shapes, max_batch_size=8, repo=tmp_path)
    model, where = Nested(), Location(tmp_path, "local")

    def reordered(*, mask, tokens):
        return dict(reversed(model(tokens, mask).items()))

    def swapped(mask, tokens):
        answer = model(tokens, mask)
        return answer | {"pooled": Pair(*answer["pooled"][::-1])}

    for reference in ("pt", model):
        report = compare(reference, [reordered, swapped], data=token_batches(), location=where)
        assert [each.verdict for each in report.candidates] == ["pass", "fail"]
        wrong = {check.output for check in report.candidates[1].failed_checks if check.output}
        assert wrong == {"pooled_mean", "pooled_peak"}
        assert all("simulating" in each for each in report.candidates[0].limits.values())


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        (lambda y: y[:, :3], "contract", "[3]"),
        (lambda y: y.argmax(1), "contract", "INT64"),
        (lambda y: y.mean(0), "contract", "it returned [4]"),
        (lambda y: None, "answers", "NoneType"),
        (lambda y: {}["logits"], "answers", "KeyError"),
        (lambda y: y - y.mean(0) / 10, "alone", ""),
    ],
)
def test_a_faulty_function_is_a_failed_check(local, change, check, words):
    model = mlp()
    candidate = only(compare("pt", lambda x: change(model(x)), data=[X], location=local))
    assert any(each.name == check and words in each.detail for each in candidate.failed_checks)


def test_an_output_that_the_candidate_lacks_fails(local):
    model = mlp()
    report = compare(lambda x: (model(x), x.sum(1)), "pt", data=[X], location=local)
    assert failed(only(report)) == {"contract"}


def test_a_function_that_refuses_random_inputs_still_runs_on_the_data(local):
    model = mlp()

    def strict(x):
        assert (x >= 0).all()
        return model(x)

    assert compare("pt", strict, data=[X.abs()], location=local).passed
    with pytest.raises(ModelError, match="AssertionError"):
        compare(strict, "pt", data=[X], location=local)


def test_a_model_without_a_batch_dimension(tmp_path):
    layer = nn.Linear(16, 4)
    put(tmp_path, "flat", layer, config("input:FP32:16", "y:FP32:4"))
    report = compare(layer, "flat", data=[X], location=Location(tmp_path, "local"))
    assert report.passed
    assert only(report).limits["y"].startswith("simulating")


def test_a_module_is_called_as_it_was_traced(shapes, tmp_path):
    convert.trace(shapes.model, preprocessing=shapes.steps, embed_preprocessing=True, repo=tmp_path)
    convert.fp16(repo=tmp_path)
    where = Location(tmp_path, "local")
    report = compare(shapes.model, "fp16", data=[shapes.images[:32]], location=where)
    assert report.passed
    assert only(report).limits["output__0"].startswith("simulating")


class Stream(IterableDataset):
    """It is no iterator, and yet can be read only once."""

    def __init__(self):
        self.items = iter(X)

    def __iter__(self):
        return self.items


LABELS = mlp()(X).argmax(1)


@pytest.mark.parametrize(
    ("make", "top1"),
    [
        (lambda: [X], None),
        (lambda: X.double().numpy(), None),
        (lambda: {"input": X, "labels": LABELS}, 1),
        (lambda: [{"x": X, "id": list(range(len(X)))}], None),
        (lambda: list(zip(X, LABELS.tolist(), strict=True)), 1),
        (lambda: DataLoader(TensorDataset(X, LABELS), batch_size=16), 1),
        (lambda: iter(X), None),
        (lambda: (batch for batch in X.split(2)), None),
        (Stream, None),
    ],
)
def test_two_modules_take_their_signature_from_the_data(make, top1):
    data = make()
    report = compare(mlp(), mlp().half(), data=data)
    assert (report.passed, report.samples, report.reference.top1) == (True, len(X), top1)
    assert report.data.description == type(data).__name__
    assert only(report).title != report.reference.title


def test_two_modules_on_pixels_in_files(shapes, tmp_path):
    for index, pixels in enumerate(shapes.images[:8]):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    options = DataOptions(limit=32, preprocessing=shapes.steps)
    twin = copy.deepcopy(shapes.model)
    report = compare(shapes.model, twin, data=shapes.data, data_options=options)
    assert (report.passed, report.samples, report.reference.top1) == (True, 32, 1)
    assert compare(shapes.model, twin, data=tmp_path, data_options=options).samples == 8
    with pytest.raises(InputError, match="normalisation is not known"):
        compare(shapes.model, twin, data=shapes.data)


def test_two_modules_as_old_and_new():
    data = [(X.repeat(20, 1), LABELS.repeat(20))]
    assert compare(mlp(), mlp(), data=data, policy=Policy(retrained=True)).passed
    assert not compare(mlp(), mlp(1), data=data, policy=Policy(retrained=True)).passed


@pytest.mark.parametrize(
    ("models", "data", "words"),
    [
        ((mlp(), mlp()), None, "only the data can tell"),
        ((mlp(), mlp()), [], "no samples"),
        ((mlp(), mlp()), [X[:, :5]], "cannot be run on the data"),
        ((mlp(), nn.Linear), [X], "is a class"),
        ((mlp(), mlp().state_dict()), [X], "cannot be compared"),
        ((mlp(), nn.LazyLinear(4)), [X], "no weights yet"),
    ],
)
def test_bad_input(models, data, words):
    with pytest.raises(InputError, match=words):
        compare(*models, data=data)


def test_a_failed_assertion_in_pytest_names_the_failed_checks(tmp_path):
    code = """
import numpy as np
from triton_parity import validate

def test_parity():
    data = [np.random.default_rng(0).normal(size=(64, 8))]
    report = validate.compare(np.tanh, np.cos, data=data)
    open("failed.txt", "w").write(" ".join(c.name for c in report.candidates[0].failed_checks))
    assert report.passed
"""
    (tmp_path / "test_user.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_user.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    shown = "\n".join(line for line in ran.stdout.splitlines() if line.startswith("E "))
    names = (tmp_path / "failed.txt").read_text().split()
    assert ran.returncode == 1
    assert len(names) > 4
    assert [name for name in names if name not in shown] == []
    assert "..." not in shown


def test_a_report_as_text_stays_short_or_says_everything():
    report = compare(np.tanh, [np.cos, np.sin, np.exp, np.abs], data=[X])
    assert report.passed is False
    assert len(repr(report)) <= 240
    assert all(f"{each.title} fails " in repr(report) for each in report.candidates)
    assert all(check.value_text in str(report) for check in report.candidates[0].failed_checks)
    assert "tanh()" in validate.render(report, "html")
