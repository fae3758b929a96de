"""`hf:` text models by task, on tiny folders that are saved as the hub's are."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import text_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from text_models import save_bert

from triton_parity import convert, validate
from triton_parity.convert import variants
from triton_parity.core import InputError
from triton_parity.runtime.sources import load
from triton_parity.validate import Location

TEXTS = ["The film was good.", "Dull", "Who wrote the very long and very bad plot in Paris?"]
TINY = {"vocab_size": len(text_models.VOCABULARY), "num_hidden_layers": 1}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 120, "init_std": 0.3}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 1, "vocab_size": 120}


def trace(folder, **options):
    return convert.trace(f"hf:{folder}", repo=folder.parent / "repo", **options)


def names(specs):
    return [spec.name for spec in specs]


def answer(folder, texts=TEXTS, **padding):
    """Return the loaded model, the tokenizer's output for the texts, and the model's."""
    with load.open_model(load.Source(f"hf:{folder}")) as loaded, torch.no_grad():
        encode = loaded.processors[0]
        tokens = encode(texts, padding=True, truncation=True, return_tensors="pt", **padding)
        return loaded, tokens, loaded.model(**tokens)


def without_weights(folder, prefix):
    file = folder / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if not k.startswith(prefix)}, file)
    return folder


def embedder(folder, pooling, *later, **settings):
    """Save a BERT with the files that sentence-transformers puts beside it."""
    save_bert(folder, "BertModel")
    modules = [("Transformer", None), ("Pooling", pooling), *later]
    listed = []
    for index, (kind, config) in enumerate(modules):
        path = f"{index}_{kind}" if index else ""
        own = kind if "." in kind else f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": own})
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


POOLED = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_pooling_mode_reads_only_the_real_tokens(tmp_path, side):
    folder = embedder(tmp_path, {"pooling_mode": list(POOLED)})
    _, tokens, outputs = answer(folder, padding_side=side)
    for row, mask in enumerate(tokens["attention_mask"].bool()):
        real = outputs["last_hidden_state"][row, mask].numpy()
        expected = np.concatenate([pool(real) for pool in POOLED.values()])
        np.testing.assert_allclose(outputs["sentence_embedding"][row], expected, atol=1e-5)


def test_an_embedder_gains_its_output_and_keeps_the_rest(tmp_path):
    dense = {"in_features": 16, "out_features": 4, "activation_function": "torch.nn.Tanh"}
    later = (("Dense", dense), ("Normalize", None))
    folder = embedder(tmp_path / "e", {"pooling_mode_cls_token": True}, *later, max_seq_length=6)
    weight, bias = torch.randn(4, 16) / 4, torch.randn(4)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")

    artifact = trace(folder, max_batch_size=3)

    outputs = ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert names(artifact.signature.outputs) == outputs
    assert artifact.signature.inputs[0].bounds == ((1, text_models.MAX_TOKENS),)
    assert artifact.manifest.task == "sentence-similarity"
    assert artifact.manifest.output_kinds == {"sentence_embedding": "embedding"}
    encode = artifact.processor.tokenizer
    tokens = encode(TEXTS, padding=True, truncation=True, return_tensors="pt")
    assert tokens["input_ids"].shape == (3, 6)
    script = torch.jit.load(artifact.path)
    hidden, _, embedding = script(*(tokens[spec.name] for spec in artifact.signature.inputs))
    expected = torch.tanh(hidden[:, 0] @ weight.T + bias)
    torch.testing.assert_close(embedding, expected / expected.norm(dim=1, keepdim=True))
    convert.fp16(keep_fp32=["encoder.layer.0", "sentence_embedding"], repo=artifact.repo.path)

    specs = enumerate(artifact.signature.outputs)
    renamed = tuple(replace(spec, name=f"OUTPUT__{index}") for index, spec in specs)
    variant = variants.derive_manifest(
        artifact, "aoti", replace(artifact.signature, outputs=renamed)
    )
    assert variant.output_kinds == {"OUTPUT__2": "embedding"}


@pytest.mark.parametrize(
    ("pooling", "later", "said"),
    [
        ({"pooling_mode": "median"}, [], "pooling mode 'median'"),
        ({"pooling_mode": "mean"}, [("own.Normalize", None)], "own.Normalize, is not supported"),
        ({"pooling_mode": "mean"}, [("Dense", {"in_features": 16})], "2_Dense has no weights"),
        ({"pooling_mode": "mean"}, [("Dense", {"activation_function": "a.B"})], "a.B"),
        (None, [], "1_Pooling/config.json is missing"),
    ],
)
def test_a_module_that_cannot_be_reproduced_is_named(tmp_path, pooling, later, said):
    loaded, _, outputs = answer(embedder(tmp_path, pooling, *later))
    assert said in loaded.notes["sentence_embedding"]
    assert "sentence_embedding" not in outputs
    assert loaded.task is None


@pytest.mark.parametrize(
    ("head", "classes", "problem", "task", "kinds"),
    [
        ("Sequence", "ab", None, "text-classification", {"logits": "logits"}),
        ("Sequence", "a", None, "text-ranking", {"logits": "values"}),
        ("Sequence", "a", "regression", "text-classification", {"logits": "values"}),
        ("Sequence", "ab", "regression", "text-classification", {"logits": "values"}),
        (
            *("Sequence", "abc", "multi_label_classification", "text-classification"),
            {"logits": "values", "probabilities": "sigmoid"},
        ),
        ("Token", "abc", None, "token-classification", {"logits": "values", "tags": "class-map"}),
    ],
)
def test_a_head_gives_the_task_and_the_kinds(tmp_path, head, classes, problem, task, kinds):
    save_bert(tmp_path, f"BertFor{head}Classification", tuple(classes), problem_type=problem)
    loaded, _, outputs = answer(tmp_path)
    assert (loaded.task, loaded.output_kinds, loaded.labels) == (task, kinds, tuple(classes))
    assert list(outputs) == list(kinds)
    logits = outputs["logits"]
    for name, expected in (("tags", logits.argmax(-1)), ("probabilities", logits.sigmoid())):
        assert name not in outputs or torch.equal(outputs[name], expected)


def test_robertas_positions_start_after_the_padding(tmp_path):
    config = transformers.RobertaConfig(
        **TINY, hidden_size=8, num_attention_heads=2, max_position_embeddings=34
    )
    transformers.RobertaForQuestionAnswering(config).save_pretrained(tmp_path)
    with load.open_model(load.Source(f"hf:{tmp_path}")) as loaded:
        assert (loaded.task, loaded.inputs[0].bounds) == ("question-answering", ((1, 32),))
        assert loaded.model(torch.full((1, 32), 5)).start_logits.shape == (1, 32)


@pytest.mark.parametrize("family", ["Bart", "T5"])
def test_a_classifier_that_reads_the_end_token_takes_any_batch(tmp_path, family):
    sizes = T5 | {"decoder_start_token_id": 0} if family == "T5" else BART
    config = getattr(transformers, f"{family}Config")(**sizes, eos_token_id=2, use_cache=False)
    original = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    original.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 9, 2, 2, 7, 2], [5, 8, 2, 1, 1, 1]])  # A pair, and a padded text.
    with load.open_model(load.Source(f"hf:{tmp_path}")) as loaded:
        together = loaded.model(ids, ids != 1)
    for row, length in enumerate((6, 3)):
        alone = original(ids[row : row + 1, :length])
        assert list(alone) == list(together)
        torch.testing.assert_close(together["logits"][row], alone.logits[0])


def test_a_folder_without_a_tokenizer_converts_and_can_be_given_one(tmp_path, caplog):
    folder = save_bert(tmp_path / "bare")
    (tmp_path / "words").mkdir()
    for file in folder.glob("tokenizer*"):
        shutil.move(file, tmp_path / "words")
    assert trace(folder).processor is None
    assert "has no tokenizer files. To use texts as data, pass --tokenizer" in caplog.text
    caplog.clear()
    assert trace(folder, tokenizer=tmp_path / "words").processor.has_tokenizer
    assert "no tokenizer" not in caplog.text


def test_missing_weights_are_reported_only_where_they_are_used(tmp_path, caplog, capfd):
    base = without_weights(save_bert(tmp_path / "base", "BertModel"), "pooler.")
    trace(base)
    assert "Do not use the output 'pooler_output'" in caplog.text
    assert "pass: --output last_hidden_state" in caplog.text
    assert "RANDOM" not in caplog.text
    location = Location(tmp_path / "repo", "local")
    assert validate.compare("pt", "pt", eager=True, location=location).passed

    caplog.clear()
    trace(base, outputs=["last_hidden_state"])
    headless = without_weights(save_bert(tmp_path / "headless"), "classifier.")
    trace(headless, submodule="bert", name="part")
    assert "trained" not in caplog.text
    assert "MISSING" not in capfd.readouterr().err

    trace(headless, name="whole")
    assert "RANDOM WEIGHTS: nothing loaded trained ones into classifier.bias" in caplog.text


def test_weights_of_another_size_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"classifier.bias \(file \[2\], model \[5\]\)"):
        trace(save_bert(tmp_path / "b"), arguments={"num_labels": 5})


def test_generation_is_refused_and_the_encoder_converts(tmp_path):
    folder = tmp_path / "t5"
    transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)).save_pretrained(folder)
    text_models.tokenizer().save_pretrained(folder)
    with pytest.raises(InputError, match="out of scope") as error:
        trace(folder)
    assert "TensorRT-LLM or vLLM" in error.value.hint
    assert error.value.hint.endswith("--submodule encoder")

    part = trace(folder, submodule="encoder", input_shape="1..16")
    assert names(part.signature.inputs) == ["input_ids", "attention_mask"]
    assert names(part.signature.outputs) == ["last_hidden_state"]
    assert part.processor.has_tokenizer


def test_one_pass_of_a_language_model_converts_with_a_note(tmp_path, caplog):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, n_positions=16, vocab_size=50)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt")
    assert names(trace(tmp_path / "gpt").signature.outputs) == ["logits"]
    assert "What is converted is one forward pass" in caplog.text
    assert "trained" not in caplog.text  # Its head is tied to the embedding, and so is not saved.


def test_a_repositorys_code_is_not_run_unasked(tmp_path):
    folder = save_bert(tmp_path / "own")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    def edit(name, **keys):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))

    own_tokenizer = {"AutoTokenizer": ["own.Tokenizer", None]}
    edit("tokenizer_config.json", tokenizer_class="Tokenizer", auto_map=own_tokenizer)
    with load.open_model(load.Source(f"hf:{folder}")) as loaded:
        assert loaded.task == "text-classification"
    edit("config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match="not run unasked") as error:
        trace(folder)
    assert "--arg trust_remote_code=True" in error.value.hint
    assert not (tmp_path / "ran").exists()
