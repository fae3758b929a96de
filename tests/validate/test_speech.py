"""Tiny speech models through each command, on a folder of clips."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import failed
from speech_models import RATE, save_wav2vec2, tone, write
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError, Preprocessing, tasks
from triton_parity.validate import DataOptions, Location, Policy
from triton_parity.validate.kinds import sequences


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for n in range(8):
        sound = tone(0.3 + n / 20, 22_050, 200 + 300 * n)
        sound += rng.normal(0, 0.05, len(sound))
        write(folder / ("low", "high")[n // 4] / f"{n}.wav", sound, 22_050)
    return folder


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    source, repo = f"hf:{save_wav2vec2(folder / 'hub')}", folder / "models"
    artifact = convert.trace(source, input_shape="1600..9600", max_batch_size=4, repo=repo)
    convert.fp16(repo=repo)
    return SimpleNamespace(artifact=artifact, repo=repo, local=Location(repo, "local"))


def test_a_recogniser_goes_to_a_verdict_and_a_golden_file(ctc, clips, cli, tmp_path):
    manifest = ctc.artifact.manifest
    assert manifest.task == tasks.SPEECH_RECOGNITION
    assert [spec.name for spec in manifest.signature.outputs] == ["logits", "token_ids"]
    where, golden = ("--local", "--repo", ctc.repo), tmp_path / "pt.golden"
    result = cli("validate", "compare", "pt", "fp16", "--data", clips, *where)
    assert result.code == 0, result.out
    assert "1 of 8 clips was cut to 0.6 s" in result.out
    assert cli("validate", "record", "pt", "--data", clips, "-o", golden, *where).code == 0
    report = tmp_path / "report.json"
    assert cli("validate", "compare", golden, "fp16", "--json", report, *where).code == 0
    assert json.loads(report.read_text())["samples"] == 8
    assert validate.diagnose(data=clips, repo=ctc.repo).keep_fp32 == ()


@pytest.mark.parametrize(
    ("head", "masked", "inputs", "task"),
    [
        ("ForCTC", False, ["input_values FP32 [1600..320000]"], tasks.SPEECH_RECOGNITION),
        (
            "ForSequenceClassification",
            True,
            ["input_values FP32 [1600..320000]", "attention_mask INT64 [1600..320000]"],
            tasks.AUDIO_CLASSIFICATION,
        ),
    ],
)
def test_a_hub_model_states_its_inputs(tmp_path, head, masked, inputs, task):
    from triton_parity.runtime.sources import load

    source = load.Source(f"hf:{save_wav2vec2(tmp_path, head, masked=masked)}")
    with load.open_model(source) as loaded:
        assert (list(map(str, loaded.inputs)), loaded.task) == (inputs, task)


class Pitch(nn.Module):
    """Tells high tones from low ones. `leak` mixes in the mean of the batch."""

    def __init__(self, leak=0.0):
        super().__init__()
        self.leak = leak

    def forward(self, wave):
        change = (wave[:, 1:] - wave[:, :-1]).abs().mean(1) / wave.abs().mean(1).clamp(min=1e-3)
        change = change + self.leak * (change.mean() - change)
        return torch.stack([0.56 - change, change - 0.56], 1) * 10


def test_a_model_of_ones_own_keeps_its_rate(clips, tmp_path):
    repo, options = tmp_path / "m", {"input_shape": "1600..16000", "max_batch_size": 4}
    local, steps = Location(repo, "local"), Preprocessing(sample_rate=RATE)
    convert.trace(Pitch(), labels=["low", "high"], repo=repo, **options)
    with pytest.raises(InputError, match="--sample-rate"):
        validate.compare("pt", "pt", data=clips, location=local)
    convert.trace(Pitch(), preprocessing=steps, repo=repo)
    assert convert.trace(Pitch(), repo=repo).manifest.preprocessing == steps

    # No two clips have the same length, so that the data alone would never fill a batch.
    (leaky,) = validate.compare("pt", Pitch(leak=0.2), data=clips, location=local).candidates
    assert failed(leaky) == {"sizes"}
    assert leaky.top1 == 1

    convert.trace(
        Pitch(), name="slow", preprocessing=Preprocessing(sample_rate=8000), repo=repo, **options
    )
    (slow,) = validate.compare("pt", "slow", data=clips, location=local).candidates
    assert failed(slow) == {"preprocessing"}

    paths, given = sorted(clips.rglob("*.wav")), DataOptions(preprocessing=steps)
    assert validate.compare(Pitch(), Pitch(), data=paths, data_options=given).passed


class Frames(nn.Module):
    """Scores for 40 frames. At `touchy` of them, it amplifies the rounding of an unlikely class."""

    def __init__(self, touchy, serves_classes=True):
        super().__init__()
        self.serves_classes = serves_classes
        self.register_buffer("offset", torch.zeros(40, 8))
        self.offset[:touchy, 0] = 2000

    def forward(self, x):
        logits = (x * torch.tensor([1.0] + [3.0] * 7) + self.offset) - self.offset
        logits = logits - torch.tensor([5.0] + [0.0] * 7)
        return {"logits": logits} | ({"ids": logits.argmax(-1)} if self.serves_classes else {})


@pytest.mark.parametrize(
    ("model", "passes"),
    [(Frames(1), True), (Frames(1, serves_classes=False), False), (Frames(20), False)],
)
def test_one_touchy_frame_is_no_failure_where_the_classes_are_counted(tmp_path, model, passes):
    convert.trace(model, input_shape="40,8", repo=tmp_path)
    convert.fp16(repo=tmp_path)
    data = np.random.default_rng(0).normal(size=(16, 40, 8)).astype("f4")
    report = validate.compare("pt", "fp16", data=data, location=Location(tmp_path, "local"))
    assert report.passed == passes


@pytest.mark.parametrize(("count", "error", "largest"), [(2, 0.2, 0), (4, 0.2, 0.2), (1, 0.3, 0.3)])
def test_features_may_move_a_little_at_one_position_in_a_hundred(count, error, largest):
    expected = np.ones((1, 300, 8))
    errors = np.zeros_like(expected)
    errors[0, :count] = error
    vectors = sequences.recognise("last_hidden_state", [{"last_hidden_state": expected}])
    assert sequences.telling_error(vectors, expected, errors, None) == largest
    assert sequences.recognise("forecast", [{"forecast": expected}]) is None


class Features(nn.Module):
    """Amplifies the rounding of one large value, in one frame of 200."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(200, 64))
        self.offset[0, 0] = 2000

    def forward(self, x):
        return {"hidden": (x + self.offset) - self.offset}


