"""Turning a model into a TorchScript file that passes the audit: by tracing, or by scripting."""

import keyword
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_parity.convert.capture import audit, blame, custom_functions, test_inputs
from triton_parity.convert.capture.audit import Expectation, Subject
from triton_parity.convert.capture.branches import search as branches
from triton_parity.convert.capture.branches.op_recorder import Recorder, Tape
from triton_parity.convert.capture.branches.search import FixedDecision, Trace
from triton_parity.convert.capture.branches.size_space import Shapes
from triton_parity.core.errors import InputError, RefusedError, first_line, listing
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import device_passes, script_io
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.sources import flatten_io, load, restore_model
from triton_parity.runtime.sources.restore_model import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """Why one route gave no file. `lines` are those of the model that are to blame, if known."""

    problem: str
    lines: list[str] = field(default_factory=list)
    depends_on_size: bool = False


@dataclass(frozen=True)
class Capture:
    """`script` is a TorchScript form that the source brought. `unused` is the model's state before
    it first ran."""

    subject: Subject
    batch_limit: int
    expectations: Sequence[Expectation]
    path: Path
    unused: Snapshot
    script: Script | None = None

    @property
    def example(self) -> Arrays:
        return test_inputs.example(self.subject.call.served, self.batch_limit)

    def write(self) -> str:
        """Write the file to `path`, and return how it was made: traced, scripted or imported."""
        failures: dict[str, Failure] = {}
        for kind, attempt in self._routes():
            with restore_model.restoring(self.subject.model):
                failure = attempt()
            if failure is None:
                if kind == "scripted" and "traced" in failures:
                    problem = failures["traced"].problem
                    log.info("A trace would be wrong (%s), so the model was scripted.", problem)
                return kind
            failures.setdefault(kind, failure)
        raise self._refusal(failures)

    def _routes(self) -> list[tuple[str, Callable[[], Failure | None]]]:
        if isinstance(self.subject.model, torch.jit.ScriptModule):
            return [("imported", self._try_script)]
        traced = [("traced", lambda: self._try_trace(Snapshot(self.subject.model)))]
        if not self.unused.is_current():
            # What the model has cached by now may hold for some sizes only.
            traced.append(("traced", lambda: self._try_trace(self.unused)))
        scripted = [("scripted", self._try_script)]
        reads_values = any(step.escapes for step in self.subject.watch(self.example))
        if reads_values or self.script is not None:
            return [*scripted, *traced]
        return [*traced, *scripted]

    def _try_trace(self, state: Snapshot) -> Failure | None:
        try:
            trace = self._trace(self.example, state)
        except Exception as error:  # The tracer and the user's code raise many types.
            return _compiler_failure(error)
        search = branches.Search(
            self.subject.call.served,
            self.batch_limit,
            trace_at=lambda inputs: self._trace(inputs, state),
            agrees_at=lambda shapes: self._agrees_at(trace.module, shapes),
        )
        if decision := search.find(trace, self.example):
            return _decision_failure(decision)
        return self._save_and_audit(trace.module, traced=True)

    def _trace(self, inputs: Arrays, state: Snapshot) -> Trace:
        tapes: list[Tape] = []

        def record(tensors: Sequence[Tensor], compute: Callable[[], list[Tensor]]) -> list[Tensor]:
            inliner = custom_functions.Inliner()
            with inliner.watching(), Recorder(tensors) as recorder:
                outputs = compute()
            # The failed operation is in the graph, half made, and the tracer would crash on it.
            if failures := recorder.tape.failures:
                raise RuntimeError(f"it fixes the outcome of a try block, at {failures[0].line}")
            inliner.finish(outputs)
            tapes.append(recorder.tape)
            return outputs

        model = self.subject.model
        with restore_model.restoring(model):
            state.restore()
            _rename_classes(model)
            module = _jit_trace(flatten_io.adapt(model, self.subject.call, record), inputs)
        return Trace(module, tapes[0])

    def _agrees_at(self, module: Script, shapes: Shapes) -> bool:
        pads = test_inputs.pad_ids(self.subject.model)
        expectations = []
        for probe in test_inputs.at_shapes(self.subject.call.served, shapes, pads):
            with suppress(Exception):  # The user's code can reject these values.
                expectations.append(Expectation(probe, self.subject.run(probe.inputs)))
        return bool(expectations) and not audit.mismatch(self.subject, module, expectations)

    def _try_script(self) -> Failure | None:
        model = self.subject.model if self.script is None else self.script
        try:
            with restore_model.restoring(model), script_io.quiet(), torch.no_grad():
                if isinstance(model, torch.jit.ScriptModule):
                    module = script_io.reload(model)
                else:
                    _rename_classes(model)
                    _avoid_nested_tensors(model)
                    module = torch.jit.script(model)
                if not _is_servable(module, self.subject, self.example):
                    module = _jit_trace(flatten_io.adapt(module, self.subject.call), self.example)
        except Exception as error:  # The compiler raises many types.
            return _compiler_failure(error)
        return self._save_and_audit(module, traced=False)

    def _save_and_audit(self, module: Script, *, traced: bool) -> Failure | None:
        try:
            device_passes.make_portable(module, traced=traced)
            script_io.save(module, self.path)
        except RuntimeError as error:
            return _compiler_failure(error)
        problem = audit.mismatch(self.subject, _read_back(self.path, module), self.expectations)
        return Failure(f"it differs from the model: {problem}") if problem else None

    def _refusal(self, failures: dict[str, Failure]) -> RefusedError:
        suspects = failures["traced"].lines if "traced" in failures else []
        message = ["No TorchScript file equals this model, so nothing was published."]
        message += [f"  {kind}: {failures[kind].problem}" for kind in sorted(failures)[::-1]]
        if not suspects:
            one = self.subject.watch(self.expectations[0].probe.inputs)
            line = blame.first_difference(one, self.subject.watch(self.example), lambda a, b: False)
            suspects = [line] if line else []
        if not suspects:
            return RefusedError("\n".join(message), "Rewrite that part, or make it scriptable.")
        message.append("A trace turns what these lines compute into constants:")
        message += [f"  {line}" for line in suspects[:5]]
        hint = (
            "Compute it with torch operations (torch.where for a branch, x.size(0) for len(x)), "
            "or make the model scriptable."
        )
        if any(failure.depends_on_size for failure in failures.values()):
            hint += (
                " Or declare only sizes that take one path: a narrower range, a step as in "
                "32..128/16, or a lower --max-batch-size."
            )
        return RefusedError("\n".join(message), hint)


