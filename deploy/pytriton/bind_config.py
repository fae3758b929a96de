"""What PyTriton's `bind` takes, checked by Triton's own rules before a server is started."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import serving_options
from triton_parity.core.triton.serving_options import QueuePolicy, ServingOptions, TimeoutAction
from triton_parity.validate.linter import config_rules

if TYPE_CHECKING:
    _Batcher = object
else:
    try:
        # PyTriton silently ignores a batcher that is not of its own class.
        from pytriton.model_config import DynamicBatcher as _Batcher
    except ImportError:
        _Batcher = object

_LARGEST_BATCH_SIZE = 2**31 - 1


@dataclass
class DynamicBatcher(_Batcher):
    """Triton's dynamic batching settings. Settings that Triton would refuse raise InputError.

    Attributes:
        max_queue_delay_microseconds: How long a request may wait for others to join its batch.
        preferred_batch_size: The batch sizes that the batcher tries to form.
        preserve_ordering: Whether replies are sent in the order of the requests.
        priority_levels: The number of priorities. Priority 1 is the highest.
        default_priority_level: The priority of a request that names none.
        default_queue_policy: The policy of a priority that has none of its own.
        priority_queue_policy: The policy for each priority.
    """

    max_queue_delay_microseconds: int = 0
    preferred_batch_size: list[int] | None = None
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority_level: int = 0
    default_queue_policy: QueuePolicy | None = None
    priority_queue_policy: dict[int, QueuePolicy] | None = None

    def __post_init__(self) -> None:
        _check_batcher(self, _LARGEST_BATCH_SIZE)


def _check_batcher(batcher: DynamicBatcher, max_batch_size: int) -> None:
    policies = dict(batcher.priority_queue_policy or {})
    if 0 in policies:
        raise InputError("priority_queue_policy has the priority 0.", "Priorities count from 1.")
    if batcher.default_queue_policy:
        policies[0] = batcher.default_queue_policy
    if any(not isinstance(each.timeout_action, TimeoutAction) for each in policies.values()):
        raise InputError("timeout_action must be TimeoutAction.REJECT or TimeoutAction.DELAY.")
    options = ServingOptions(
        queue_delay_microseconds=batcher.max_queue_delay_microseconds,
        preferred_batch_sizes=tuple(batcher.preferred_batch_size or ()),
        preserve_ordering=batcher.preserve_ordering,
        priority_levels=batcher.priority_levels,
        default_priority=batcher.default_priority_level,
        queue_policies=policies,
    )
    config = configs.new(max_batch_size=max_batch_size)
    serving_options.apply(options, config, Signature((), ()))
    if finding := next(iter(config_rules.check_batching(config)), None):
        raise InputError(f"Triton would refuse this batcher: {finding.message}.", finding.fix)


@dataclass
class ModelConfig:
    """How PyTriton serves a model.

    Attributes:
        batching: Whether requests have a batch dimension.
        max_batch_size: The largest batch.
        batcher: The dynamic batching settings.
        response_cache: Whether replies are cached. This needs TritonConfig(cache_config=...) too.
    """

    batching: bool = True
    max_batch_size: int = 4
    batcher: DynamicBatcher = field(default_factory=DynamicBatcher)
    response_cache: bool = False

    # PyTriton reads these two as well.
    decoupled: ClassVar[bool] = False
    model_warmup: ClassVar[None] = None

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise InputError for what Triton would refuse, or PyTriton ignore."""
        if not self.batching:
            if self.batcher is not None and vars(self.batcher) != vars(DynamicBatcher()):
                raise InputError("A batcher has no effect while batching is False.")
        elif not 1 <= self.max_batch_size <= _LARGEST_BATCH_SIZE:
            raise InputError(f"Batching needs max_batch_size >= 1, not {self.max_batch_size}.")
        elif self.batcher is not None:
            _check_batcher(self.batcher, self.max_batch_size)


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a model.

    Attributes:
        shape: The shape without the batch dimension, with -1 where a size varies.
        dtype: The numpy type.
        name: The name in requests.
        optional: Whether a request may omit this input.
    """

    shape: tuple[int, ...]
    dtype: Any
    name: str | None = None
    optional: bool | None = False

    def __post_init__(self) -> None:
        if isinstance(self.dtype, np.dtype):
            object.__setattr__(self, "dtype", self.dtype.type)
        if not self.shape or any(size < 1 and size != -1 for size in self.shape):
            raise InputError(
                f"The shape {self.shape} needs sizes from 1 up, or -1.", "A scalar has (1,)."
            )
