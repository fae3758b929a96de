"""Checks of an ensemble's wiring, alone and against the models of its steps."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton_parity.core.errors import suggest
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error
from triton_parity.validate.measure.match_tensors import shapes_agree

_RULE = "ensemble"


def check(config: Config) -> Iterator[Finding]:
    """Check an ensemble's config without looking at the models of its steps."""
    steps = config.ensemble_scheduling.step
    if config.platform != "ensemble":
        if config.HasField("ensemble_scheduling"):
            message = "the config has ensemble_scheduling, but its platform is not ensemble"
            yield error(_RULE, message, 'Write platform: "ensemble".')
        return
    if not steps:
        yield error(_RULE, "the ensemble has no step", "Add ensemble_scheduling { step [ ... ] }.")
        return
    fields_set = {field.name for field, _ in config.ListFields()}
    for name in ("instance_group", "optimization", "model_warmup"):
        if name in fields_set:
            yield error(_RULE, f"an ensemble cannot have {name}", "Set it on the steps' models.")
    for step in steps:
        if not (step.model_name and step.input_map and step.output_map):
            message = f"the step '{step.model_name}' is incomplete"
            yield error(_RULE, message, "Give model_name, input_map and output_map.")
    yield from _check_data_flow(config)


def _check_data_flow(config: Config) -> Iterator[Finding]:
    """Check that each tensor is written once, is read, and can be computed from the inputs."""
    written: Counter[str] = Counter()
    read: set[str] = set()
    for step in config.ensemble_scheduling.step:
        written.update(step.output_map.values())
        read.update(step.input_map.values())
    inputs = {tensor.name for tensor in config.input}
    outputs = {tensor.name for tensor in config.output}
    for name, count in sorted(written.items()):
        if count > 1:
            yield error(_RULE, f"several outputs are mapped to '{name}'", "Give each its own name.")
    for name in sorted(inputs - read):
        yield error(_RULE, f"no step reads the input '{name}'", "Map it, or remove it.")
    computable = _computable(config.ensemble_scheduling.step, inputs)
    for name in sorted((read | outputs) - computable):
        cause = "needs a tensor that is never computed" if name in written else "is never written"
        fix = suggest(name, sorted(computable)) or "Map an output to it."
        yield error(_RULE, f"the tensor '{name}' {cause}", fix)
    for name in sorted(set(written) - read - outputs):
        message = f"the tensor '{name}' is written but never used"
        yield error(_RULE, message, "Remove it from output_map.")


def _computable(steps: Sequence[Any], inputs: set[str]) -> set[str]:
    """Return the inputs, and every tensor that the steps can compute from them."""
    ready = set(inputs)
    for _ in steps:  # No chain is longer than the number of steps.
        for step in steps:
            if ready.issuperset(step.input_map.values()):
                ready.update(step.output_map.values())
    return ready


@dataclass(frozen=True)
class _Tensor:
    """An ensemble's tensor as one model declares it. `tensor` is that config's entry."""

    tensor: Any
    dims: tuple[int, ...]
    batched: bool
    owner: str

    @property
    def full_dims(self) -> tuple[int, ...]:
        return (-1, *self.dims) if self.batched else self.dims

    def __str__(self) -> str:
        return f"{configs.type_name(self.tensor)} {list(self.dims)} in {self.owner}"


def _own_tensor(ensemble: Config, tensor: Any) -> _Tensor:
    """Describe an ensemble's own input or output. Its steps see the tensor after `reshape`."""
    owner = "the ensemble, after its reshape" if tensor.HasField("reshape") else "the ensemble"
    batched = bool(ensemble.max_batch_size)
    return _Tensor(tensor, configs.model_dims(tensor), batched=batched, owner=owner)


def check_members(config: Config, models: Mapping[str, Config | None]) -> Iterator[Finding]:
    """Check each step against its model's config, which is None in `models` if unreadable."""
    declared = {t.name: _own_tensor(config, t) for t in (*config.input, *config.output)}
    for step in config.ensemble_scheduling.step:
        name = step.model_name
        if name not in models:
            message = f"the step's model '{name}' is not in the repository"
            yield error(_RULE, message, suggest(name, models))
            continue
        member = models[name]
        if member is None or not (member.input and member.output):
            continue
        if 0 < member.max_batch_size < config.max_batch_size:
            sizes = f"{member.max_batch_size}, but the ensemble's is {config.max_batch_size}"
            message = f"the max_batch_size of '{name}' is {sizes}"
            yield error(_RULE, message, "Lower the ensemble's max_batch_size.")
        yield from _check_step(step, member, declared)


def _check_step(step: Any, member: Config, declared: dict[str, _Tensor]) -> Iterator[Finding]:
    """Check a step's tensors against `declared`, and add those that are not in it yet."""
    name, batched = step.model_name, bool(member.max_batch_size)
    for tensor in member.input:
        if tensor.name not in step.input_map and not tensor.optional:
            message = f"nothing is mapped to '{tensor.name}' of '{name}'"
            yield error(_RULE, message, "Add it to input_map.")
    for tensors, mapping in ((member.input, step.input_map), (member.output, step.output_map)):
        own = {tensor.name: tensor for tensor in tensors}
        for key, shared in sorted(mapping.items()):
            if key not in own:
                yield error(_RULE, f"'{name}' has no tensor '{key}'", suggest(key, own))
                continue
            # The ensemble sees a member's `dims`; the member's `reshape` is internal to it.
            actual = _Tensor(own[key], tuple(own[key].dims), batched=batched, owner=f"'{name}'")
            expected = declared.setdefault(shared, actual)
            if _conflict(expected, actual):
                yield error(_RULE, f"'{shared}' is {actual}, but {expected}", "Make them agree.")


def _conflict(expected: _Tensor, actual: _Tensor) -> bool:
    """Return whether two complete declarations differ in type or in shape."""
    if not all(each.tensor.data_type and each.tensor.dims for each in (expected, actual)):
        return False
    same_dims = shapes_agree(expected.dims, actual.dims)
    same_shape = same_dims or shapes_agree(expected.full_dims, actual.full_dims)
    return bool(expected.tensor.data_type != actual.tensor.data_type) or not same_shape
