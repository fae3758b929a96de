"""What makes `check` convert a model again, and what does not."""

import json
import os
import py_compile
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ci_project import write_source, write_weights
from helpers import ROOT

from triton_parity import convert
from triton_parity.convert import ModelSpec, ServingOptions, VariantSpec
from triton_parity.convert.ci import build_records, builds
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository.store import EXPORT, Repository
from triton_parity.validate import DataOptions

MODEL = ModelSpec(
    "net",
    "net/model.py:Net",
    weights="net/weights.pt",
    input_shape="4",
    max_batch_size=4,
    labels="labels.txt",
    serving=ServingOptions(instances=2),
    variants=[VariantSpec("fp16")],
    depends_on=["notes"],
)
REPO = Repository("models")
IN_REPOSITORY = "its files in the repository changed"


def update(model=MODEL):
    """Return the reason for converting the model, and then each variant."""
    parent = builds.update_model(model, REPO)
    variants = [
        builds.update_variant(model, name, variant, parent.artifact, "embedded")
        for name, variant in model.named_variants
    ]
    return [each.reason for each in (parent, *variants)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_source("net")
        Path("labels.txt").write_text("a\nb\nc\n")
        Path("notes").mkdir()
        assert update() == ["no earlier build"] * 2
    return folder


@pytest.fixture(autouse=True)
def checkout(built, tmp_path, monkeypatch):
    """Every test works on a copy in another folder, whose files all have new times."""
    monkeypatch.chdir(shutil.copytree(built, tmp_path / "copy", copy_function=shutil.copyfile))


def append(path, text="\n"):
    with Path(path).open("a") as file:
        file.write(text)


def test_another_checkout_converts_nothing():
    Path("net/unused.py").write_text("x = 1")
    other_policy = replace(MODEL, data="other.npz", eager=True)
    assert update() == update(other_policy) == [None, None]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: append("net/model.py"), "net/model.py changed"),
        (lambda: append("net/sizes.py"), "net/sizes.py changed"),
        (lambda: append("net/gain.txt", "5"), "net/gain.txt changed"),
        (lambda: write_weights("net/weights.pt", seed=1), "net/weights.pt changed"),
        (lambda: Path("labels.txt").write_text("a\nb\nd\n"), "labels changed"),
        (lambda: append("notes/new.txt"), "notes changed"),
        (lambda: append("models/net/1/model.pt"), IN_REPOSITORY),
        (lambda: append("models/net/1/labels.txt", "d"), IN_REPOSITORY),
        (lambda: Path("models/net/1/manifest.json").write_text("{"), IN_REPOSITORY),
        (lambda: shutil.rmtree("models/net"), IN_REPOSITORY),
        (
            lambda: convert.configure("net", ServingOptions(instances=3), repo="models"),
            IN_REPOSITORY,
        ),
    ],
)
def test_a_change_converts_the_model_and_its_variant_once(change, reason):
    change()
    assert update() == [reason, "net changed"]
    assert update() == [None, None]


def test_a_change_to_a_variant_leaves_its_parent():
    append("models/net.fp16/1/model.pt")
    assert update() == [None, IN_REPOSITORY]
    kept = replace(MODEL, variants=[VariantSpec("fp16", keep_fp32=("last",))])
    assert update(kept) == [None, "keep-fp32 changed"]
    assert REPO.get("net.fp16").manifest.keep_fp32 == ("last",)


def test_a_removed_option_is_not_inherited_from_the_last_version():
    assert REPO.get("net.fp16").config.instance_group[0].count == 2
    bare = replace(MODEL, labels=None, max_batch_size=None, serving=ServingOptions())
    assert update(bare)[0] == "max-batch-size, labels, serving options changed"
    for artifact in map(REPO.get, bare.names):
        config = artifact.config
        assert (artifact.labels, config.max_batch_size, len(config.instance_group)) == ((), 0, 0)


def test_an_edit_that_keeps_the_size_and_time_is_converted():
    source = Path("net/model.py")
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = source.stat()
    source.write_text(source.read_text().replace("def forward", "def forwerd"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises((InputError, RefusedError), match="forward"):
        update()


def test_a_library_that_the_source_imports_counts():
    append("net/sizes.py", "import jinja2\n")
    update()
    path = REPO.path / build_records.FILE
    document = json.loads(path.read_text())
    assert set(document["builds"]["net"]["libraries"]) == {"triton-parity", "torch", "Jinja2"}
    document["builds"]["net"]["libraries"]["Jinja2"] = "0.1"
    path.write_text(json.dumps(document))
    assert update() == ["Jinja2 changed", "net changed"]


def test_a_config_edited_by_hand_is_refused_or_kept():
    append("models/net/config.pbtxt", "response_cache { enable: true }\n")
    with pytest.raises(RefusedError, match="edited by hand"):
        update()
    keeping = replace(MODEL, edited_config="keep")
    assert update(keeping) == [IN_REPOSITORY, "net changed"]
    assert REPO.get("net").config.response_cache.enable
    assert update(keeping) == [None, None]


@pytest.mark.parametrize("text", ["{", '{"format_version": 1, "builds": {"net": 3}}'])
def test_a_damaged_record_only_costs_a_conversion(text, caplog):
    (REPO.path / build_records.FILE).write_text(text)
    assert update() == ["no earlier build"] * 2
    assert "is damaged" in caplog.text
    assert update() == [None, None]


def test_the_stored_record_still_opens():
    records = build_records.read(Repository(ROOT / "tests" / "stored" / "builds-1"))
    assert set(records) == {"net", "net.fp16"}
    assert set(records["net"].files) == {"net/model.py", "net/sizes.py", "net/gain.txt"}
    assert (records["net"].version, records["net"].libraries["torch"]) == (1, "2.14.1")


def test_onnx_and_int8_start_from_an_export_and_follow_their_own_settings(exports):
    samples = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
    np.savez("calibration.npz", input__0=samples)
    assert not (REPO.get("net").folder / EXPORT).exists()  # Nothing would have used it.
    onnx, int8 = VariantSpec("onnx"), VariantSpec("int8", calibration="calibration.npz")
    model = replace(MODEL, variants=[onnx, int8])
    assert update(model) == ["export changed", "no earlier build", "no earlier build"]
    assert REPO.get("net.onnx").manifest.options["route"] == "export"
    assert update(replace(model, data_options=DataOptions(limit=3))) == [None, None, None]

    np.savez("calibration.npz", input__0=2 * samples)
    model = replace(model, variants=[replace(onnx, precision="fp16"), int8])
    assert update(model) == [None, "precision changed", "calibration data changed"]
    assert [REPO.get(name).manifest.precision for name in model.names] == ["fp32", "fp16", "int8"]


def test_an_int8_variant_needs_data():
    with pytest.raises(InputError, match="'net' has no data"):
        update(replace(MODEL, variants=[VariantSpec("int8")]))