def put_in(fault, y):
    if fault == "a frame of zeros":
        y[:, 20] = 0
    elif fault == "two frames swapped":
        y[:, [20, 21]] = y[:, [21, 20]]
    elif fault == "the last hundredth repeated":
        y[:, -2:] = y[:, -3:-2]
    elif fault == "one value a little off":
        y[:, 20, 3] += 0.3  # Less than the touchy frame is.
    elif fault == "an overflow":
        y[:, 20, 3] = torch.inf


@pytest.mark.parametrize(("model", "shape"), [(Frames(1), (40, 8)), (Features(), (200, 64))])
def test_a_touchy_frame_hides_no_fault_in_another(tmp_path, model, shape):
    convert.trace(model, input_shape=shape, repo=tmp_path)
    simulated = torch.jit.load(convert.fp16(repo=tmp_path).folder / "model.pt")
    faults = ["none", "a frame of zeros", "two frames swapped", "the last hundredth repeated"]
    faults += ["one value a little off", "an overflow"]

    def with_fault(fault):
        def run(x):
            outputs = simulated(torch.as_tensor(x))
            put_in(fault, outputs[0] if isinstance(outputs, tuple) else outputs)
            return outputs

        return run

    data = np.random.default_rng(0).normal(size=(4, *shape)).astype("f4")
    where = {"location": Location(tmp_path, "local"), "policy": Policy(precision="fp16")}
    report = validate.compare("pt", list(map(with_fault, faults)), data=data, **where)
    assert [each.verdict for each in report.candidates] == ["pass"] + ["fail"] * 5
