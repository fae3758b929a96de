"""`validate predict` and text ensembles on hub models, held against transformers' pipelines."""

import json
import subprocess

import numpy as np
import pytest
import tritonclient.http as triton
from helpers import program
from PIL import Image
from tritonclient.utils import InferenceServerException

from triton_parity.serve import EmbeddedServer

pytestmark = pytest.mark.acceptance

SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CTC = "facebook/wav2vec2-base-960h"
DETR = "facebook/detr-resnet-50"


@pytest.fixture
def run(cli, tmp_path):
    """Run a command on this test's repository, and require it to succeed."""

    def succeed(*words):
        done = cli(*words, "--repo", tmp_path / "models")
        assert done.code == 0, done.out + done.err
        return done

    return succeed


@pytest.fixture
def predict(run, tmp_path):
    def as_json(*words):
        run("validate", "predict", *words, "--json", tmp_path / "prediction.json")
        return json.loads((tmp_path / "prediction.json").read_text())

    return as_json


def trace(run, model, *options):
    run("convert", "trace", f"hf:{model}", "--no-export", "--max-batch-size", 3, *options)


def short(highest_id):
    """Return the options for texts of up to 48 tokens, which take less time to audit."""
    ranges = {"input_ids": highest_id, "attention_mask": 1}
    return [f"--input-shape={name}=1..48:int64:0..{most}" for name, most in ranges.items()]


def pipeline(task, model, **options):
    import transformers

    return transformers.pipeline(task, model, device="cpu", **options)


def send(server, name, **columns):
    inputs = [
        triton.InferInput(key, [len(texts), 1], "BYTES").set_data_from_numpy(
            np.array(texts, object)[:, None]
        )
        for key, texts in columns.items()
    ]
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        return client.infer(name, inputs)


def test_a_classifier_and_its_ensemble(real_server, run, predict, tmp_path):
    texts = ["A gorgeous, witty and moving film.", "Dull 😴, naïve, 无聊.", "So very bad. " * 200]
    expected = pipeline("text-classification", SST)(texts, truncation=True, max_length=48)
    trace(run, SST, *short(30521))
    run("deploy", "ensemble", "pt")
    assert "0 error(s), 0 warning(s)" in run("validate", "lint").out
    with EmbeddedServer(tmp_path / "models", models=["classify"]) as server:
        for bad, message in (
            (b"caf\xe9", r"text\[1\] is not UTF-8"),
            (b"a " * 60_000, r"text\[1\] has 120000 characters"),
        ):
            with pytest.raises(InferenceServerException, match=message):
                send(server, "classify", text=[b"Fine.", bad])
        reply = send(server, "classify", text=[text.encode() for text in texts])
        assert reply.as_numpy("labels")[:, 0].tolist() == [b"POSITIVE", b"NEGATIVE", b"NEGATIVE"]
        scores = [each["score"] for each in expected]
        assert reply.as_numpy("scores")[:, 0] == pytest.approx(scores, abs=1e-5)
        assert reply.as_numpy("truncated")[:, 0].tolist() == [False, False, True]
        for model in ("pt", "classify"):
            done = run("validate", "predict", model, "--text", texts[0], "--url", server.url)
            assert done.out.splitlines()[2].split() == ["POSITIVE", f"{scores[0]:.2%}"]
            cut = predict(model, "--text", texts[2], "--url", server.url)
            assert "was cut" in cut["notes"][0]
            assert cut["guesses"][0]["probability"] == pytest.approx(scores[2], abs=1e-5)


def test_a_tagger_and_its_ensemble(real_server, run, predict, tmp_path):
    texts = ["😀 Wolfgang Schäuble flew from New York to Ouagadougou for Siemens AG.", "It rains."]
    found = pipeline("token-classification", NER, aggregation_strategy="first")(texts[0])
    expected = [
        {
            "text": texts[0][each["start"] : each["end"]],
            "label": each["entity_group"],
            "probability": pytest.approx(each["score"], abs=1e-4),
            "start": each["start"],
            "end": each["end"],
        }
        for each in found
    ]
    assert len(expected) == 4
    trace(run, NER, *short(28995))
    run("deploy", "ensemble", "pt", "--name", "tag")
    with EmbeddedServer(tmp_path / "models", models=["tag"]) as server:
        tags = send(server, "tag", text=[text.encode() for text in texts]).as_numpy("tags")
        assert [json.loads(each) for each in tags.flat] == [expected, []]
        for model in ("pt", "tag"):
            assert predict(model, "--text", texts[0], "--url", server.url)["tags"] == expected


def test_a_reranker_an_embedder_and_their_ensembles(real_server, run, predict, tmp_path):
    import sentence_transformers

    pair = ("Who wrote Hamlet?", "Hamlet is a tragedy by William Shakespeare.")
    score = sentence_transformers.CrossEncoder(RERANKER, device="cpu").predict([pair])
    embedding = sentence_transformers.SentenceTransformer(EMBEDDER, device="cpu").encode(pair[1])
    trace(run, RERANKER, "--name", "reranker")
    run("convert", "trace", f"hf:{EMBEDDER}", "--no-export", "--max-batch-size", 0)
    run("deploy", "ensemble", "reranker", "--name", "rerank")
    run("deploy", "ensemble", "pt", "--name", "embed")
    assert "0 error(s)" in run("validate", "lint", "--no-run").out
    with EmbeddedServer(tmp_path / "models", models=["rerank", "embed"]) as server:
        for model in ("reranker", "rerank"):
            values = predict(model, "--text", pair[0], "--text", pair[1], "--url", server.url)
            assert values["values"] == {"logits": pytest.approx(score, abs=1e-4)}
        for model in ("pt", "embed"):
            values = predict(model, "--text", pair[1], "--url", server.url)
            assert values["values"] == {"sentence_embedding": pytest.approx(embedding, abs=1e-5)}


def test_a_transcript(real_server, run, tmp_path):
    import soundfile
    import soxr

    clip = tmp_path / "clip.wav"
    subprocess.run([program("espeak-ng"), "-s", "130", "-w", clip, "One two three."], check=True)
    sound, rate = soundfile.read(clip, dtype="float32")
    expected = pipeline("automatic-speech-recognition", CTC)(soxr.resample(sound, rate, 16000))
    trace(run, CTC, "--input-shape", "input_values=8000..40000")
    done = run("validate", "predict", "pt", clip, "--start-server")
    assert done.out.strip() == expected["text"] != ""


def test_boxes(real_server, run, predict, tmp_path):
    import skimage.data

    image = Image.fromarray(skimage.data.coffee())
    image.save(tmp_path / "coffee.png")
    detector = pipeline("object-detection", DETR)
    detector.image_processor.size = {"height": 256, "width": 320}
    expected = sorted(detector(image, threshold=0.5), key=lambda each: -each["score"])
    trace(run, DETR, "--input-shape", "3,256,320")
    boxes = predict("pt", tmp_path / "coffee.png", "--top", len(expected), "--start-server")[
        "boxes"
    ]
    assert [box["label"] for box in boxes] == [each["label"] for each in expected]
    assert "cup" in [box["label"] for box in boxes]
    for box, each in zip(boxes, expected, strict=True):
        assert box["score"] == pytest.approx(each["score"], abs=1e-3)
        # The pipeline rounds corners down, and lets them reach over the edge.
        corners = np.clip(list(each["box"].values()), 0, image.size * 2)
        assert box["corners"] == pytest.approx(corners, abs=1.01)
