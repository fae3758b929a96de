"""ResNet-20 as ONNX: our file against a plain export and the trace, and INT8 against the trace.

Ratios are medians of five runs. Served models are asked over HTTP by two clients.
"""

import runpy
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import common
import torch

from triton_parity.runtime.onnx import library
from triton_parity.serve import EmbeddedServer, connect

INPUT = "input__0"


def export_plainly(file: Path) -> None:
    """Export the PyTorch model as a user would without this tool."""
    model = runpy.run_path(str(common.CIFAR / "cifar_resnet.py"))["resnet20"]()
    weights = torch.load(common.CIFAR / "resnet20-12fca82f.th", map_location="cpu")["state_dict"]
    model.load_state_dict({key.removeprefix("module."): each for key, each in weights.items()})
    example = (torch.zeros(2, 3, 32, 32),)
    shapes = ({0: "batch"},)
    torch.onnx.export(
        model.eval(), example, file, input_names=[INPUT], dynamic_shapes=shapes, verbose=False
    )


def has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


def main() -> None:
    common.start()
    warnings.simplefilter("ignore")
    onnxruntime = library.load("onnxruntime")
    images = common.images()
    with common.repository() as repo, ExitStack() as stack:
        common.tool("convert", "onnx", "--repo", repo)
        common.tool("convert", "int8", "--data", common.DATA, "--repo", repo)
        files = {"ours": repo / "onnx/1/model.onnx", "plain": repo.parent / "plain.onnx"}
        export_plainly(files["plain"])

        contenders: dict[str, common.Contender] = {}
        for name, file in files.items():
            session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
            for size in (1, 64):
                ask = partial(session.run, None, {INPUT: images[:size]})
                contenders[f"{name} at {size}"] = ask, 1
        trace = torch.jit.load(repo / "pt/1/model.pt")
        contenders["trace at 1"] = partial(trace, torch.from_numpy(images[:1])), 1
        server = stack.enter_context(EmbeddedServer(repo, models=["pt", "onnx", "int8"]))
        for name in ("pt", "onnx", "int8"):
            served = stack.enter_context(connect(name, server.url, repo=repo))
            contenders[f"{name} served"] = partial(served.run, {INPUT: images[:64]}), 2
        with torch.inference_mode():
            runs = [common.take_turns(contenders) for _ in range(common.runs())]

    ratio = partial(common.median_ratio, runs)
    print(f"ONNX / trace, served, batch 64: {ratio('onnx served', 'pt served'):.2f}")
    met = [
        common.verdict(
            "ours / plain export, batch 1", ratio("ours at 1", "plain at 1"), least=0.95
        ),
        common.verdict(
            "ours / plain export, batch 64", ratio("ours at 64", "plain at 64"), least=0.95
        ),
        common.verdict("ours / trace, batch 1", ratio("ours at 1", "trace at 1"), least=2.5),
    ]
    what, int8_gain = "INT8 / trace, served, batch 64", ratio("int8 served", "pt served")
    if has_vnni():
        met.append(common.verdict(what, int8_gain, least=2))
    else:
        print(f"{what}: {int8_gain:.2f} (not judged: the target of 2 is for a CPU with VNNI)")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
