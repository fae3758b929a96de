import int8_models
import int8_recipes
import ml_dtypes
import numpy as np
import onnx_graphs
import pytest

from triton_parity.core import InputError
from triton_parity.core.precision import BF16, FP16, INT8
from triton_parity.runtime.onnx import sessions, simulate
from triton_parity.runtime.simulation.twin import IntegerWeights

X = int8_models.vectors(64)[:, :4]
W = np.random.default_rng(1).standard_normal((4, 3), "f4") * np.array([1, 0.1, 3], "f4")


def simulated(source, feed, *arguments, **options):
    file = source.with_name("simulated.onnx")
    simulate.write(source, file, *arguments, **options)
    return sessions.open_session(file).run(None, feed)[0]


@pytest.fixture
def affine(tmp_path):
    proto = onnx_graphs.model(weights=W)
    proto.graph.node[0].name = "/head/MatMul"
    return onnx_graphs.save(proto, tmp_path / "model.onnx", "weights.bin")


@pytest.mark.parametrize(("precision", "dtype"), [(FP16, "f2"), (BF16, ml_dtypes.bfloat16)])
def test_floats_round_operands_and_results(affine, precision, dtype):
    def rounded(values):
        return values.astype(dtype).astype("f4")

    answer = simulated(affine, {"x": X}, precision)
    assert np.mean(answer == rounded(rounded(X) @ rounded(W))) > 0.98


@pytest.mark.parametrize("weights", [IntegerWeights(), IntegerWeights(False, 63)])
def test_int8_rounds_to_the_calibrated_steps_and_clips(affine, weights):
    step = np.abs(X[:8]).max() / 127
    steps = np.abs(W).max(0 if weights.per_channel else None) / weights.largest
    expected = (np.rint(X / step).clip(-128, 127) * step) @ (np.rint(W / steps) * steps)
    answer = simulated(affine, {"x": X}, INT8, (), [{"x": X[:8]}], weights=weights)
    np.testing.assert_allclose(answer, expected, atol=1e-5)


def test_the_cpu_form_also_rounds_results(affine):
    answer = simulated(affine, {"x": X}, INT8, (), [{"x": X}], for_cpu=True)
    counts = answer / (np.ptp(X @ W) / 255)
    np.testing.assert_allclose(counts, np.rint(counts), atol=1e-3)
    assert np.abs(answer - X @ W).max() < 0.02 * np.ptp(X @ W)


@pytest.mark.parametrize("precision", [FP16, BF16, INT8])
def test_a_kept_module_is_exact(affine, precision):
    answer = simulated(affine, {"x": X}, precision, ["head"], [{"x": X}])
    np.testing.assert_allclose(answer, X @ W, atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "low", "high"), [(FP16, 1e-4, 2e-3), (BF16, 1e-3, 1.6e-2), (INT8, 3e-3, 5e-2)]
)
def test_masks_and_sizes_survive(tmp_path, precision, low, high):
    feed = int8_models.sentences(8, 9)
    feed["mask"][0] = 0  # Minus infinity throughout would give NaN.
    axes = {name: {0: "batch", 1: "length"} for name in feed}
    file = int8_recipes.export(
        int8_models.Attention(), feed.values(), tmp_path / "m.onnx", inputs=feed, axes=axes
    )
    expected = sessions.open_session(file).run(None, feed)[0]
    answer = simulated(file, feed, precision, (), [feed], for_cpu=True)
    assert np.isfinite(answer).all()
    assert low < np.linalg.norm((answer - expected)[1:]) / np.linalg.norm(expected[1:]) < high


def test_the_inside_of_a_branch_is_rounded(tmp_path):
    text = """(float[n,4] x, bool flag) => (float[n,3] y) {
        y = If(flag) <then_branch = a () => (float[n,3] p) { p = MatMul(x, v) },
                      else_branch = b () => (float[n,3] q) { q = MatMul(x, v) }>
        v = Identity(w) }"""
    file = onnx_graphs.save(onnx_graphs.model(text, weights=W), tmp_path / "model.onnx")
    answer = simulated(file, {"x": X, "flag": np.array(True)}, FP16)
    assert (answer == answer.astype("f2")).all() and np.abs(answer - X @ W).max() < 0.02


def test_a_file_that_is_not_fp32_is_refused(tmp_path):
    text = "(float16[n,4] x) => (float16[n,3] y) { y = MatMul(x, w) }"
    file = onnx_graphs.save(onnx_graphs.model(text, weights=W.astype("f2")), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="is FP16, not FP32"):
        simulated(file, {}, BF16)
