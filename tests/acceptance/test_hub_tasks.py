"""An embedder and a tagger from the hub, from `convert trace` to a served verdict on a .txt."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import tritonclient.http
from helpers import put

from triton_parity.core.repository.store import Repository
from triton_parity.serve import EmbeddedServer

pytestmark = pytest.mark.acceptance

MINILM, NER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
REPO = Repository("model_repository")
TEXTS = [
    sentence.format(person, place)
    for person in ("Angela Merkel", "Wolfgang", "Mr. O'Neill of Siemens", "the new manager")
    for place in ("Berlin", "São Paulo", "the United Nations", "a small office")
    for sentence in ("{} visited {}.", "Last year, after the Olympics, {} wrote to us from {}.")
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")


def run(cli, command):
    done = cli(*command.split())
    assert done.code == 0, done.out + done.err
    assert "random weights" not in done.err.lower()
    return done


def failures(cli, candidates):
    """Return the checks that each candidate fails on the real server, with their outputs."""
    cli(*f"validate compare pt {candidates} --data texts.txt --start-server --json r.json".split())
    judged = json.loads(Path("r.json").read_text())["candidates"]
    return [
        {(k["name"], k["output"]) for k in each["checks"] if k["status"] == "fail"}
        for each in judged
    ]


def as_faulty(script):
    """Serve a changed copy of the traced model as `faulty`, under the same config."""
    text = (REPO.path / "pt" / "config.pbtxt").read_text().replace('name: "pt"', 'name: "faulty"')
    kept = [line for line in text.splitlines() if "label_filename" not in line]
    put(REPO.path, "faulty", script, "\n".join(kept))


class PoolsThePadding(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        hidden, pooler, _ = self.model(input_ids, attention_mask, token_type_ids)
        return hidden, pooler, torch.nn.functional.normalize(hidden.mean(1), dim=1)


def test_minilm_embeds_as_its_library_does(real_server, cli):
    from sentence_transformers import SentenceTransformer

    run(cli, f"convert trace hf:{MINILM} --max-batch-size 2 --no-export")
    run(cli, "convert fp16")
    artifact = REPO.get("pt")
    outputs = ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert [spec.name for spec in artifact.signature.outputs] == outputs
    assert artifact.signature.inputs[0].bounds == ((1, 512),)

    texts = [TEXTS[0], " ".join(TEXTS)]
    tokens = artifact.processor.tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    assert tokens["input_ids"].shape == (2, 256)
    inputs = [
        tritonclient.http.InferInput(name, list(each.shape), "INT64").set_data_from_numpy(each)
        for name, each in tokens.items()
    ]
    with EmbeddedServer(REPO.path, models=["pt"]) as server:
        client = tritonclient.http.InferenceServerClient(server.url.partition("://")[2])
        served = client.infer("pt", inputs).as_numpy("sentence_embedding")
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    np.testing.assert_allclose(served, expected, atol=1e-6)

    example = tuple(torch.from_numpy(tokens[spec.name]) for spec in artifact.signature.inputs)
    as_faulty(torch.jit.trace(PoolsThePadding(torch.jit.load(artifact.path)), example))
    sound, faulty = failures(cli, "fp16 faulty")
    assert sound == set()
    assert {output for _, output in faulty} - {None} == {"sentence_embedding"}


def test_a_tagger_keeps_its_tags(real_server, cli):
    run(cli, f"convert trace hf:{NER} --input-shape 1..64 --max-batch-size 4 --no-export")
    run(cli, "convert fp16")
    artifact = REPO.get("pt")
    script = torch.jit.load(artifact.path)
    tokens = artifact.processor.tokenizer(TEXTS[0], return_tensors="pt")
    _, tags = script(*(tokens[spec.name] for spec in artifact.signature.inputs))
    pipeline = transformers.pipeline("ner", NER, device="cpu", ignore_labels=[])
    expected = [each["entity"] for each in pipeline(TEXTS[0])]
    assert [artifact.labels[tag] for tag in tags[0, 1:-1]] == expected
    assert {"B-PER", "B-LOC"} <= set(expected)

    # Two tags change places, as when a model is trained again with its labels in another order.
    swapped = [artifact.labels.index(tag) for tag in ("B-ORG", "B-MISC")]
    for tensor in (script.classifier.weight, script.classifier.bias):
        tensor.data[swapped] = tensor.data[swapped[::-1]]
    as_faulty(script)
    sound, faulty = failures(cli, "fp16 faulty")
    assert sound == set()
    assert "tags" in {output for _, output in faulty}
