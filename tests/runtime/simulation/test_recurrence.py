import copy

import pytest
import torch
from torch import nn

from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.simulation import simulate
from triton_parity.runtime.simulation.per_op_errors import OperatorMonitor

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, h):
        return self.layer(x, h)


class Lstm(Recurrent):
    def forward(self, x, h, c):
        y, (h, c) = self.layer(x, (h, c))
        return y, h, c


class FromZero(Recurrent):
    def forward(self, x):
        return self.layer(x)[0]


def saved(model, folder, example=None):
    script = torch.jit.trace(model.eval(), example) if example else torch.jit.script(model.eval())
    script.save(folder / "model.pt")
    return folder / "model.pt"


def rms(values):
    return float(values.square().mean().sqrt())


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3, "batch_first": True}),
        (nn.LSTM, {"bias": False, "proj_size": 3, "bidirectional": True}),
        (nn.GRU, {"num_layers": 3, "bidirectional": True, "batch_first": True}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2}),
    ],
)
def test_the_saved_loop_computes_the_layer_at_any_size(tmp_path, kind, options, scripted):
    layer = kind(4, 5, **options)
    model = Lstm(layer) if kind is nn.LSTM else Recurrent(layer)

    def inputs(batch, length):
        x = torch.randn((batch, length, 4) if layer.batch_first else (length, batch, 4))
        count = layer.num_layers * (2 if layer.bidirectional else 1)
        widths = (layer.proj_size or 5, 5) if kind is nn.LSTM else (5,)
        return (x, *(torch.randn(count, batch, width) for width in widths))

    path = saved(model, tmp_path, None if scripted else inputs(2, 3))
    simulated = script_io.reload(simulate.build(path))
    operators = set(map(graphs.operator, graphs.walk(simulated.graph)))
    assert not operators & {"lstm", "gru", "rnn_tanh", "rnn_relu"}
    for sizes in ((1, 1), (3, 7), (3, 7), (3, 7)):  # The JIT optimises after a few calls.
        given = inputs(*sizes)
        for actual, expected in zip(simulated(*given), model(*given), strict=True):
            torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
            assert torch.equal(actual, actual.half().float())


@pytest.mark.parametrize("length", [20, 150])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_long_memory_has_the_error_of_native_half(tmp_path, kind, length):
    model = FromZero(kind(4, 16, batch_first=True))
    model.layer.bias_hh_l0[16:32] = 4  # The gate that keeps the state, if there is one.
    x = torch.randn(16, length, 4)
    simulated = simulate.build(saved(model, tmp_path, (x[:2, :3],)))
    native = copy.deepcopy(model).half()(x.half())
    assert 0.6 < rms(native - model(x)) / rms(simulated(x) - model(x)) < 1.7


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_has_its_state_rounded_between_steps(tmp_path, kind):
    class Steps(Recurrent):
        def forward(self, x):
            states = [None]
            for step in x.unbind(1):
                states.append(self.layer(step, states[-1]))
            return states[-2] if kind is nn.LSTMCell else (states[-2],)

    x = torch.randn(2, 3, 4)
    for state in simulate.build(saved(Steps(kind(4, 5)), tmp_path, (x,)))(x):
        assert torch.equal(state, state.half().float())


def test_a_kept_layer_and_a_packed_sequence_stay_one_operator(tmp_path):
    class Packs(Recurrent):
        def forward(self, x, lengths):
            return self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    x, lengths = torch.randn(3, 2, 4), torch.tensor([3, 2])
    model = FromZero(nn.GRU(4, 5))
    assert torch.equal(simulate.build(saved(model, tmp_path, (x,)), ["layer"])(x), model(x))
    packs = Packs(model.layer)
    simulated = simulate.build(saved(packs, tmp_path, (x, lengths)))
    torch.testing.assert_close(simulated(x, lengths), packs(x, lengths), atol=2e-3, rtol=0)


def test_diagnosis_measures_a_recurrent_layer_as_one_operator(tmp_path):
    x = torch.randn(9, 2, 4)
    monitor = OperatorMonitor(saved(FromZero(nn.GRU(4, 5)), tmp_path, (x,)), ())
    monitor.add([x])
    (reading,) = (each for each in monitor.readings if each.operator == "gru")
    assert 1e-4 < reading.error < 1e-2
