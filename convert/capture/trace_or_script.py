"""Turning a model into a TorchScript file that passes the audit: by tracing, or by scripting."""

import keyword
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_parity.convert.capture import audit, audit_inputs, custom_functions, faulty_line
from triton_parity.convert.capture.audit import EagerModel, Expectation
from triton_parity.convert.capture.branches.op_recorder import OperationRecorder, RecordedRun
from triton_parity.convert.capture.branches.search import FixedDecision, Search, Trace
from triton_parity.convert.capture.branches.size_space import Shapes
from triton_parity.core.errors import InputError, RefusedError, first_line, listing
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import device_passes, script_io
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.sources import flatten_io, load, restore_model
from triton_parity.runtime.sources.flatten_io import Call, CallStyle
from triton_parity.runtime.sources.restore_model import Snapshot

log = logging.getLogger(__name__)


class Method(StrEnum):
    """How a file was made. The value is the `kind` in its manifest."""

    TRACED = "traced"
    SCRIPTED = "scripted"
    IMPORTED = "imported"  # The source was TorchScript already.


@dataclass(frozen=True)
class Failure:
    """Why one method gave no file. `lines` are the model's lines that caused it, if known."""

    problem: str
    lines: list[str] = field(default_factory=list)
    depends_on_size: bool = False


@dataclass(frozen=True)
class Capture:
    model: EagerModel
    batch_limit: int
    expectations: list[Expectation]
    path: Path
    initial_state: Snapshot  # From before the model first ran.
    script: Script | None = None  # A TorchScript form that the source supplied.

    @property
    def example(self) -> Arrays:
        return audit_inputs.example(self.model.call.served, self.batch_limit)

    def write(self) -> Method:
        """Write a file that equals the model to `path`, or raise RefusedError."""
        failures: dict[Method, Failure] = {}
        for method, attempt in self._attempts():
            with restore_model.restoring(self.model.module):
                failure = attempt()
            if failure is None:
                if method is Method.SCRIPTED and Method.TRACED in failures:
                    problem = failures[Method.TRACED].problem
                    log.info("A trace would be wrong (%s), so the model was scripted.", problem)
                return method
            failures.setdefault(method, failure)
        raise self._refusal(failures)

    def _attempts(self) -> list[tuple[Method, Callable[[], Failure | None]]]:
        """Return the methods to try, with the one that is most likely to work first."""
        if isinstance(self.model.module, torch.jit.ScriptModule):
            return [(Method.IMPORTED, self._try_script)]
        traced = [(Method.TRACED, lambda: self._try_trace(Snapshot(self.model.module)))]
        if not self.initial_state.is_current():
            # The model has cached something since it was built, which may suit only some sizes.
            traced.append((Method.TRACED, lambda: self._try_trace(self.initial_state)))
        scripted = [(Method.SCRIPTED, self._try_script)]
        reads_values = any(step.reads_values for step in self.model.record_steps(self.example))
        if reads_values or self.script is not None:
            return [*scripted, *traced]
        return [*traced, *scripted]

    def _try_trace(self, state: Snapshot) -> Failure | None:
        try:
            trace = self._trace(self.example, state)
        except Exception as error:  # The tracer and the user's code raise many types.
            return _compiler_failure(error)
        search = Search(
            inputs=self.model.call.served,
            batch_limit=self.batch_limit,
            trace_at=lambda inputs: self._trace(inputs, state),
            agrees_at=lambda shapes: self._agrees_at(trace.module, shapes),
        )
        if decision := search.find(trace, self.example):
            return _decision_failure(decision)
        return self._save_and_audit(trace.module, traced=True)

    def _trace(self, inputs: Arrays, state: Snapshot) -> Trace:
        runs: list[RecordedRun] = []

        def record(tensors: Sequence[Tensor], compute: Callable[[], list[Tensor]]) -> list[Tensor]:
            inliner = custom_functions.Inliner()
            with inliner.recording(), OperationRecorder(tensors) as recorder:
                outputs = compute()
            # A failed operation leaves an incomplete node in the graph, which crashes the tracer.
            if failures := recorder.run.failures:
                raise RuntimeError(f"it fixes the outcome of a try block, at {failures[0].line}")
            inliner.finish(outputs)
            runs.append(recorder.run)
            return outputs

        eager = self.model.module
        with restore_model.restoring(eager):
            state.restore()
            _rename_classes(eager)
            module = _jit_trace(flatten_io.adapt(eager, self.model.call, record), inputs)
        return Trace(module, runs[0])

    def _agrees_at(self, module: Script, shapes: Shapes) -> bool:
        model, expectations = self.model, []
        for test in audit_inputs.at_shapes(model.module, model.call.served, shapes):
            with suppress(Exception):  # The user's code can reject these values.
                expectations.append(Expectation(test, model.run(test.arrays)))
        return bool(expectations) and not audit.file_difference(model, module, expectations)

    def _try_script(self) -> Failure | None:
        model = self.model.module if self.script is None else self.script
        try:
            with restore_model.restoring(model), script_io.quiet(), torch.no_grad():
                if isinstance(model, torch.jit.ScriptModule):
                    module = script_io.reload(model)
                else:
                    _rename_classes(model)
                    _avoid_nested_tensors(model)
                    module = torch.jit.script(model)
                if not _is_servable(module, self.model.call, self.example):
                    module = _jit_trace(flatten_io.adapt(module, self.model.call), self.example)
        except Exception as error:  # The compiler raises many types.
            return _compiler_failure(error)
        return self._save_and_audit(module, traced=False)

    def _save_and_audit(self, module: Script, *, traced: bool) -> Failure | None:
        try:
            device_passes.make_portable(module, traced=traced)
            script_io.save(module, self.path)
        except RuntimeError as error:
            return _compiler_failure(error)
        saved = _read_back(self.path, module)
        problem = audit.file_difference(self.model, saved, self.expectations)
        return Failure(f"it differs from the model: {problem}") if problem else None

    def _refusal(self, failures: dict[Method, Failure]) -> RefusedError:
        suspects = failures[Method.TRACED].lines if Method.TRACED in failures else []
        message = ["No TorchScript file equals this model, so nothing was published."]
        message += [f"  {each}: {failures[each].problem}" for each in Method if each in failures]
        if not suspects:
            # Look for a line that runs for one batch size and not for another.
            single = self.model.record_steps(self.expectations[0].test.arrays)
            batched = self.model.record_steps(self.example)
            line = faulty_line.first_difference(single, batched, lambda a, b: False)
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
    shapes = audit_inputs.describe(decision.shapes)
    problem = f"it fixes a decision that goes another way for {shapes}"
    if not decision.proven:
        problem = "it fixes a number that has too many values, over the declared sizes, to try each"
    return Failure(problem, decision.lines, depends_on_size=True)


