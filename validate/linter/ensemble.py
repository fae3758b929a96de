"""An ensemble's wiring, by itself and against the models that it names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from triton_parity.core.errors import suggest
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error

_RULE = "ensemble"


def check(config: Config) -> Iterator[Finding]:
    steps = config.ensemble_scheduling.step
    if config.platform != "ensemble":
        if config.HasField("ensemble_scheduling"):
            yield error(_RULE, "it has ensemble_scheduling", 'Write platform: "ensemble".')
        return
    if not steps:
        yield error(_RULE, "the ensemble has no step", "Add ensemble_scheduling { step [ ... ] }.")
        return
    extras = {
        "instance_group": config.instance_group,
        "optimization": config.HasField("optimization"),
        "model_warmup": config.model_warmup,
    }
    for field in (name for name, present in extras.items() if present):
        yield error(_RULE, f"an ensemble cannot have {field}", "Set it on the models of its steps.")
    for step in steps:
        if not (step.model_name and step.input_map and step.output_map):
            yield error(
                _RULE,
                f"the step '{step.model_name}' is incomplete",
                "Give model_name, input_map and output_map.",
            )
    written = [name for step in steps for name in step.output_map.values()]
    read = {name for step in steps for name in step.input_map.values()}
    ready = {tensor.name for tensor in config.input}
    for name in sorted({name for name in written if written.count(name) > 1}):
        yield error(
            _RULE, f"more than one output is mapped to '{name}'", "Give each its own tensor."
        )
    for name in sorted(ready - read):
        yield error(_RULE, f"no step reads the input '{name}'", "Map it, or remove it.")
    for _ in steps:
        ready |= {
            n for s in steps if set(s.input_map.values()) <= ready for n in s.output_map.values()
        }
    outputs = {tensor.name for tensor in config.output}
    for name in sorted((read | outputs) - ready):
        cause = "waits on a tensor that never comes" if name in written else "is written by no step"
        yield error(
            _RULE,
            f"the tensor '{name}' {cause}",
            suggest(name, sorted(ready)) or "Map an output to it.",
        )
    for name in sorted(set(written) - read - outputs):
        yield error(
            _RULE, f"the tensor '{name}' is written and never used", "Remove it from output_map."
        )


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
    """Triton holds the steps to an ensemble's `reshape`, where it has one."""
    owner = "the ensemble, after its reshape" if tensor.HasField("reshape") else "the ensemble"
    return _Tensor(tensor, configs.model_dims(tensor), bool(ensemble.max_batch_size), owner)


def check_members(config: Config, models: Mapping[str, Config | None]) -> Iterator[Finding]:
    """`models` has None for a model whose tensors only the server can tell."""
    declared = {t.name: _own_tensor(config, t) for t in (*config.input, *config.output)}
    for step in config.ensemble_scheduling.step:
        name = step.model_name
        if name not in models:
            yield error(
                _RULE, f"the step's model '{name}' is not in the repository", suggest(name, models)
            )
            continue
        member = models[name]
        if member is None or not (member.input and member.output):
            continue
        if 0 < member.max_batch_size < config.max_batch_size:
            message = (
                f"'{name}' takes batches of {member.max_batch_size}, "
                f"the ensemble of {config.max_batch_size}"
            )
            yield error(_RULE, message, "Lower the ensemble's max_batch_size.")
        for tensor in member.input:
            if tensor.name not in step.input_map and not tensor.optional:
                yield error(
                    _RULE,
                    f"nothing is mapped to '{tensor.name}' of '{name}'",
                    "Add it to input_map.",
                )
        for tensors, mapping in ((member.input, step.input_map), (member.output, step.output_map)):
            own = {tensor.name: tensor for tensor in tensors}
            for key, shared in sorted(mapping.items()):
                if key not in own:
                    yield error(_RULE, f"'{name}' has no tensor '{key}'", suggest(key, own))
                    continue
                # A step's model is reached through its `dims`, whatever its `reshape`.
                here = _Tensor(
                    own[key], tuple(own[key].dims), bool(member.max_batch_size), f"'{name}'"
                )
                there = declared.setdefault(shared, here)
                if _clash(here, there):
                    yield error(_RULE, f"'{shared}' is {here}, and {there}", "Make them agree.")


def _clash(one: _Tensor, other: _Tensor) -> bool:
    if not all(each.tensor.data_type and each.tensor.dims for each in (one, other)):
        return False
    same_shape = _agree(one.dims, other.dims) or _agree(one.full_dims, other.full_dims)
    return bool(one.tensor.data_type != other.tensor.data_type) or not same_shape


def _agree(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(one, other, strict=True)
    )