def _jit_trace(module: torch.nn.Module, inputs: Arrays) -> Script:
    tensors = tuple(map(script_io.to_torch, inputs.values()))
    with script_io.quiet(), torch.no_grad():
        return torch.jit.trace(module, tensors, check_trace=False)


def _compiler_failure(error: Exception) -> Failure:
    place = re.search(r'File "(.*?)", line (\d+)', str(error))
    where = f" ({place[1]}:{place[2]})" if place else load.user_line(error)
    return Failure(first_line(error).rstrip(".:") + where)


def _decision_failure(decision: FixedDecision) -> Failure:
    if decision.shapes is None:
        return Failure("it fixes a decision that depends on the input's values", decision.lines)
    problem = (
        f"it fixes a decision that goes another way for {test_inputs.describe(decision.shapes)}"
    )
    if not decision.proven:
        problem = "it fixes a number that has too many values, over the declared sizes, to try each"
    return Failure(problem, decision.lines, depends_on_size=True)


def _avoid_nested_tensors(model: torch.nn.Module) -> None:
    """Scripted, an encoder would take its fused path, which gives zeros at padded positions."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def _rename_classes(model: torch.nn.Module) -> None:
    """Give each module whose class TorchScript cannot spell a subclass that it can."""
    for kind in {type(module) for module in model.modules()}:
        words = [*kind.__module__.split("."), kind.__name__]
        plain = list(map(script_io.identifier, words))
        if plain == words or issubclass(kind, torch.fx.GraphModule):
            continue
        name = ".".join(["__torch__", *plain])
        fields = {"__module__": kind.__module__, "_jit_override_qualname": name}
        renamed: Any = type(kind.__name__, (kind,), fields)
        for module in model.modules():
            if type(module) is kind:
                module.__class__ = renamed


def _read_back(path: Path, module: Script) -> Script:
    try:
        return script_io.load(path)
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


def _is_servable(script: Script, subject: Subject, example: Arrays) -> bool:
    """Whether the backend can call this forward() as it is."""
    arguments, call = script_io.arguments(script), subject.call
    names = [spec.name for spec in call.inputs]
    if not call.is_plain or [each.kind for each in arguments] != ["TensorType"] * len(names):
        return False
    if call.style != "position" and names != [argument.name for argument in arguments]:
        return False
    returned: Any = script(*map(script_io.to_torch, example.values()))
    values = returned if isinstance(returned, tuple) else (returned,)
    return all(isinstance(value, torch.Tensor) and value.dim() for value in values)
