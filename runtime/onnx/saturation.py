"""Finding the INT8 layers that an x86 CPU without VNNI gets wrong.

There, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits. With weights of 8 bits the sum
saturates, and there is no error. With 7 bits it always fits.
"""

from pathlib import Path

import numpy as np

from triton_parity.core import files
from triton_parity.core.triton.config import Config
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import library, sessions

# The largest weight w for which 2 x 255 x w fits into 16 signed bits.
_LARGEST_SAFE_WEIGHT = 64
# For each integer kernel that multiplies matrices, the position of its weights among its inputs.
_WEIGHTS_AT = {
    "QLinearConv": 3,
    "QLinearMatMul": 3,
    "QGemm": 3,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
    "DynamicQuantizeLSTM": 1,
    "QAttention": 1,
}


def layers_at_risk(path: Path, config: Config) -> int:
    """Count the layers that would saturate. Raises what `sessions.open_session` does.

    The optimiser decides which Q/DQ pairs become integer kernels, so it is its graph that counts.
    """
    to_array = library.load("onnx").numpy_helper.to_array
    with files.temporary_folder() as folder:
        optimized = folder / "optimized.onnx"
        sessions.open_session(path, config, exact_int8=False, save_to=optimized)
        model = graphs.load(optimized)
        weights = {each.name: each for each in model.graph.initializer}
        kernels = (node for node in graphs.nodes(model) if node.op_type in _WEIGHTS_AT)
        names = (node.input[_WEIGHTS_AT[node.op_type]] for node in kernels)
        arrays = (to_array(weights[name], str(folder)) for name in names if name in weights)
        return sum(map(_is_too_wide, arrays))


def _is_too_wide(weights: np.ndarray) -> bool:
    if weights.dtype != np.int8:
        return False
    return max(int(weights.max(initial=0)), -int(weights.min(initial=0))) > _LARGEST_SAFE_WEIGHT
