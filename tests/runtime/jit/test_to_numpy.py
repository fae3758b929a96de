from types import SimpleNamespace

import pytest
import torch

from triton_parity.runtime import free_memory
from triton_parity.runtime.jit import script_io


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[:1].expand(4, 3), lambda x: x[:0]]
)
def test_an_output_is_a_contiguous_copy(view):
    buffer = torch.arange(6.0).reshape(2, 3)
    expected = view(buffer).tolist()
    array = script_io.to_numpy(view(buffer))
    buffer.zero_()
    assert array.tolist() == expected
    assert array.flags.c_contiguous and array.flags.writeable


@pytest.mark.parametrize(("mib", "releases"), [(1, 0), (16, 1)])
def test_free_memory_is_released_only_after_a_large_output(monkeypatch, mib, releases):
    calls = []
    monkeypatch.setattr(
        free_memory.ctypes, "CDLL", lambda _: SimpleNamespace(malloc_trim=calls.append)
    )
    script_io.to_numpy(torch.zeros(mib << 20, dtype=torch.uint8))
    assert len(calls) == releases
