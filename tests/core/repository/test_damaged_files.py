"""Stored files that were cut, edited by hand, or written by another release."""

import copy
import json
import re
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem

import pytest
from helpers import ROOT

from triton_parity import convert, validate
from triton_parity.convert.tensorrt.job import Layer, Network, Unsupported
from triton_parity.core import InputError, Preprocessing, Signature, TensorSpec
from triton_parity.core.repository import results
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Repository
from triton_parity.validate import golden, golden_reader

STORED = ROOT / "tests" / "stored" / "format-1"
WRONG_VALUES = (None, "x", -7, 1.5, True, [], [None], {}, {"a": [1]})
REMOVED = object()
TENSOR_KEYS = ("name", "dtype", "shape")
# Maps whose keys are data, so that an added key is no new field.
FREE_FORM = ("libraries", "arguments")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "models")


def places(node, place=()):
    """Yield the keys that lead to each value in a JSON document."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*place, key)
            yield from places(child, (*place, key))


def changed(document, place, value):
    document = parent = copy.deepcopy(document)
    for key in place[:-1]:
        parent = parent[key]
    if value is REMOVED:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return document


def every_change(document):
    for place in places(document):
        for value in (*WRONG_VALUES, REMOVED):
            yield json.dumps(changed(document, place, value))


@pytest.mark.parametrize("model", ["pt", "fp16"])
def test_any_field_of_a_manifest_is_usable_or_a_clear_error(stored, model):
    path = stored / model / "1" / "manifest.json"
    refused = 0
    for text in every_change(json.loads(path.read_text())):
        path.write_text(text)
        try:
            artifact = Repository(stored).get(model)
        except InputError as error:
            assert str(path) in error.message
            refused += 1
            continue
        manifest = artifact.manifest
        assert " -> " in str(artifact.signature)
        assert manifest.rebuild_command(model).startswith("convert ")
        assert manifest.description
        for fields in manifest.options.get("inputs", ()):
            assert TensorSpec.from_json(fields).dtype == "FP32"
        assert Manifest.from_bytes(manifest.render().encode(), "copy") == manifest
    assert refused > 200


@pytest.mark.parametrize(
    "text", ["", "[]", "null", '"x"', "{}", '{"format_version": 1, "kind": "tr']
)
def test_commands_name_a_damaged_manifest(stored, cli, tmp_path, text):
    path = stored / "fp16" / "1" / "manifest.json"
    path.write_text(text)
    for words in (
        ("convert", "list", "fp16"),
        ("convert", "inspect", "fp16"),
        ("convert", "rollback", "fp16"),
        ("convert", "promote", "fp16", "--to", tmp_path / "live"),
        ("validate", "compare", "fp16", "pt", "--local"),
        ("deploy", "package", "fp16"),
    ):
        done = cli(*words, "--repo", stored)
        assert done.code == 2, words
        assert f"{path} is damaged" in done.err
    listed = cli("convert", "list", "--repo", stored)
    assert "pt:1" in listed.out
    assert re.search("fp16:1 +yes +damaged", listed.out)
    assert f"fp16:1 cannot be read. {path} is damaged" in listed.err


def test_a_wrong_type_is_named_with_its_place():
    document = json.loads((STORED / "pt" / "1" / "manifest.json").read_text())
    raw = json.dumps(changed(document, ("signature", "max_batch_size"), "8")).encode()
    with pytest.raises(InputError, match=r"Expected `int`, got `str` - at `\$.signature.max_batch"):
        Manifest.from_bytes(raw, "it")


def test_missing_fields_get_defaults_and_unknown_ones_are_ignored():
    document = json.loads((STORED / "pt" / "1" / "manifest.json").read_text())
    required = {key: document[key] for key in ("format_version", "kind", "signature")}
    manifest = Manifest.from_bytes(json.dumps(required | {"added_later": 1}).encode(), "it")
    assert str(manifest.signature) == "input__0 FP32 [1, 2, 2] -> output__0 FP32 [2]"
    assert (manifest.precision, manifest.labels, manifest.parent) == ("fp32", (), None)
    assert (manifest.libraries, manifest.created) == ({}, "")


def required_keys(document, read):
    """Return the keys that `read` cannot do without, and check that it ignores unknown ones."""
    required = set()
    read(document | {"added_later": 1})
    for place in places(document):
        value = reduce(getitem, place, document)
        if isinstance(value, dict) and place[-1] not in FREE_FORM:
            read(changed(document, (*place, "added_later"), 1))
        if isinstance(place[-1], str):
            try:
                read(changed(document, place, REMOVED))
            except InputError:
                required.add(".".join(key for key in place if isinstance(key, str)))
    return required


def under(parent, *keys):
    return {f"{parent}.{key}" for key in keys}


@pytest.mark.parametrize("model", ["pt", "fp16"])
def test_a_manifest_needs_only_the_keys_that_can_have_no_default(model):
    document = json.loads((STORED / model / "1" / "manifest.json").read_text())
    expected = {"format_version", "kind", "signature", *under("signature", "inputs", "outputs")}
    expected |= under("signature.inputs", *TENSOR_KEYS) | under("signature.outputs", *TENSOR_KEYS)
    if document["parent"]:
        expected |= under("parent", "name", "version")
    if "inputs" in document["options"]:
        expected |= under("options.inputs", *TENSOR_KEYS)
    if document["preprocessing"]:
        expected |= under("preprocessing", "mean", "std")  # Each needs the other.

    def read(edited):
        Manifest.from_bytes(json.dumps(edited).encode(), "it")

    assert required_keys(document, read) == expected


def test_an_engines_report_needs_only_its_batch_sizes():
    document = json.loads((STORED / "fp16" / "1" / "manifest.json").read_text())
    document |= {"kind": "tensorrt", "options": {"network": {"batch": [1, 8, 16]}}}
    manifest = Manifest.from_bytes(json.dumps(document).encode(), "it")
    assert Network.from_json(manifest.options["network"]) == Network((1, 8, 16), libraries={})


def test_results_need_only_the_keys_that_can_have_no_default(tmp_path):
    def read(edited):
        (tmp_path / results.FILE).write_text(json.dumps(edited))
        results.read(Repository(tmp_path))

    expected = {"format_version", "verdicts.verdict"}
    expected |= under("profiles.points", "batch_size", "concurrency", "throughput")
    expected |= under("profiles.points", "p50_ms", "p95_ms", "p99_ms")
    for version in ("verdicts.subject", "profiles.subject", "choices.subject", "choices.reference"):
        expected |= {version, *under(version, "name", "version", "sha256")}
    expected |= under("verdicts.reference", "name", "version", "sha256")
    assert required_keys(json.loads((STORED / results.FILE).read_text()), read) == expected


def test_from_json_gives_defaults_and_ignores_unknown_keys():
    tensor = {"name": "x", "dtype": "FP32", "shape": [3], "added_later": 1}
    spec = TensorSpec("x", "FP32", (3,))
    assert TensorSpec.from_json(tensor) == spec
    fields = {"inputs": [tensor], "outputs": [], "added_later": 1}
    assert Signature.from_json(fields) == Signature((spec,), ())
    assert Preprocessing.from_json({"crop": [8], "added_later": 1}) == Preprocessing(crop=(8,))


@pytest.mark.parametrize("model", ["pt", "fp16"])
def test_reading_a_released_manifest_changes_no_field(model):
    path = STORED / model / "1" / "manifest.json"
    again = json.loads(Manifest.read(path).render())
    for place in list(places(again)):
        if place[-1] in ("steps", "task", "output_kinds", "sample_rate"):  # Added since.
            again = changed(again, place, REMOVED)
    assert again == json.loads(path.read_text())


def test_steps_bf16_and_the_options_of_a_trace_are_stored():
    spec = TensorSpec("x", "FP32", (3, -1), ((32, 128),), steps=(8,))
    manifest = Manifest(
        "traced",
        Signature((spec,), (replace(spec, name="y"),)),
        precision="bf16",
        source={"name": "m.py:Net", "ignore_weights": ["ema_*"]},
        options={"batch_dims": {"x": 1}, "output_batch_dims": [0], "lists": True, "cpu_only": True},
    )
    again = Manifest.from_bytes(manifest.render().encode(), "it")
    assert (again.signature, again.precision) == (manifest.signature, "bf16")
    assert again.source.items() >= manifest.source.items()
    assert again.options.items() >= manifest.options.items()


def test_any_field_of_an_engines_report_is_usable_or_a_clear_error():
    layer, operator = Layer("convolution", "fp16", "stem", "fp16"), Unsupported("aten::a", "head")
    network = Network((1, 8, 16), (layer,), (operator,), engines=1)
    document = json.loads((STORED / "fp16" / "1" / "manifest.json").read_text())
    document["kind"] = "tensorrt"
    options = {"flags": ["--tf32"], "network": network.to_json(), "environment": {"gpu": "T4"}}
    intact = Manifest.from_bytes(json.dumps(document | {"options": options}).encode(), "it")
    assert Network.from_json(intact.options["network"]) == network
    for text in every_change(json.loads(json.dumps(options))):
        with suppress(InputError):
            raw = json.dumps(document | {"options": json.loads(text)}).encode()
            manifest = Manifest.from_bytes(raw, "it")
            assert manifest.rebuild_command("trt").startswith("convert trt")
            if manifest.options["environment"]:  # Only then is the engine kept, with its report.
                assert len(Network.from_json(manifest.options["network"]).batch) == 3


@pytest.mark.parametrize("format", ["format-1", "format-2"])
def test_any_field_of_the_results_is_usable_or_a_clear_error(stored, format):
    path = stored / results.FILE
    for text in every_change(json.loads((STORED.with_name(format) / results.FILE).read_text())):
        path.write_text(text)
        try:
            recorded = results.read(Repository(stored))
        except InputError as error:
            assert str(path) in error.message
            continue
        assert all(isinstance(each.subject.version, int) for each in recorded.verdicts)
        assert all(point.throughput * 1.0 for each in recorded.profiles for point in each.points)


def test_any_field_of_a_golden_file_is_usable_or_a_clear_error(tmp_path):
    with zipfile.ZipFile(STORED / "pt.golden") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for member in (golden.HEADER, "0/samples.json"):
        for text in every_change(json.loads(members[member])):
            with zipfile.ZipFile(tmp_path / "g.golden", "w") as archive:
                for name, content in (members | {member: text}).items():
                    archive.writestr(name, content)
            with suppress(InputError), golden_reader.opened(tmp_path / "g.golden") as recording:
                (batch,) = recording.dataset(None).batches(8)
                assert len(batch.names) == len(batch.labels) == 2


def test_a_damaged_destination_stops_a_promotion_before_any_model_switches(repo, tmp_path):
    validate.compare("pt", "fp16", location=validate.Location(repo, "local"))
    live = tmp_path / "live"
    convert.promote(live, ["pt"], repo=repo)
    (live / "pt" / "1" / "manifest.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        convert.promote(live, ["fp16", "pt"], repo=repo)
    assert Repository(live).names() == ["pt"]
