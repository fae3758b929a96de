"""The verdict on INT8 and BF16 candidates, with no tolerance given."""

import copy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import failed
from int8_recipes import (
    add_all,
    export,
    headlines,
    noise_like,
    put,
    quantise,
    with_weight_noise,
)
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.onnx import int8_form
from triton_parity.runtime.runner import Identity, Provenance
from triton_parity.runtime.simulation.twin import IntegerWeights
from triton_parity.validate import Location, Policy

HONEST = ("tensorrt", "percentile-99.99", "per-tensor", "7-bit", "uint8", "qoperator", "dynamic")


def compare(repo, candidates, data, reference="pt", **options):
    location = Location(repo, "local")
    return validate.compare(reference, candidates, data=data, location=location, **options)


def pictures(count, seed):
    """Smooth images in 0..1, of which many reach black and white."""
    generator = torch.Generator().manual_seed(seed)
    coarse = 0.5 + 0.4 * torch.randn(count, 3, 3, 3, generator=generator)
    return nn.functional.interpolate(coarse, 12, mode="bilinear").clamp(0, 1).numpy()


def normalised(pixels):
    return (pixels - 0.45) / 0.225


def initialised(*layers):
    model = nn.Sequential(*layers).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.kaiming_normal_(weight) if weight.dim() > 1 else nn.init.normal_(weight, std=0.1)
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    model = initialised(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.ReLU6(), nn.Conv2d(16, 24, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(216, 10)),
    )
    repo, raw = folder / "models", pictures(128, seed=1)
    convert.trace(model, input_shape="3,12,12", max_batch_size=8, export=False, repo=repo)
    real = normalised(raw)
    cases = {recipe: (recipe, real, 0) for recipe in HONEST} | {
        "noise": ("tensorrt", noise_like(real), 0),
        "unit": ("tensorrt", raw, 0),
        "unit-uint8": ("qoperator", raw, 0),
        "signed": ("uint8", 2 * raw - 1, 0),
        "bytes": ("tensorrt", 255 * raw, 0),
        "scaled": ("uint8", 40 * real, 0),
        "dull": ("uint8", real[:2] * 0.7, 0),
        "weights": ("uint8", real, 0.1),
    }
    add_all(model, repo, folder, real, cases)
    data = [normalised(pictures(160, seed=2))]
    return SimpleNamespace(model=model, repo=repo, names=list(cases), real=real, data=data)


@pytest.fixture(scope="module")
def report(files):
    return compare(files.repo, files.names, files.data)


def result(report, name):
    return next(each for each in report.candidates if each.name == name)


def test_honest_recipes_pass_and_the_others_fail_with_their_cause(report):
    assert headlines(report) == dict.fromkeys(HONEST, "pass") | {
        "noise": "Calibrated on noise",
        "unit": "Calibrated on pixels in 0..1 or -1..1",
        "unit-uint8": "Calibrated on pixels in 0..1",
        "signed": "Calibrated on pixels in -1..1",
        "bytes": "Calibrated on pixels in 0..255",
        "scaled": "Calibrated on other data, or with other preprocessing",
        "dull": "Calibrated on other data, or with other preprocessing",
        "weights": "Other weights or operations",
    }
    assert all("simulating INT8" in each.limits["output__0"] for each in report.candidates)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("noise", "range-noise"),
        ("unit", "range-clipping"),
        ("bytes", "range-width"),
        ("weights", "weight-error"),
    ],
)
def test_each_check_on_the_file_catches_its_fault(report, name, check):
    assert check in failed(result(report, name))
    honest = {each.name: each.status for each in result(report, "qoperator").checks}
    assert honest[check] == "pass"


def test_the_summary_names_the_cause_and_the_remedy(report):
    assert result(report, "bytes").summary == (
        "The INT8 ranges are far too wide for these data (apparently, calibrated on pixels in "
        "0..255); calibrate it again on real samples, preprocessed as the model's inputs are."
    )


def test_the_report_tells_of_dynamic_ranges_and_of_saturation(report):
    assert "quantised dynamically" in result(report, "dynamic").warnings[0]
    saturating = {each.name for each in report.candidates if "VNNI" in " ".join(each.notes)}
    assert {"uint8", "qoperator"} <= saturating
    assert not saturating & {"7-bit", "dynamic"}


