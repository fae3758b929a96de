"""What works in PyTorch converts, and the file gives the answers of the model as it was built."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.sources import flatten_io


def published(model, repo, shape="6", limit=4, **options):
    artifact = convert.trace(model, input_shape=shape, max_batch_size=limit, repo=repo, **options)
    return torch.jit.load(artifact.path)


def assert_same(file_answer, model_answer):
    torch.testing.assert_close(
        flatten_io.flat_outputs(file_answer),
        flatten_io.flat_outputs(model_answer),
        atol=1e-5,
        rtol=1e-4,
    )


class TapsALayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        taps = self.taps = []
        self.first.register_forward_hook(lambda _module, _inputs, output: taps.append(output))

    def forward(self, x):
        return self.second(self.first(x)) + self.taps.pop()


class KeepsLambdas(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.linear = nn.Dropout(0.5), nn.Linear(6, 6)
        self.step = lambda x: self.linear(self.drop(x))

    def forward(self, x):
        return self.step(x)


@pytest.mark.parametrize("kind", [TapsALayer, KeepsLambdas])
def test_closures_point_at_the_model_that_is_traced(tmp_path, kind):
    model, x = kind(), torch.randn(3, 6)
    file = published(model, tmp_path)
    assert model.training
    assert_same(file(x), model.eval()(x))


def test_a_lazy_model_is_still_lazy_afterwards(tmp_path):
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    for width in (6, 4):
        file = published(model, tmp_path / str(width), str(width))
        assert file(torch.ones(3, width)).shape == (3, 2)
    assert all(layer.has_uninitialized_params() for layer in model)


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        return x.clamp(-bound, bound)


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x[:, :3] * 2, Clamp.apply(x[:, 3:], 0.1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


bound_early = Clamp.apply
STEPS = {
    "an argument": lambda layers, x: layers[1](Clamp.apply(layers[0](x), 0.2)),
    "the last step": lambda layers, x: bound_early(layers(x), 0.2),
    "nested, two results": lambda layers, x: Halves.apply(layers(x)),
    "identity": lambda layers, x: layers[1](ReverseGradient.apply(layers[0](x))),
    "in place": lambda layers, x: layers[1](Doubles.apply(layers[0](x))),
    "checkpoint": lambda layers, x: checkpoint(layers, x, use_reentrant=True) + 1,
    "new checkpoint": lambda layers, x: checkpoint(layers, x, use_reentrant=False),
    "segments": lambda layers, x: checkpoint_sequential(layers, 2, x, use_reentrant=True),
}


class Stepped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers, self.step = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), step

    def forward(self, x):
        return self.step(self.layers, x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("nested", [False, True])
def test_custom_functions_and_checkpointing(tmp_path, step, nested):
    model, x = Stepped(STEPS[step]).eval(), torch.randn(3, 6)
    model = nn.Sequential(model) if nested else model
    assert_same(published(model, tmp_path)(x), model(x))


class Translates(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 8)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        padding = source == 0
        return self.transformer(
            self.table(source),
            self.table(target),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )


def test_a_transformer_is_right_with_left_padding(tmp_path):
    model = Translates()
    file = published(model, tmp_path, ["source=2..20:int64", "target=1..12:int64"])
    source, target = torch.randint(1, 30, (3, 16)), torch.randint(1, 30, (3, 5))
    source[0, :6] = source[1, 9:] = 0
    assert_same(file(source, target), model.eval()(source, target))
    assert "_transformer_encoder_layer_fwd" not in str(file.inlined_graph)
    assert torch.backends.mha.get_fastpath_enabled()


class Tags(nn.Module):
    def __init__(self, pools=False):
        super().__init__()
        self.table, self.head, self.pools = nn.Embedding(30, 8), nn.Linear(8, 3), pools
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, tokens):
        scores = self.head(self.encoder(self.table(tokens), src_key_padding_mask=tokens == 0))
        return scores.mean(1) if self.pools else scores


@pytest.mark.parametrize("limit", [0, 4])
def test_padded_positions_alone_may_differ_from_the_fast_path(tmp_path, caplog, limit):
    published(Tags(), tmp_path, "2..20:int64", limit)
    assert "Clients should ignore those positions" in caplog.text


@pytest.mark.parametrize("limit", [0, 4])
def test_pooling_over_the_fast_paths_zeros_is_refused(tmp_path, limit):
    model, tokens = Tags(pools=True).eval(), torch.tensor([[3, 4, 0, 0]])
    with pytest.raises(RefusedError, match="depends on its padded positions"):
        published(model, tmp_path, "2..20:int64", limit)
    model.encoder.use_nested_tensor = False
    with torch.no_grad():
        assert_same(published(model, tmp_path, "2..20:int64", limit)(tokens), model(tokens))


class Span(NamedTuple):
    start: Tensor
    end: Tensor


@dataclasses.dataclass
class Limits:
    start: Tensor
    end: Tensor


class TakesTuple(nn.Module):
    def forward(self, x, span):
        start, end = span
        return x * start - end


class TakesList(nn.Module):
    def forward(self, x, span):
        return torch.stack(span + [x], 1).cumsum(1)  # noqa: RUF005  A tuple must fail here.


class TakesNamedTuple(nn.Module):
    def forward(self, x, span: Span):
        return x * span.start - span.end


class TakesDataclass(nn.Module):
    def forward(self, x, span: Limits | None = None):
        return x * span.start - span.end


@pytest.mark.parametrize(
    ("kind", "items", "pack"),
    [
        (TakesTuple, "0 1", lambda *items: items),
        (TakesList, "0 1", lambda *items: list(items)),
        (TakesNamedTuple, "0 1", Span),
        (TakesDataclass, "start end", Limits),
    ],
)
def test_the_items_of_an_argument_are_inputs(tmp_path, kind, items, pack):
    shapes = ["x=6", *(f"span.{item}=6" for item in items.split())]
    x, start, end = torch.randn(3, 2, 6)
    assert_same(published(kind(), tmp_path, shapes)(x, start, end), kind()(x, pack(start, end)))


@pytest.mark.parametrize(
    ("names", "message"),
    [(["span.0", "span.2"], "without gaps"), (["span", "span.0"], "both as a tensor")],
)
def test_items_that_make_no_argument_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        published(TakesTuple(), tmp_path, ["x=6", *(f"{name}=6" for name in names)])


class Streams(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, layers, batch_first=True)

    def forward(self, x, state):
        return self.lstm(x, state)


@pytest.mark.parametrize(("layers", "shape"), [(2, "2,N,5"), (2, "2,5"), (2, "2,1,5"), (1, "1,5")])
@pytest.mark.parametrize("limit", [0, 2, 4])
def test_a_recurrent_state_is_served_with_the_batch_first(tmp_path, layers, shape, limit):
    model, count = Streams(layers).eval(), max(limit, 1)
    shapes = ["x=1..9,4", f"state.0={shape}", f"state.1={shape}"]
    artifact = convert.trace(model, input_shape=shapes, max_batch_size=limit, repo=tmp_path)
    x, (h, c) = torch.randn(count, 7, 4), torch.randn(2, count, layers, 5)
    answer = open_runner(artifact).run({"x": x.numpy(), "state_0": h.numpy(), "state_1": c.numpy()})
    with torch.no_grad():
        y, state = model(x, (h.transpose(0, 1).contiguous(), c.transpose(0, 1).contiguous()))
    expected = [y, *(each.transpose(0, 1) for each in state)]
    for actual, reference in zip(answer.values(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-5)


def test_a_retrace_and_an_eager_comparison_repeat_the_call(tmp_path):
    torch.save(Streams().state_dict(), tmp_path / "weights.pt")
    options = {"weights": tmp_path / "weights.pt", "repo": tmp_path / "models"}
    shapes = ["x=7,4", "state.0=2,N,5", "state.1=2,N,5"]
    first = convert.trace(f"{__file__}:Streams", input_shape=shapes, max_batch_size=4, **options)
    assert convert.trace(f"{__file__}:Streams", **options).signature == first.signature
    location = validate.Location(tmp_path / "models", "local")
    assert validate.compare("pt", "pt", eager=True, location=location).passed


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.up = nn.MaxPool1d(4), nn.Upsample(scale_factor=4)

    def forward(self, x):
        return x - self.up(self.pool(x))


def test_sizes_with_a_step(tmp_path):
    x = torch.randn(2, 3, 44)
    assert_same(published(Hourglass(), tmp_path, "3,8..64/4")(x), Hourglass()(x))
    assert validate.compare("pt", "pt", location=validate.Location(tmp_path, "local")).passed


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_is_served_on_the_cpu(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(6, 3))
    quantized = torch.ao.quantization.quantize_dynamic(model)
    with caplog.at_level("INFO", "triton_parity"):
        artifact = convert.trace(quantized, input_shape="6", repo=tmp_path)
    (group,) = artifact.config.instance_group
    assert group.kind == group.KIND_CPU
    assert "on the CPU only" in caplog.text
    with pytest.raises(InputError, match="on the CPU only"):
        convert.trace(quantized, serving=convert.ServingOptions(device="gpu"), repo=tmp_path)
    with pytest.raises(RefusedError, match="Dynamic quantization takes its scale"):
        convert.trace(quantized, max_batch_size=4, repo=tmp_path)
    groups = convert.trace(model, repo=tmp_path).config.instance_group
    assert all(group.kind != group.KIND_CPU for group in groups)


class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [lambda: nn.Sequential(nn.Linear(4, 3)), LastStep])
def test_a_quantized_state_dict_loads(tmp_path, build):
    trained, fresh = (torch.ao.quantization.quantize_dynamic(build()) for _ in range(2))
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    options = {"weights": tmp_path / "weights.pt", "trust_pickle": True}
    x = torch.randn(1, 6, 4)
    assert_same(published(fresh, tmp_path / "models", "6,4", 0, **options)(x), trained(x))


def test_errors_quote_variable_sizes_as_they_are_typed(tmp_path):
    with pytest.raises(InputError, match=r"Write N,8\.\.64/4 if it is, and N,1,8\.\.64/4"):
        published(nn.ReLU(), tmp_path, "1,8..64/4")
    with pytest.raises(InputError, match=r"(?s)as the shape \[2, 3, \d+\].*give a step"):
        published(Hourglass(), tmp_path, "3,8..64")


class Computes(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.linear, self.dtype = nn.Linear(6, 3, dtype=dtype), dtype
        self.register_buffer("unused", torch.zeros(3, dtype=torch.float16))

    def forward(self, x):
        return self.linear(x.to(self.dtype)).float()


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float32, "fp32"), (torch.float16, "fp16"), (torch.bfloat16, "bf16")]
)
def test_the_precision_is_the_one_that_the_file_computes_in(tmp_path, dtype, name):
    artifact = convert.trace(Computes(dtype), input_shape="6", max_batch_size=4, repo=tmp_path)
    assert artifact.manifest.precision == name


def test_a_model_that_rounds_through_fp8_converts(tmp_path):
    class RoundsToFp8(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).to(torch.float8_e4m3fn).float()

    model = RoundsToFp8(6, 3)
    artifact = convert.trace(model, input_shape="6", max_batch_size=4, repo=tmp_path)
    x = torch.linspace(-2, 2, 12).reshape(2, 6)
    assert torch.equal(torch.jit.load(artifact.path)(x), model(x))


class Scores(nn.Module):
    """One score for each row, which is zero in some rows, and a share of the batch's mean."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        return x[:, :1].relu() + self.share * x.mean()


def test_rounding_in_a_score_near_zero_is_not_taken_for_mixed_rows(tmp_path):
    artifact = convert.trace(Scores(1e-7), input_shape="6", max_batch_size=16, repo=tmp_path)
    assert artifact.signature.max_batch_size == 16


def test_a_single_score_that_mixes_rows_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="rest of its batch"):
        convert.trace(Scores(1e-3), input_shape="6", max_batch_size=16, repo=tmp_path)
