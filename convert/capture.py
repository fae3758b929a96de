"""Turning a model into a TorchScript file that passes the audit: by tracing, or by scripting."""

import keyword
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from triton_parity.convert import audit, spy
from triton_parity.convert.audit import Expectation, Subject
from triton_parity.core.errors import InputError, RefusedError, first_line, listing
from triton_parity.core.signature import Arrays
from triton_parity.runtime import adapter, jitgraph, sources, torchscript
from triton_parity.runtime.hubs import Loaded
from triton_parity.runtime.torchscript import Script

log = logging.getLogger(__name__)


def capture(
    loaded: Loaded,
    subject: Subject,
    example: Arrays,
    expectations: Sequence[Expectation],
    path: Path,
) -> str:
    """Write the file to `path`, and return how it was made: traced, scripted or imported."""
    escapes = [step.line for step in subject.watch(example) if step.escapes]
    if isinstance(loaded.model, torch.jit.ScriptModule):
        routes = ["imported"]
    elif escapes or loaded.script is not None:
        # No set of probes is sure to reach every branch on the data, so a script is safer.
        routes = ["scripted", "traced"]
    else:
        routes = ["traced", "scripted"]
    problems, suspects = {}, list(escapes)
    for route in routes:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                module = _convert(route, loaded, subject, example)
                jitgraph.follow_input_device(module)
                torchscript.save(module, path)
        except OSError as error:
            if error.errno:
                raise
            problems[route] = first_line(error)
            continue
        except Exception as error:  # The compiler raises many types.
            place = re.search(r'File "(.*?)", line (\d+)', str(error))
            problems[route] = first_line(error).rstrip(".:") + (
                f" ({place[1]}:{place[2]})" if place else ""
            )
            continue
        warned = [
            spy.describe_line(each.filename, each.lineno)
            for each in caught
            if issubclass(each.category, torch.jit._trace.TracerWarning)
            if not jitgraph.is_library_file(each.filename)
        ]
        suspects += warned
        if problem := audit.mismatch(subject, _read_back(path, module), expectations):
            problems[route] = f"it differs from the model: {problem}"
            continue
        if "traced" in problems:
            log.info("A trace would be wrong (%s), so the model was scripted.", problems["traced"])
        elif route == "traced" and (baked := [line for line in escapes if line in warned]):
            log.warning(
                "This line hands a tensor's values to Python, which a trace cannot follow. It made "
                "no difference on any probe; --data tries your own inputs too.\n  %s",
                baked[0],
            )
        return route
    raise _refusal(problems, list(dict.fromkeys(suspects)), expectations, subject, example)


def _convert(route: str, loaded: Loaded, subject: Subject, example: Arrays) -> Script:
    model = loaded.script if route == "scripted" and loaded.script is not None else loaded.model
    if not isinstance(model, torch.fx.GraphModule):
        model = sources.duplicate(model)
        _rename_classes(model)
    if route == "scripted":
        model = torch.jit.script(model)
    tensors = tuple(map(torchscript.to_torch, example.values()))
    with torch.no_grad():
        if route != "traced" and _is_servable(model, subject, tensors):
            return model
        module = adapter.adapt(model, subject.call)
        return torch.jit.trace(module, tuple(t.clone() for t in tensors), check_trace=False)


def _rename_classes(model: torch.nn.Module) -> None:
    """Give each module whose class TorchScript cannot spell a subclass that it can."""
    for kind in {type(module) for module in model.modules()}:
        words = [*kind.__module__.split("."), kind.__name__]
        plain = list(map(torchscript.identifier, words))
        if plain == words:
            continue
        name = ".".join(["__torch__", *plain])
        fields = {"__module__": kind.__module__, "_jit_override_qualname": name}
        renamed: Any = type(kind.__name__, (kind,), fields)
        for module in model.modules():
            if type(module) is kind:
                module.__class__ = renamed


def _read_back(path: Path, module: Script) -> Script:
    try:
        return torchscript.load(path)
    except InputError:
        named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        words = {word for name, _ in named for word in name.split(".")}
        odd = [w for w in sorted(words) if re.search(r'[^ -~]|["\\]', w) or keyword.iskeyword(w)]
        if not odd:
            raise
        raise RefusedError(
            f"TorchScript cannot store a module, parameter or buffer named {listing(odd)}.",
            "Use ASCII names that are no Python keywords, in the model and in its weights' keys.",
        ) from None


def _is_servable(script: Script, subject: Subject, tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether the backend can call this forward() as it is."""
    arguments, call = torchscript.arguments(script), subject.call
    names = [spec.name for spec in call.inputs]
    if call.pixels or [argument.kind for argument in arguments] != ["TensorType"] * len(names):
        return False
    if call.style != "position" and names != [argument.name for argument in arguments]:
        return False
    returned: Any = script(*(tensor.clone() for tensor in tensors))
    values = returned if isinstance(returned, tuple) else (returned,)
    return all(isinstance(value, torch.Tensor) and value.dim() for value in values)


def _refusal(
    problems: dict[str, str],
    suspects: list[str],
    expectations: Sequence[Expectation],
    subject: Subject,
    example: Arrays,
) -> RefusedError:
    if not suspects:
        # A Python loop over the batch raises no warning; its line runs a different number of times.
        steps = subject.watch(example), subject.watch(expectations[0].probe.inputs)
        suspects = list(filter(None, [spy.first_difference(*steps[::-1], lambda a, b: False)]))
    lines = [f"\n  {route}: {problem}" for route, problem in sorted(problems.items(), reverse=True)]
    lines += ["\nA trace turns what these lines compute into constants:"] * bool(suspects)
    lines += [f"\n  {line}" for line in suspects[:5]]
    return RefusedError(
        f"No TorchScript file equals this model, so nothing was published.{''.join(lines)}",
        "Compute it with torch operations (torch.where for a branch, x.size(0) for len(x)), "
        "or make that part scriptable.",
    )