def _avoid_nested_tensors(model: torch.nn.Module) -> None:
    """Keep scripted encoders off their fast path, which gives zeros at padded positions."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def _rename_classes(model: torch.nn.Module) -> None:
    """Replace each class whose name is invalid in TorchScript with a validly named subclass."""
    for kind in {type(module) for module in model.modules()}:
        words = [*kind.__module__.split("."), kind.__name__]
        valid = list(map(script_io.identifier, words))
        if valid == words or issubclass(kind, torch.fx.GraphModule):
            continue
        name = ".".join(["__torch__", *valid])
        fields = {"__module__": kind.__module__, "_jit_override_qualname": name}
        renamed: Any = type(kind.__name__, (kind,), fields)
        for module in model.modules():
            if type(module) is kind:
                module.__class__ = renamed


def _read_back(path: Path, module: Script) -> Script:
    """Load the saved file. If an attribute's name makes it unreadable, say which."""
    try:
        return script_io.load(path)
    except InputError:
        named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        words = {word for name, _ in named for word in name.split(".")}
        bad = [w for w in sorted(words) if re.search(r'[^ -~]|["\\]', w) or keyword.iskeyword(w)]
        if not bad:
            raise
        raise RefusedError(
            f"TorchScript cannot store a module, parameter or buffer named {listing(bad)}.",
            "Use ASCII names that are not Python keywords, in the model and in its weights' keys.",
        ) from None


def _is_servable(script: Script, call: Call, example: Arrays) -> bool:
    """Return whether the backend can call this forward() without an adapter."""
    arguments = script_io.arguments(script)
    names = [spec.name for spec in call.inputs]
    if not call.is_plain or [each.kind for each in arguments] != ["TensorType"] * len(names):
        return False
    if call.style is not CallStyle.POSITIONAL and names != [each.name for each in arguments]:
        return False
    returned: Any = script(*map(script_io.to_torch, example.values()))
    values = returned if isinstance(returned, tuple) else (returned,)
    return all(isinstance(value, torch.Tensor) and value.dim() for value in values)
