"""How a model is served: the parts of a config that do not come from its signature."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature
from triton_parity.core.triton.config import Config

VERSIONS_KEY = "triton_parity_serve_versions"
# TorchScript optimises a model on its second run.
_WARMUP_RUNS = 2


class TimeoutAction(Enum):
    """What happens to a request that times out in the queue: it fails, or it is served last."""

    REJECT = "REJECT"
    DELAY = "DELAY"


@dataclass
class QueuePolicy:
    """Limits on a queue of Triton's dynamic batcher.

    Attributes:
        timeout_action: Whether a request that times out is rejected or delayed.
        default_timeout_microseconds: How long a request may wait. 0 means no timeout.
        allow_timeout_override: Whether a request may set its own timeout.
        max_queue_size: How many requests may wait. 0 means no limit.
    """

    timeout_action: TimeoutAction = TimeoutAction.REJECT
    default_timeout_microseconds: int = 0
    allow_timeout_override: bool = False
    max_queue_size: int = 0

    def write(self, message: Any) -> None:
        """Copy this policy into `message`, a config's `ModelQueuePolicy`."""
        message.SetInParent()
        for name, value in vars(self).items():
            setattr(message, name, value.value if isinstance(value, Enum) else value)


@dataclass(frozen=True)
class ServingOptions:
    """Changes to how Triton serves a model. A field that is None or empty changes nothing.

    Attributes:
        instances: How many copies of the model run at once, on each device.
        device: Where the instances run.
        gpus: The GPUs to run on, by index. Implies `device="gpu"`.
        dynamic_batching: Whether Triton joins requests into batches. The next six fields imply it.
        queue_delay_microseconds: How long a request may wait for others to join its batch.
        preferred_batch_sizes: The batch sizes that the batcher tries to form.
        preserve_ordering: Whether responses keep the order of their requests.
        priority_levels: How many priority levels there are.
        default_priority: The level of a request that names none. 1 is the highest.
        queue_policies: A QueuePolicy for each priority level. Key 0 is the default policy.
        warmup: Whether Triton runs the model on zeros before it takes requests.
        response_cache: Whether Triton may answer a repeated request from its cache.
        serve_versions: How many of the newest versions stay loaded.
        parameters: The backend's parameters. An empty value removes that parameter.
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
    """Edit `config` in place as `options` say, or raise InputError."""
    counts = {"--instances": options.instances, "--serve-versions": options.serve_versions}
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"{flag} must be at least 1, not {count}.")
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
    for key, value in options.parameters.items():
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
        if options.device or options.gpus:
            group.kind = f"KIND_{(options.device or 'gpu').upper()}"
        if options.gpus:
            group.gpus[:] = options.gpus
        elif options.device and options.device != "gpu":
            del group.gpus[:]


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
        message = "Dynamic batching needs a batched model."
        raise InputError(message, "Trace it with --max-batch-size above 0.")
    batcher = config.dynamic_batching
    batcher.SetInParent()
    for name, value in given.items():
        setattr(batcher, name, value)
    if options.preferred_batch_sizes is not None:
        batcher.preferred_batch_size[:] = options.preferred_batch_sizes
    _apply_queues(options, batcher)


def _apply_queues(options: ServingOptions, batcher: Any) -> None:
    if options.default_priority is None and options.priority_levels is not None:
        levels = options.priority_levels
        batcher.default_priority_level = min(batcher.default_priority_level or levels, levels)
    for level, policy in options.queue_policies.items():
        queue = batcher.priority_queue_policy[level] if level else batcher.default_queue_policy
        policy.write(queue)


def add_warmup(config: Config, signature: Signature) -> None:
    """Make Triton run the model on zeros when it loads, at the smallest and the largest batch."""
    shapes = synthetic.shapes_between(signature.inputs, synthetic.TYPICAL_FRACTION)
    for size in sorted({1, signature.batch_limit}):
        sample = config.model_warmup.add(name=f"zeros_{size}", batch_size=size, count=_WARMUP_RUNS)
        for tensor in config.input:
            entry = sample.inputs[tensor.name]
            entry.data_type = tensor.data_type
            entry.zero_data = True
            if -1 not in tensor.dims:
                entry.dims[:] = tensor.dims
            elif len(shapes[tensor.name]) == len(tensor.dims):
                entry.dims[:] = shapes[tensor.name]
            else:  # The config has the batch dimension in its dims.
                entry.dims[:] = (1, *shapes[tensor.name])