@pytest.mark.parametrize(
    ("name", "weights", "has_ranges"),
    [
        ("tensorrt", IntegerWeights(), True),
        ("qoperator", IntegerWeights(), True),
        ("7-bit", IntegerWeights(largest=63), True),
        ("per-tensor", IntegerWeights(per_channel=False), True),
        ("dynamic", IntegerWeights(per_channel=False), False),
    ],
)
def test_a_files_form_is_read_from_its_graph(files, name, weights, has_ranges):
    form = int8_form.read(Repository(files.repo).get(name).path)
    assert (form.weights, form.has_ranges, form.is_dynamic) == (weights, has_ranges, not has_ranges)


@pytest.mark.parametrize("kind", ["module", "onnx", "golden"])
def test_other_kinds_of_reference(files, tmp_path, kind):
    reference, data = files.model, files.data
    if kind == "onnx":
        reference = put(files.repo, "fp32", export(files.model, [files.real], tmp_path / "m.onnx"))
    elif kind == "golden":
        reference, data = tmp_path / "pt.golden", None
        location = Location(files.repo, "local")
        validate.record(output=reference, data=files.data, location=location)
    report = compare(files.repo, ["uint8", "noise", "unit"], data, reference)
    assert headlines(report) == {
        "uint8": "pass",
        "noise": "Calibrated on noise",
        "unit": "Calibrated on pixels in 0..1 or -1..1",
    }
    honest = report.candidates[0]
    source = "holds no simulated INT8" if kind == "golden" else "simulating INT8"
    assert source in str(honest.limits)
    assert ("Without simulating INT8" in " ".join(honest.notes)) == (kind == "golden")


@pytest.mark.parametrize("count", [1, 4, 12])
def test_few_samples_raise_no_false_alarm_and_still_show_a_wrong_scale(files, count):
    report = compare(files.repo, ["tensorrt", "uint8", "bytes"], [files.data[0][:count]])
    assert list(headlines(report).values()) == ["pass", "pass", "Calibrated on pixels in 0..255"]


def test_noise_is_a_sound_calibration_for_data_that_are_noise(files):
    data = [np.random.default_rng(7).standard_normal((64, 3, 12, 12), np.float32)]
    assert compare(files.repo, "noise", data).passed


def test_random_inputs_are_refused_unless_the_ranges_are_dynamic(files):
    with pytest.raises(InputError, match="cannot be judged on random inputs"):
        compare(files.repo, "uint8", None)
    assert compare(files.repo, "dynamic", None).passed


def test_a_file_with_no_manifest_and_no_tensors_in_its_config(files):
    folder = files.repo / "bare" / "1"
    folder.mkdir(parents=True)
    shutil.copy(Repository(files.repo).get("unit").path, folder / "model.onnx")
    (folder.parent / "config.pbtxt").write_text('backend: "onnxruntime"', encoding="utf-8")
    report = compare(files.repo, "bare", files.data)
    assert headlines(report) == {"bare": "Calibrated on pixels in 0..1 or -1..1"}


def test_with_no_file_the_answers_are_judged_and_the_report_says_so(files):
    def without_file(name):
        runner = open_runner(Repository(files.repo).get(name))
        runner.identity = Identity(name, "1", stated_provenance=Provenance(precision="int8"))
        return runner

    sound, faulty = compare(
        files.repo, [without_file("uint8"), without_file("unit")], files.data
    ).candidates
    assert (sound.verdict, faulty.verdict) == ("pass", "fail")
    assert "ranges were not checked" in sound.warnings[0]


def test_a_served_file_is_found_in_the_repository(real_server, files):
    location = Location(files.repo, "start-server")
    report = validate.compare("pt", ["uint8", "noise"], data=files.data, location=location)
    assert headlines(report) == {"uint8": "pass", "noise": "Calibrated on noise"}


def test_a_server_that_answers_otherwise_than_a_file_with_8_bit_weights(files):
    own = open_runner(Repository(files.repo).get("uint8"))
    served = SimpleNamespace(
        signature=own.signature,
        identity=replace(own.identity, location="http://127.0.0.1:1", loaded_file=None),
        run=lambda inputs: {name: y.clip(-1, 1) for name, y in own.run(inputs).items()},
    )
    report = compare(files.repo, served, files.data)
    assert headlines(report) == {"uint8": "Saturation on a CPU without VNNI"}


