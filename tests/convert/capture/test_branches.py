"""A decision that a trace would fix is scripted, or refused with its line."""

import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from triton_parity import convert
from triton_parity.core import RefusedError


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 3, padding=1)


class OneLength(Scriptable):
    def forward(self, x):
        y = self.conv(x)
        if y.size(2) == 137:  # the culprit
            y = -y
        return y.mean(2)


class AfterPooling(Scriptable):
    def forward(self, x):
        y = F.avg_pool1d(self.conv(x), 4)
        if y.shape[-1] % 23 == 0:  # the culprit
            y = y * 2
        return y.mean(2)


class TwoConditions(Scriptable):
    def forward(self, x):
        y = self.conv(x)
        if x.size(0) == 3 and x.size(2) == 77:  # the culprit
            y = y + 1
        return y.mean(2)


class Truncates(Scriptable):
    def forward(self, x):
        steps = min(x.size(2), 199)  # the culprit
        return self.conv(x)[:, :, :steps].sum(2) / 200


class RoundsUp(Scriptable):
    def forward(self, x):
        windows = math.ceil(x.size(2) / 190)  # the culprit
        return self.conv(x).mean(2) * windows


class RareValue(Scriptable):
    def forward(self, x):
        y = self.conv(x).mean(2)
        if (x == 4242).any():  # the culprit
            y = y * 0
        return y


class CountsMatches(Scriptable):
    def forward(self, x):
        y = self.conv(x).mean(2)
        if torch.nonzero(x == 4242).size(0) > 0:  # the culprit
            y = y * 0
        return y


class LoopsOverMatches(Scriptable):
    def forward(self, x):
        y = self.conv(x).mean(2)
        for match in x[x == 4242]:  # the culprit
            y = y + match
        return y


def with_rare_value():
    x = torch.randn(1, 2, 20)
    x[0, 0, 3] = 4242
    return x


OTHER_SIDES = {
    OneLength: lambda: torch.randn(2, 2, 137),
    AfterPooling: lambda: torch.randn(2, 2, 93),
    TwoConditions: lambda: torch.randn(3, 2, 77),
    Truncates: lambda: torch.randn(2, 2, 200),
    RoundsUp: lambda: torch.randn(2, 2, 191),
    RareValue: with_rare_value,
    CountsMatches: with_rare_value,
    LoopsOverMatches: with_rare_value,
}


class Unscriptable(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **_):
        return self.inner(x)


def trace(model, repo, shape="2,8..200", limit=4):
    return convert.trace(model, input_shape=shape, max_batch_size=limit, repo=repo)


@pytest.mark.parametrize("kind", OTHER_SIDES)
def test_the_other_side_of_a_branch_is_in_the_file(tmp_path, kind):
    model = kind().eval()
    file = torch.jit.load(trace(model, tmp_path).path)
    for x in (OTHER_SIDES[kind](), torch.randn(2, 2, 30)):
        torch.testing.assert_close(file(x), model(x))


@pytest.mark.parametrize("kind", OTHER_SIDES)
def test_a_branch_that_cannot_be_scripted_is_refused_with_its_line(tmp_path, kind):
    with pytest.raises(RefusedError, match=r"test_branches\.py:\d+: .*# the culprit"):
        trace(Unscriptable(kind()), tmp_path / "models")
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("kind", "shape", "limit"),
    [
        (OneLength, "2,8..136", 4),
        (OneLength, "2,8..200/2", 4),
        (OneLength, "2,137", 4),
        (AfterPooling, "2,8..91", 4),
        (TwoConditions, "2,8..200", 2),
        (Truncates, "2,8..150", 4),
    ],
)
def test_a_branch_that_the_declared_sizes_cannot_reach_is_traced(tmp_path, kind, shape, limit):
    assert trace(Unscriptable(kind()), tmp_path, shape, limit).manifest.kind == "traced"


class ComparesShapes(Scriptable):
    def forward(self, x, **_):
        return x.sum((1, 2)) * (2 if x.shape[1:] == (77, 131) else 1)


class LooksUpASize(Scriptable):
    def forward(self, x, **_):
        return x.sum((1, 2)) * (2 if x.size(2) in {77, 131} else 1)


class CatchesAnError(Scriptable):
    def forward(self, x):
        try:
            return x.view(x.size(0), -1, 77).sum((1, 2))
        except RuntimeError:
            return x.mean((1, 2))


@pytest.mark.parametrize("kind", [ComparesShapes, LooksUpASize, CatchesAnError])
def test_other_ways_to_branch_on_a_size(tmp_path, kind):
    with pytest.raises(RefusedError, match=r"test_branches\.py:\d+"):
        trace(kind(), tmp_path, "8..200,8..200")


class ChecksItsInput(Scriptable):
    def forward(self, x):
        assert not x.isnan().any()
        if x.size(2) > 500 or x.isinf().any():
            raise ValueError(f"{x.size(2)} steps are too many")
        if x.abs().max() > 1e6:
            print("large values")  # noqa: T201
        return self.conv(x).mean(2)


class UsesSizes(Scriptable):
    def forward(self, x):
        batch, _, steps = x.shape
        y = self.conv(x)[:, :, : steps - 1].reshape(batch, 3, steps - 1)
        y = F.pad(y, (0, (4 - steps % 4) % 4)) * torch.ones(batch, 1, 1)
        return F.interpolate(y, size=steps * 2).narrow(2, 0, steps).sum(2) / steps**0.5


class Resizes(Scriptable):
    def forward(self, x):
        return self.conv(torchvision.transforms.functional.resize(x.data, [2, 64])).mean(2)


@pytest.mark.parametrize("kind", [ChecksItsInput, UsesSizes, Resizes])
def test_checks_and_arithmetic_on_sizes_are_not_branches(tmp_path, kind):
    model, x = Unscriptable(kind()).eval(), torch.randn(3, 2, 64)
    torch.testing.assert_close(torch.jit.load(trace(model, tmp_path).path)(x), model(x))


class Detects(Scriptable):
    def forward(self, x):
        rows = self.conv(x)[0].T
        rows = rows[rows[:, 2] > 0.3]
        if rows.shape[1] > 3:
            rows = rows[:, :3]
        left, top, scores = rows.unbind(1)
        boxes = torch.stack([left, top, left + 1, top + 1], 1)
        return boxes[torchvision.ops.batched_nms(boxes, scores, (left > 0).long(), 0.5)]


def test_only_the_size_that_the_data_decide_counts_as_data(tmp_path):
    model = Unscriptable(Detects()).eval()
    file = torch.jit.load(trace(model, tmp_path, limit=0).path)
    for x in (torch.zeros(1, 2, 8), torch.randn(1, 2, 150)):
        torch.testing.assert_close(file(x), model(x))


class ReadsOnlyTheShape(nn.Module):
    def forward(self, x):
        return torch.ones_like(x).sum(1)


def test_a_file_that_ignores_its_input_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="ignore its input"):
        trace(ReadsOnlyTheShape(), tmp_path)


class MaskedByPadId(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 4, padding_idx=4321)

    def forward(self, tokens):
        starts_padded = tokens[:, :1] == 4321
        if torch.jit.is_tracing():
            return self.table(tokens).sum(1)
        return self.table(tokens).sum(1) + starts_padded


def test_test_inputs_are_padded_on_the_left_with_the_models_pad_id(tmp_path):
    with pytest.raises(RefusedError, match="left padding with id 4321"):
        trace(Unscriptable(MaskedByPadId()), tmp_path, "4..20:int64")
