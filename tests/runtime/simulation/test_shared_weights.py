import torch
from torch import nn

from triton_parity.runtime.jit import graphs
from triton_parity.runtime.simulation import simulate


def weight_addresses(module):
    constants = (graphs.constant(v) for node in graphs.walk(module.graph) for v in node.outputs())
    return {each.data_ptr() for each in constants if isinstance(each, torch.Tensor)}


def test_the_simulations_hold_one_copy_of_each_weight(tmp_path):
    model = nn.Sequential(nn.Conv2d(32, 8, 3), nn.Flatten(), nn.Linear(8, 3)).eval()
    torch.jit.trace(model, torch.randn(2, 32, 3, 3)).save(tmp_path / "model.pt")
    ordinary, sums = simulate.build_for_calibration(tmp_path / "model.pt").modules
    assert len(weight_addresses(ordinary) | weight_addresses(sums)) == 4


def test_folding_starts_from_the_unrounded_weights(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)), torch.randn(4, 3, 5, 5)
    model(x)
    torch.jit.trace(model.eval(), x).save(tmp_path / "model.pt")
    separate, folded = simulate.build_for_calibration(tmp_path / "model.pt").modules
    assert torch.equal(separate(x), simulate.build(tmp_path / "model.pt", fold=False)(x))
    assert torch.equal(folded(x), simulate.build(tmp_path / "model.pt", fold=True)(x))


def test_a_model_too_large_to_copy_is_not_folded(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).eval()
    torch.jit.trace(model, torch.randn(4, 3, 5, 5)).save(tmp_path / "model.pt")
    for budget, count in ((model[0].weight.nbytes, 2), (model[0].weight.nbytes - 1, 1)):
        monkeypatch.setattr(simulate, "_MAX_FOLDED_BYTES", budget)
        assert len(simulate.build_for_calibration(tmp_path / "model.pt").modules) == count


def test_a_weight_that_a_kept_module_shares_stays_exact_there(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.kept = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
            self.kept.weight = self.first.weight

        def forward(self, x):
            return self.first(x), self.kept(x), x @ self.first.weight.t()

    model, x = Tied().eval(), torch.eye(4)
    torch.jit.trace(model, x).save(tmp_path / "model.pt")
    first, kept, transposed = simulate.build(tmp_path / "model.pt", ["kept"])(x)
    assert torch.equal(kept, model.kept(x))
    assert torch.equal(first, kept.half().float())
    assert torch.equal(transposed, first)


def test_each_simulation_has_its_own_state(tmp_path):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(256, 1)
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls.add_(1)
            return self.layer(x), self.calls.clone()

    torch.jit.script(Counts().eval()).save(tmp_path / "model.pt")
    models = simulate.build_for_calibration(tmp_path / "model.pt")
    assert models.has_state
    assert [float(module(torch.ones(1, 256))[1]) for module in models.modules] == [1, 1]
