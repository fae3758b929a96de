"""How a model is served: the parts of a config that do not come from its signature."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import Signature
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.config import Config

VERSIONS_KEY = "triton_parity_serve_versions"


class TimeoutAction(Enum):
    """What becomes of a request that has waited past its timeout."""

    REJECT = "REJECT"
    DELAY = "DELAY"


@dataclass
class QueuePolicy:
    """A timeout or a size of 0 means none."""

    timeout_action: TimeoutAction = TimeoutAction.REJECT
    default_timeout_microseconds: int = 0
    allow_timeout_override: bool = False
    max_queue_size: int = 0

    def write(self, message: Any) -> None:
        message.SetInParent()
        for name, value in vars(self).items():
            setattr(message, name, value.value if isinstance(value, Enum) else value)


@dataclass(frozen=True)
class ServingOptions:
    """Changes to a config. A field left at None, or empty, changes nothing.

    `queue_policies` are by priority level, with 0 for the default policy. `serve_versions` is how
    many of the newest versions stay loaded. An empty value removes one of the `parameters`.
    """

    instances: int | None = None
    device: Literal["auto", "cpu", "gpu"] | None = None
    gpus: tuple[int, ...] | None = None
    dynamic_batching: bool | None = None
    queue_delay_microseconds: int | None = None
    preferred_batch_sizes: tuple[int, ...] | None = None
    preserve_ordering: bool | None = None
    priority_levels: int | None = None
    default_priority: int | None = None
    queue_policies: Mapping[int, QueuePolicy] = field(default_factory=dict)
    warmup: bool | None = None
    response_cache: bool | None = None
    serve_versions: int | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)


def apply(options: ServingOptions, config: Config, signature: Signature) -> None:
    for name in ("instances", "serve_versions"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1, not {count}.")
    try:
        _apply_instances(options, config)
        _apply_batching(options, config)
    except ValueError as error:
        raise InputError(f"A serving option is out of range: {error}.") from None
    if options.warmup is not None:
        del config.model_warmup[:]
    if options.warmup:
        add_warmup(config, signature)
    if options.response_cache is not None:
        config.response_cache.enable = options.response_cache
    known = (*libtorch_rules.BOOLEAN_PARAMETERS, *libtorch_rules.INTEGER_PARAMETERS)
    for key, value in options.parameters.items():
        if value and configs.backend(config) == "pytorch" and key not in known:
            hint = suggest(key.upper(), known)
            raise InputError(f"The libtorch backend has no parameter '{key}'.", hint)
        config.parameters.pop(key, None)
        if value:
            config.parameters[key].string_value = value
    if options.serve_versions is not None:
        config.parameters[VERSIONS_KEY].string_value = str(options.serve_versions)


def _apply_instances(options: ServingOptions, config: Config) -> None:
    if (options.instances, options.device, options.gpus) == (None, None, None):
        return
    for group in config.instance_group or [config.instance_group.add()]:
        if options.instances is not None:
            group.count = options.instances
        if device := options.device or ("gpu" if options.gpus else None):
            group.kind = f"KIND_{device.upper()}"
            group.gpus[:] = options.gpus or (list(group.gpus) if device == "gpu" else ())


def _apply_batching(options: ServingOptions, config: Config) -> None:
    values = {
        "max_queue_delay_microseconds": options.queue_delay_microseconds,
        "preserve_ordering": options.preserve_ordering,
        "priority_levels": options.priority_levels,
        "default_priority_level": options.default_priority,
    }
    given = {name: value for name, value in values.items() if value is not None}
    tuned = given or options.preferred_batch_sizes is not None or options.queue_policies
    if tuned and options.dynamic_batching is False:
        raise InputError("Options of the dynamic batcher were given with --no-dynamic-batching.")
    if options.dynamic_batching is False:
        config.ClearField("dynamic_batching")
    if not (tuned or options.dynamic_batching):
        return
    if not config.max_batch_size:
        raise InputError(
            "Dynamic batching needs a batched model.", "Trace it with --max-batch-size above 0."
        )
    batcher = config.dynamic_batching
    batcher.SetInParent()
    for name, value in given.items():
        setattr(batcher, name, value)
    if options.default_priority is None and options.priority_levels is not None:
        levels = options.priority_levels
        batcher.default_priority_level = min(batcher.default_priority_level or levels, levels)
    if options.preferred_batch_sizes is not None:
        batcher.preferred_batch_size[:] = options.preferred_batch_sizes
    for level, policy in options.queue_policies.items():
        policy.write(
            batcher.priority_queue_policy[level] if level else batcher.default_queue_policy
        )


def add_warmup(config: Config, signature: Signature) -> None:
    """Zeros at the smallest and the largest batch, twice: TorchScript optimises on its second
    run."""
    shapes = synthetic.shapes_between(signature.inputs, 0.25)
    for size in sorted({1, signature.batch_limit}):
        sample = config.model_warmup.add(name=f"zeros_{size}", batch_size=size, count=2)
        for tensor in config.input:
            entry = sample.inputs[tensor.name]
            entry.data_type, entry.zero_data = tensor.data_type, True
            fixed = -1 not in tensor.dims or len(shapes[tensor.name]) == len(tensor.dims)
            entry.dims[:] = (
                tensor.dims if -1 not in tensor.dims else (1,) * (not fixed) + shapes[tensor.name]
            )