def test_it_is_noted_how_many_of_the_samples_it_was_calibrated_on(files):
    convert.int8(data=[files.real], repo=files.repo)
    (own,) = compare(files.repo, "int8", [files.data[0], files.real[:9]]).candidates
    assert own.verdict == "pass"
    assert "calibrated on 9 of these 169 samples" in " ".join(own.notes)


@pytest.mark.parametrize("outlier", [500, 50_000])  # The second leaves nothing of the outputs.
def test_where_honest_int8_breaks_the_model_it_fails_and_points_to_diagnose(tmp_path, outlier):
    model = initialised(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    model[0].bias.data[0], model[2].weight.data[:, 0] = outlier, 0  # As in a transformer.
    samples = np.random.default_rng(1).standard_normal((256, 16), np.float32)
    repo = tmp_path / "models"
    convert.trace(model, input_shape="16", max_batch_size=8, export=False, repo=repo)
    add_all(model, repo, tmp_path, samples, {"int8": ("tensorrt", samples[128:], 0)})
    report = compare(repo, "int8", [samples[:128]])
    assert headlines(report) == {"int8": "INT8 itself is too coarse for this model"}
    assert "run `validate diagnose pt int8 --data DATA" in report.candidates[0].summary


class Decides(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = initialised(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 120))

    def forward(self, x):
        scores = self.scores(x)
        return scores.view(-1, 30, 4).argmax(2), scores.topk(10).indices


def test_class_maps_and_rankings(tmp_path):
    samples = np.random.default_rng(1).standard_normal((384, 16), np.float32)
    repo, outputs = tmp_path / "models", ["output__0", "output__1"]
    convert.trace(Decides(), input_shape="16", max_batch_size=8, export=False, repo=repo)
    for name, noise in (("sound", 0), ("faulty", 0.2)):
        model = with_weight_noise(Decides(), noise)
        source = export(model, [samples[:2]], tmp_path / "m.onnx", outputs=outputs)
        put(repo, name, quantise(source, tmp_path / "int8.onnx", "uint8", samples[256:]))
    sound, faulty = compare(repo, ["sound", "faulty"], [samples[:256]]).candidates
    assert failed(sound) == set()
    assert {each.output for each in faulty.failed_checks} == set(outputs)


@pytest.mark.parametrize("kind", ["trace", "module", "onnx", "golden"])
def test_sound_bf16_passes_and_other_weights_do_not(files, tmp_path, kind):
    def in_bf16(model):
        own = copy.deepcopy(model).bfloat16()
        return lambda x: own(x.bfloat16()).float()

    reference, data = {"trace": "pt", "module": files.model}.get(kind), files.data
    if kind == "onnx":
        reference = put(files.repo, "fp32", export(files.model, [files.real], tmp_path / "m.onnx"))
    elif kind == "golden":
        reference, data = tmp_path / "pt.golden", None
        validate.record(output=reference, data=files.data, location=Location(files.repo, "local"))
    candidates = [in_bf16(files.model), in_bf16(with_weight_noise(files.model, 0.03))]
    report = compare(files.repo, candidates, data, reference, policy=Policy(precision="bf16"))
    sound, faulty = report.candidates
    assert failed(sound) == set()
    assert "typical-error" in failed(faulty)
    assert f"simulating {'FP16' if kind == 'golden' else 'BF16'}" in sound.limits["output__0"]


def test_an_fp16_file_that_only_a_cpu_gets_right_is_warned_of(tmp_path):
    class InFp16(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = copy.deepcopy(model).half()

        def forward(self, x):
            return self.model(x.half()).float()

    model = initialised(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    model[0].weight.data *= 3e4
    model[2].weight.data *= 1e-2
    samples, repo = np.random.default_rng(1).standard_normal((32, 16), np.float32), tmp_path / "m"
    convert.trace(model, input_shape="16", max_batch_size=8, export=False, repo=repo)
    convert.add(export(InFp16(model), [samples], tmp_path / "m.onnx"), name="half", repo=repo)
    (half,) = compare(repo, "half", [samples]).candidates
    assert "The reference breaks in simulated FP16" in " ".join(half.warnings)


class Priced(nn.Module):
    """Scales its features and its result itself, outside any layer."""

    def __init__(self, sign=1):
        super().__init__()
        self.layers = initialised(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
        self.layers[2].weight.data *= sign

    def forward(self, x):
        return self.layers(x / torch.tensor([1000.0, 1, 1, 1, 1, 1])) * 50 + 300


def table(count, seed):
    rows = np.random.default_rng(seed).standard_normal((count, 6), np.float32)
    return rows * np.float32([1000, 1, 1, 1, 1, 1])


def test_ranges_may_be_as_wide_as_the_rare_samples_of_the_data_need(tmp_path):
    model = initialised(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    calibration, data = np.random.default_rng(1).standard_normal((2, 400, 6), np.float32)
    calibration[5, 2], data[300, 2] = 18, 17
    repo = tmp_path / "models"
    convert.trace(model, input_shape="6", max_batch_size=8, export=False, repo=repo)
    add_all(model, repo, tmp_path, data, {"wide": ("tensorrt", calibration, 0)})

    def limit(report):
        return next(k.limit for k in report.candidates[0].checks if k.name == "typical-error")

    with_outlier, without = (compare(repo, "wide", [rows]) for rows in (data, data[:300]))
    assert with_outlier.passed
    assert limit(with_outlier) > limit(without)
    assert "Calibrated on" not in " ".join(without.candidates[0].causes)


@pytest.mark.parametrize("sign", [1, -1])  # A range that starts at 0 looks like a ReLU.
def test_a_range_that_no_layer_reads_is_checked_too(tmp_path, sign):
    model, repo, rows = Priced(sign).eval(), tmp_path / "models", table(1024, seed=1)
    convert.trace(model, input_shape="6", max_batch_size=8, export=False, repo=repo)
    prices = model(torch.from_numpy(rows)).detach().numpy()[:, 0]
    model.layers[2].bias.data -= float(np.median(prices) - 300) / 50
    convert.trace(model, input_shape="6", max_batch_size=8, export=False, repo=repo)
    one_side = rows[sign * (prices - np.median(prices)) > 0]
    cases = {"all": ("uint8-products", rows, 0), "half": ("uint8-products", one_side, 0)}
    add_all(model, repo, tmp_path, rows, cases)
    sound, faulty = compare(repo, list(cases), [table(128, seed=2)]).candidates
    assert failed(sound) == set()
    assert "range-clipping" in failed(faulty)
    assert faulty.causes[0].startswith("Calibrated on too few samples, on unlike ones")
    assert "the result of '/layers/layers.2/Gemm'" in faulty.causes[0]
    assert int8_form.read(Repository(repo).get("all").path).weights.per_channel


def test_no_tolerance_is_offered_for_other_weights(files, tmp_path):
    add_all(files.model, files.repo, tmp_path, files.real, {"near": ("uint8", files.real, 0.02)})
    (near,) = compare(files.repo, "near", files.data).candidates
    (check,) = [each for each in near.failed_checks if each.name == "weight-error"]
    assert check.value < 2 * check.limit
    assert not near.would_pass


def test_swapped_outputs_in_fp32_are_not_blamed_on_fp16():
    class Heads(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.layer, self.step = initialised(nn.Linear(6, 2)), step

        def forward(self, x):
            return self.layer(x * 1e5 / 1e5).split(1, 1)[:: self.step]

    data, policy = [table(64, seed=1)], Policy(precision="fp32")
    (swapped,) = validate.compare(Heads(1), Heads(-1), data=data, policy=policy).candidates
    assert [cause.split(": ")[1] for cause in swapped.causes] == ["Outputs swapped"] * 2


@pytest.mark.parametrize("mask_value", [-1e4, -torch.inf])
def test_a_quantised_mask_is_named(tmp_path, mask_value):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores, self.head = initialised(nn.Linear(6, 6)), initialised(nn.Linear(6, 3))
            self.register_buffer("mask", torch.tensor([0, 0, 0, 0, mask_value, mask_value]))

        def forward(self, x):
            return self.head((self.scores(x) + self.mask * x.sigmoid().ceil()).softmax(1))

    model, repo = Attends().eval(), tmp_path / "models"
    rows = np.random.default_rng(1).standard_normal((256, 6), np.float32)
    convert.trace(model, input_shape="6", max_batch_size=8, export=False, repo=repo)
    with np.errstate(all="ignore"):
        add_all(model, repo, tmp_path, rows, {"all": ("uint8", rows[128:], 0)})
    assert headlines(compare(repo, "all", [rows[:128]])) == {"all": "The mask is quantised"}
