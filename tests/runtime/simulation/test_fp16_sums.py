import pytest
import torch
from torch import nn
from torch.nn import functional

from triton_parity.runtime.simulation import simulate

TERMS = 1024


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Product(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight)

    def forward(self, x):
        return self.function(x, self.weight)


def build(model, x, folder, keep=()):
    torch.jit.trace(model.eval(), x).save(folder / "model.pt")
    return simulate.build_for_calibration(folder / "model.pt", keep)


def in_steps(x, weight):
    total = 0
    for left, right in zip(x.split(16, 1), weight.split(16), strict=True):
        total = (total + left @ right).half().float()
    return total


def rms(values):
    return float(values.square().mean().sqrt())


PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, w.t()),
    "matmul": lambda x, w: x @ w,
    "addmm": lambda x, w: torch.addmm(torch.zeros(1), x, w),
    "bmm": lambda x, w: torch.bmm(x[None], w[None])[0],
    "einsum": lambda x, w: torch.einsum("...ab,abo->...o", x.view(-1, 4, 256), w.view(4, 256, -1)),
    "conv1d": lambda x, w: functional.conv1d(x.view(-1, 256, 4), w.t().reshape(-1, 256, 4))[..., 0],
    "transposed": lambda x, w: functional.conv_transpose1d(x[..., None], w[..., None])[..., 0],
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_error_is_that_of_rounding_after_every_16_terms(tmp_path, name):
    x, weight = torch.randn(64, TERMS).half().float(), torch.randn(TERMS, 64).half().float()
    models = build(Product(PRODUCTS[name], weight), x, tmp_path)
    assert models.last_has_fp16_sums
    ordinary, sums = (rms(module(x) - x @ weight) for module in models.modules)
    assert sums == pytest.approx(rms(in_steps(x, weight) - x @ weight), rel=0.2)
    assert sums > 4 * ordinary


def test_attention_sums_over_the_length_of_each_input(tmp_path):
    model = Product(
        lambda x, _: functional.scaled_dot_product_attention(x, 0 * x, x), torch.ones(1)
    )
    ordinary, sums = build(model, torch.randn(1, 8, 4), tmp_path).modules
    short, long = torch.randn(32, 16, 4).half().float(), torch.randn(8, 512, 4).half().float()
    assert torch.equal(sums(short), ordinary(short))
    assert rms(sums(long) - model(long)) > 2 * rms(ordinary(long) - model(long))


def test_exact_and_infinite_results_get_no_error(tmp_path):
    x = torch.eye(TERMS)[:4]
    x[0, 0] = torch.inf
    ordinary, sums = build(nn.Linear(TERMS, 8, bias=False), x, tmp_path).modules
    assert torch.equal(sums(x), ordinary(x))


@pytest.mark.parametrize(
    ("layers", "shape", "keep", "count"),
    [
        ([nn.Linear(64, 512)], (64,), (), 1),
        ([nn.Linear(512, 4)], (512,), (), 2),
        ([nn.Linear(512, 4)], (512,), ["0"], 1),
        ([nn.Conv2d(64, 4, 3)], (64, 4, 4), (), 2),
        ([nn.Conv2d(64, 4, 3), nn.BatchNorm2d(4)], (64, 4, 4), (), 2),
        ([nn.Conv2d(128, 4, 3), nn.BatchNorm2d(4)], (128, 4, 4), (), 3),
    ],
)
def test_only_a_long_sum_in_fp16_adds_a_simulation(tmp_path, layers, shape, keep, count):
    models = build(nn.Sequential(*layers), torch.randn(2, *shape), tmp_path, keep)
    assert len(models.modules) == count
    assert models.last_has_fp16_sums == (count > len(layers))


def test_the_published_model_keeps_its_sums_in_fp32(tmp_path):
    x = torch.randn(4, TERMS)
    ordinary, sums = build(nn.Linear(TERMS, 8), x, tmp_path).modules
    published = simulate.build(tmp_path / "model.pt")
    assert torch.equal(published(x), ordinary(x))
    assert not torch.equal(published(x), sums(x))
