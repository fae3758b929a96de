"""Two models that give the same numbers must also mean the same by them."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from faulty_proxy import proxy
from helpers import config, constant_model, failed, put

from triton_parity import convert, validate
from triton_parity.core import Preprocessing, TensorSpec
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.validate import DataOptions, Location
from triton_parity.validate.checks import meaning
from triton_parity.validate.measure.statements import LabelList, Statements

NAMES = ("cat", "dog", "tree frog", "a:b")
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALF = {"mean": (0.5,), "std": (0.5,)}


def labels_check(expected, actual):
    first, second = (
        Statements(model, labels=(LabelList("record", model, tuple(names)),) if names else ())
        for model, names in (("pt", expected), ("trt", actual))
    )
    return next(meaning.checks(first, second))


@pytest.mark.parametrize(
    ("expected", "actual", "status", "detail"),
    [
        (NAMES, NAMES, "pass", "the same 4 names"),
        (NAMES, ("Cat", "DOG", "tree_frog", "a:b"), "pass", "apart from case"),
        (NAMES, NAMES[::-1], "fail", "another order: class 0 is 'a:b' in trt, and 'cat' in pt"),
        (NAMES, ("cat", "wolf", *NAMES[2:]), "fail", "1 of 4 names differ: class 1 is 'wolf'"),
        (NAMES, NAMES[:3], "fail", "trt has 3 names, and pt has 4"),
        (NAMES, ("background", *NAMES), "fail", "has 4; class 0 is 'background'"),
        ("abAB", "ABab", "fail", "class 0 is 'A'"),
        (("crane", "crane"), ("Crane", "Crane"), "pass", "apart from case"),
        (NAMES, (), "not applicable", "trt states no class names"),
        ((), (), "not applicable", "neither"),
    ],
)
def test_class_names(expected, actual, status, detail):
    check = labels_check(expected, actual)
    assert (check.name, check.status) == ("labels", status)
    assert detail in check.detail


def test_each_output_has_its_own_names():
    def model(*colours):
        lists = (
            LabelList("record", "manifest", NAMES),
            LabelList("file", "colours.txt", colours, "colour"),
            LabelList("file", "animals.txt", NAMES, "animal"),
        )
        return Statements("model", labels=lists)

    assert next(meaning.checks(model("red", "blue"), model("red", "blue"))).status == "pass"
    assert next(meaning.checks(model("red", "blue"), model("blue", "red"))).failed


def preprocessing_check(expected, actual, dtype="FP32", shape=(3, 32, 32)):
    spec = TensorSpec("x", dtype, shape)
    models = (("pt", expected), ("trt", actual))
    return list(meaning.checks(*(Statements(n, spec, Preprocessing(**f)) for n, f in models)))[1]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (HALF, {"mean": (0.5,) * 3, "std": (0.5,) * 3}),
        (IMAGENET, {key: tuple(np.float32(each).tolist()) for key, each in IMAGENET.items()}),
        ({"mean": (0.48145466,), "std": (0.26862954,)}, {"mean": (0.481,), "std": (0.269,)}),
        (HALF, {**HALF, "interpolation": "bilinear"}),
        (HALF, {**HALF, "resize": (32, 32)}),
        (HALF, {**HALF, "resize": (32,)}),
        (HALF, {**HALF, "resize": (32, 32), "crop": (32,)}),
        ({"resize": (40,)}, {"resize": (40,), "crop": (32, 32)}),
        ({"resize": (40,), **HALF}, {"resize": (40,)}),
    ],
)
def test_the_same_preprocessing_written_differently_passes(expected, actual):
    assert preprocessing_check(expected, actual).status == "pass"
    assert preprocessing_check(actual, expected).status == "pass"


@pytest.mark.parametrize(
    ("expected", "actual", "detail"),
    [
        (IMAGENET, HALF, "mean is 0.5 for trt, and 0.485,0.456,0.406 for pt; std is 0.5"),
        (IMAGENET, {**IMAGENET, "mean": IMAGENET["mean"][::-1]}, "the other's --mean"),
        (HALF, {**HALF, "std": (0.51,)}, "the other's --std"),
        (HALF, {**HALF, "resize": (40,)}, "resize is 40 for trt, and not set for pt. "),
        ({"resize": (40,)}, {"resize": (40, 40)}, "resize is 40,40"),
        ({"resize": (40,)}, {"resize": (40,), "crop": (36,)}, "crop is 36,36 for trt, and 32,32"),
        (HALF, {**HALF, "crop": (28,)}, "crop is 28,28"),
        (HALF, {**HALF, "interpolation": "bicubic"}, "bicubic for trt, and bilinear for pt"),
    ],
)
def test_other_preprocessing_fails(expected, actual, detail):
    check = preprocessing_check(expected, actual)
    assert check.failed and detail in check.detail
    assert preprocessing_check(actual, expected).failed


def test_preprocessing_that_is_not_stated_or_not_used_is_no_conflict():
    assert preprocessing_check(IMAGENET, {}).status == "not applicable"
    assert preprocessing_check(IMAGENET, HALF, dtype="UINT8").status == "pass"


def test_a_resize_matters_to_a_model_of_any_size():
    assert preprocessing_check(HALF, {**HALF, "resize": (32,)}, shape=(3, -1, -1)).failed


def publish(repo, name, labels=NAMES, limit=4):
    model = constant_model(1)
    convert.trace(model, input_shape="4", max_batch_size=limit, labels=labels, name=name, repo=repo)


def compared(reference, candidate, location, **options):
    options = DataOptions(limit=8, **options)
    report = validate.compare(reference, candidate, data_options=options, location=location)
    (result,) = report.candidates
    return result, next(check for check in result.checks if check.name == "labels")


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    repo = tmp_path_factory.mktemp("labelled")
    for name in ("pt", "edited", "emptied"):
        publish(repo, name)
    publish(repo, "windows", limit=0)
    publish(repo, "reversed", NAMES[::-1])
    publish(repo, "plain", None)
    (repo / "edited/1/labels.txt").write_text("\n".join(NAMES[::-1]))
    (repo / "emptied/1/labels.txt").write_text("")
    (repo / "windows/1/labels.txt").write_bytes("\r\n".join([*NAMES, "", ""]).encode("utf-8-sig"))
    for name, names in (("by-hand", NAMES), ("short", NAMES[:3])):
        text = config(outputs="y:FP32:-1", batch=4)
        text = text.replace('name: "y"', 'name: "y" label_filename: "names.txt"')
        (put(repo, name, constant_model(1), text) / "names.txt").write_text("\n".join(names))
    return repo


VERDICTS = {
    "windows": "pass",
    "by-hand": "pass",
    "plain": "not applicable",
    "reversed": "fail",
    "edited": "fail",
    "short": "fail",
}
SERVED = ("windows", "plain", "edited", "short")


@pytest.mark.parametrize(("name", "status"), [*VERDICTS.items(), ("emptied", "fail")])
def test_labels_on_disk(labelled, name, status):
    for pair in (("pt", name), (name, "pt")):
        result, check = compared(*pair, Location(labelled, "local"))
        assert check.status == status
        assert failed(result) <= {"labels"}


def test_an_edited_file_is_named_even_if_the_other_model_has_no_labels(labelled):
    _, check = compared("plain", "edited", Location(labelled, "local"))
    assert check.failed and str(labelled / "edited/1/labels.txt") in check.detail
    assert "the manifest of edited:1" in check.detail and "Restore the file" in check.detail


@pytest.mark.parametrize("content", [None, bytes(range(256))], ids=["missing", "binary"])
def test_a_label_file_that_cannot_be_read_is_mentioned(labelled, tmp_path, content):
    file = shutil.copytree(labelled / "pt", tmp_path / "pt") / "1" / "labels.txt"
    file.unlink()
    if content:
        file.write_bytes(content)
    _, check = compared("pt", "pt", Location(tmp_path, "local"))
    assert check.status == "pass" and f"{file} could not be read" in check.detail


def test_a_golden_file_states_what_the_model_did_and_not_the_options(repo, shapes, tmp_path):
    file, local = tmp_path / "pt.golden", Location(repo, "local")
    options = DataOptions(8, Preprocessing(**IMAGENET, resize=(40,)), labels=list("abcdef"))
    validate.record("pt", output=file, data=shapes.data, data_options=options, location=local)
    steps = Preprocessing(**IMAGENET)
    labels = shapes.classes[::-1]
    convert.trace(shapes.model, name="other", labels=labels, preprocessing=steps, repo=repo)
    same, other = validate.compare(file, ["one", "other"], location=local).candidates
    assert (failed(same), failed(other)) == (set(), {"labels", "preprocessing"})


@pytest.fixture(scope="module")
def serving(real_server, labelled):
    with EmbeddedServer(labelled, models=["pt", *SERVED], grpc_port=0) as server:
        yield server


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_the_labels_that_a_server_gives_with_no_local_files(serving, tmp_path, protocol):
    location = Location(tmp_path, server=Endpoint(getattr(serving, protocol)))
    checks = {name: compared("pt", name, location)[1] for name in SERVED}
    assert [check.status for check in checks.values()] == [VERDICTS[name] for name in SERVED]
    assert "class 0 is 'a:b' in edited:1 as served" in checks["edited"].detail


def test_a_server_that_gives_other_labels_than_the_local_copy(serving, labelled, tmp_path):
    shutil.copytree(labelled / "edited", tmp_path / "edited")
    shutil.copy(labelled / "pt/1/labels.txt", tmp_path / "edited/1")
    _, check = compared("plain", "edited", Location(tmp_path, server=Endpoint(serving.url)))
    assert check.failed and "on the server" in check.detail


@contextmanager
def on_classification(server, repo, fault):
    """Yield a location whose replies with class names go through `fault`, and their paths."""
    paths = []

    def intercept(request):
        if request.inference and b'"BYTES"' in request.content:
            paths.append(request.path)
            return fault(request)
        return False

    with proxy(server.url, intercept) as url:
        yield Location(repo, server=Endpoint(url)), paths


def test_only_a_model_with_a_label_file_is_asked_and_only_once(serving, tmp_path):
    with on_classification(serving, tmp_path, lambda _: False) as (location, paths):
        validate.compare("pt", ["plain", "windows"], data_options=DataOptions(8), location=location)
    assert [path.split("/")[3] for path in paths] == ["pt", "windows"]


def reply(*outputs):
    return lambda request: request.send(200, json.dumps({"outputs": outputs}).encode())


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.send(400, b'{"error": "unknown parameter"}'),
        lambda request: request.send(403, b""),
        lambda request: request.send(500, b""),
        lambda request: request.hang_up(),
        reply(),
        reply({"name": "output__0", "datatype": "FP32", "shape": [1, 1], "data": [1.0]}),
        reply({"name": "output__0", "datatype": "BYTES", "shape": [1, 1], "data": ["1.0:3:x"]}),
    ],
)
def test_a_server_without_the_extension_still_gets_a_verdict(serving, tmp_path, fault):
    with on_classification(serving, tmp_path, fault) as (location, paths):
        result, check = compared("pt", "windows", location)
    assert (result.verdict, check.status, len(paths)) == ("pass", "not applicable", 2)
    assert "the server did not give the labels of windows:1" in check.detail
