"""Speech models from the hub, from `convert trace` to a served verdict on a folder of WAVs."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from triton_parity.core.datasets.readers import open_data
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.serve import EmbeddedServer
from triton_parity.validate import DataOptions
from triton_parity.validate.model_data import data_spec_for

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to make the clips"),
]

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
SENTENCES = ("she walked to the market in the morning", "we need more time to finish the work")


@pytest.fixture
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clips").mkdir()
    paths = [tmp_path / "clips" / f"{number}.wav" for number in range(len(SENTENCES))]
    for path, sentence in zip(paths, SENTENCES, strict=True):
        speak = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", sentence]
        path.write_bytes(subprocess.run(speak, check=True, capture_output=True).stdout)
    return paths


def publish(cli, *source):
    """Publish `pt`, `fp16`, and `noisy`, which has 1% noise on its weights."""
    for words in (("trace", *source, "--no-export"), ("fp16",)):
        done = cli("convert", *words, "--repo", "models")
        assert done.code == 0, done.err
        assert "random weights" not in done.err.lower()
    original = Repository("models").get("pt")
    noisy = original.folder.parent.with_name("noisy")
    (noisy / "1").mkdir(parents=True)
    config = (original.folder.parent / "config.pbtxt").read_text()
    (noisy / "config.pbtxt").write_text(config.replace('name: "pt"', 'name: "noisy"'))
    model = torch.jit.load(original.folder / "model.pt")
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + 0.01 * torch.randn_like(weight)
    model.save(noisy / "1" / "model.pt")


def compare(cli, url, report):
    where = ("--url", url, "--repo", "models", "--json", report)
    done = cli("validate", "compare", "pt", "fp16", "noisy", "--data", "clips", *where)
    assert done.code == 1, done.err
    sound, faulty = json.loads(report.read_text())["candidates"]
    assert (sound["verdict"], faulty["verdict"]) == ("pass", "fail"), done.out
    assert "typical-error" in {
        each["name"] for each in faulty["checks"] if each["status"] == "fail"
    }


def inputs_as_the_library_makes_them(name, clips):
    data_spec = data_spec_for([open_runner(Repository("models").get("pt"))], DataOptions())
    found = [batch.inputs for batch in open_data("clips", data_spec).batches(1)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    for inputs, path in zip(found, clips, strict=True):
        sound = soxr.resample(*soundfile.read(path, dtype="float32"), 16_000)
        expected = extractor(sound, sampling_rate=16_000, return_tensors="np")
        assert inputs.keys() == expected.keys()
        for key, array in inputs.items():
            np.testing.assert_allclose(array, expected[key], atol=1e-5)
    return found


def test_wav2vec2(cli, real_server, clips, tmp_path):
    publish(cli, f"hf:{WAV2VEC2}")
    inputs_as_the_library_makes_them(WAV2VEC2, clips)
    with EmbeddedServer("models") as server:
        compare(cli, server.url, tmp_path / "report.json")
        for model in ("pt", "fp16"):
            done = cli(
                "validate", "predict", model, clips[0], "--url", server.url, "--repo", "models"
            )
            assert SENTENCES[0].upper() in done.out, done.err


def test_whispers_encoder(cli, real_server, clips, tmp_path):
    publish(cli, f"hf:{WHISPER}", "--submodule", "encoder")
    samples = inputs_as_the_library_makes_them(WHISPER, clips)
    with EmbeddedServer("models") as server:
        compare(cli, server.url, tmp_path / "report.json")

    # The frames that FP16 moves far leave the decoder's transcript as it was.
    whole = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    encoder = open_runner(Repository("models").get("fp16"))
    for inputs, sentence in zip(samples, SENTENCES, strict=True):
        hidden = torch.tensor(encoder.run(inputs)["last_hidden_state"])
        tokens = whole.generate(encoder_outputs=BaseModelOutput(hidden), language="en")
        assert tokenizer.decode(tokens[0], skip_special_tokens=True).strip(" .").lower() == sentence
