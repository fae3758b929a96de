"""Judge the sound and faulty sets with each candidate in FP16 on a real GPU.

    python tests/programs/gpu_verdicts.py [--aoti] [SET[/CASE-PREFIX] ...]

The sets are `own` (tests/conversions.py), and `zoo` and `tasks` from the reference material. The
reference runs in FP32 on the CPU. Each candidate runs with PyTorch's FP16 kernels, with those and
FP16 sums, and with `--aoti` as an AOTInductor package. A case keeps the label that it has.
"""

import copy
import functools
import logging
import multiprocessing
import os
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

sys.path.insert(0, str(Path(__file__).parents[1]))
import conversions
from helpers import SHARED

from triton_parity import convert, validate
from triton_parity.cli import demo_model
from triton_parity.runtime.local import ModuleRunner, open_runner


@dataclass
class Case:
    reference: nn.Module
    candidate: nn.Module
    data: dict | None
    truth: str
    shapes: object
    batch: int


def to_gpu(value):
    if isinstance(value, list | tuple) and any(isinstance(each, torch.Tensor) for each in value):
        return [to_gpu(each) for each in value]
    if not isinstance(value, torch.Tensor) or not value.dim():
        return value
    return value.to("cuda", torch.half if value.dtype == torch.float32 else value.dtype)


class HalfArguments(TorchFunctionMode):
    """Also converts the tensors that `.half().cuda()` cannot reach, such as those in closures."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ != "__get__":
            args = [to_gpu(each) for each in args]
        return function(*args, **(kwargs or {}))


class InHalf(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model).cuda()
        if all(each.dtype != torch.bfloat16 for each in self.model.parameters()):
            self.model.half()

    def forward(self, *inputs):
        with HalfArguments():
            answer = self.model(*map(to_gpu, inputs))
        outputs = answer.values() if isinstance(answer, dict) else [answer]
        return tuple(each.float() if each.is_floating_point() else each for each in outputs)


@functools.cache
def tasks():
    return runpy.run_path(str(SHARED / "tasks" / "cases.py"))["CASES"]


@functools.cache
def zoo():
    sys.path.insert(0, str(SHARED / "faults"))
    import zoo as module

    module.trace = lambda model: model
    return module


def case_names():
    own = [name for name, case in conversions.CASES.items() if case.build]
    sets = {"tasks": tasks(), "zoo": zoo().SOUND | zoo().FAULTY, "own": own}
    return [f"{group}/{name}" for group, names in sets.items() for name in names]


def build_case(title):
    group, name = title.split("/")
    if group == "tasks":
        case = tasks()[name]()
        candidate = case.reference if case.candidate == "twin" else case.candidate
        return Case(case.reference, candidate.eval(), case.data, case.truth, *case[-2:])
    if group == "own":
        with torch.enable_grad():
            model = demo_model.train()
        data = {"input__0": conversions.images(1000, seed=1)[0].numpy()}
        truth = conversions.CASES[name].verdict
        return Case(model, conversions.build(name, model), data, truth, "3,32,32", 16)
    module = zoo()
    pixels = np.load(SHARED / "cifar10" / "cifar10-test.npz")["images"][:1000] / 255
    images = (pixels - module.cifar_resnet.MEAN) / module.cifar_resnet.STD
    data = {"input__0": images.transpose(0, 3, 1, 2).astype("f4")}
    # A frozen module cannot be cast, so that case is the plain model.
    candidate = module.resnet() if name == "frozen" else (module.SOUND | module.FAULTY)[name]()
    truth = "pass" if name in module.SOUND else "fail"
    return Case(module.resnet(), candidate, data, truth, "3,32,32", 64)


def compile_aoti(model, signature):
    rows = min(signature.batch_limit, 3)
    sizes, example = [], []
    for spec in signature.inputs:
        varies = [signature.batch_limit > 1, *(size == -1 for size in spec.shape)]
        sizes.append({axis: torch.export.Dim.AUTO for axis, flag in enumerate(varies) if flag})
        shape = [rows, *(allowed[len(allowed) // 2] for allowed in spec.sizes)]
        example.append(torch.from_numpy(np.ones(shape, spec.numpy_type)).cuda())
    program = torch.export.export(model, tuple(example), dynamic_shapes={"inputs": tuple(sizes)})
    package = torch._inductor.aoti_compile_and_package(program)
    compiled = torch._inductor.aoti_load_package(package)
    return lambda *inputs: compiled(*inputs)


def judge(job):
    """Return the case's label, and the verdict or the reason why there is none."""
    title, variant = job
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_fp16_accumulation = variant == "sums"
    case = build_case(title)
    with tempfile.TemporaryDirectory() as repo:
        artifact = convert.trace(
            case.reference.eval(), input_shape=case.shapes, max_batch_size=case.batch, repo=repo
        )
        try:
            model = InHalf(case.candidate)
            run = compile_aoti(model, artifact.signature) if variant == "aoti" else model.forward
            candidate = ModuleRunner(run, artifact.signature, variant, "cuda")
        except Exception as error:
            return title, variant, case.truth, "not built", repr(error)[:150]
        (result,) = validate.compare(
            open_runner(artifact, "cpu"),
            [candidate],
            data=case.data and [case.data],
            data_options=validate.DataOptions(preprocessed=True),
            location=validate.Location(repo),
        ).candidates
    if errors := [each.detail for each in result.checks if each.name == "answers"]:
        return title, variant, case.truth, "did not run", errors[0][-150:]
    bounded = [each for each in result.checks if each.limit and not each.at_least]
    nearest = max(bounded, key=lambda each: each.value / each.limit, default=None)
    remark = f"{nearest.name} at {nearest.value / nearest.limit:.2f}" if nearest else ""
    failed = sorted({each.name for each in result.checks if each.failed})
    return title, variant, case.truth, result.verdict, f"{remark} {' '.join(failed)}"


def judge_or_report(job):
    try:
        return judge(job)
    except Exception as error:
        return *job, "unknown", "error", repr(error)[:300]


def main(arguments):
    prefixes = tuple(each for each in arguments if each != "--aoti") or ("",)
    variants = ["native", "sums", *(["aoti"] if "--aoti" in arguments else [])]
    titles = [title for title in case_names() if title.startswith(prefixes)]
    jobs = [(title, variant) for variant in variants for title in titles]
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    counts = Counter()
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        for title, variant, truth, verdict, remark in pool.imap_unordered(judge_or_report, jobs):
            outcome = "right" if verdict == truth else f"WRONG ({verdict})"
            print(f"{title} {variant} [{truth}]: {outcome}; {remark}", flush=True)
            counts[title.split("/")[0], variant, truth, verdict] += 1
    for (group, variant, truth, verdict), count in sorted(counts.items()):
        print(f"{group} {variant}: labelled {truth}, {verdict}: {count}")


if __name__ == "__main__":
    main(sys.argv[1:])
