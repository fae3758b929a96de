"""A TensorRT plan: an engine by itself, which only NVIDIA's image can serve."""

from triton_parity.core.triton import config as configs
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.runtime.formats.format import Contents, Format

PLAN = Format(
    name="plan",
    description="a TensorRT plan",
    backend="tensorrt",
    platform=configs.PLAN,
    filename="model.plan",
    how_to_make="Make one with `convert trt --format plan`.",
    matches=tensorrt_engine.is_plan,
    matches_all=False,  # The magic number is undocumented.
    check=lambda file: tensorrt_engine.check(file, tensorrt_engine.engines_in(file.path)),
    describe=lambda path: Contents(engines=tuple(tensorrt_engine.engines_in(path))),
)
