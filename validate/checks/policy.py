"""The user's settings for a comparison: the precision, tolerances and a floor on accuracy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.precision import precision_named
from triton_parity.core.signature import Signature
from triton_parity.validate.measure.output_kinds import KINDS

# The checks that `--tolerance` can name.
ADJUSTABLE_CHECKS = (
    "typical-error",
    "worst-error",
    "class-bias",
    "column-error",
    "magnitude-error",
    "value-error",
    "signal-error",
    "signal-gain",
    "cosine-distance",
    "softmax-distance",
    "flip-margin",
    "top1-agreement",
    "top5-agreement",
    "decision-margin",
    "changed-values",
    "changed-classes",
    "ranking-overlap",
    "ranking-order",
    "ranking-shift",
    "row-count",
    "row-difference",
    "box-error",
    "score-error",
    "attribute-error",
    "changed-boxes",
    "box-count",
    "lost-boxes",
    "range-clipping",
    "range-width",
    "range-noise",
    "weight-error",
    "accuracy-drop",
    "class-drop",
)
# Those that a retrain uses. All but the first set the tolerance of the batching checks.
_RETRAIN_TOLERANCES = ("class-drop", "worst-error", "changed-values", "changed-boxes")
DEFAULT_MAX_DROP = 0.005


@dataclass(frozen=True)
class Policy:
    """What candidates must meet. The defaults need no tuning.

    Attributes:
        precision: The precision whose error is tolerated: int8, bf16, fp16, tf32 or fp32. By
            default it is the coarser of the two models', and a candidate that states none counts
            as fp16. With `retrained`, it applies only to the batching checks.
        tolerances: Tolerances to use in place of measured ones, by `CHECK` or `OUTPUT.CHECK`.
        output_kinds: By output name, for outputs whose kind is guessed wrongly: logits,
            probabilities, sigmoid, embedding, values, class-map, ranking or detections.
        min_top1: The least top-1 accuracy, as a fraction, of the reference and of each candidate.
        require_data: Refuse to run on random inputs.
        retrained: Ask whether each candidate is no worse than the reference on labelled data,
            instead of whether it is the same model.
        max_drop: With `retrained`, the most top-1 accuracy that may be lost, as a fraction. By
            default 0.005.
    """

    precision: str | None = None
    tolerances: Mapping[str, float] = field(default_factory=dict)
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    min_top1: float | None = None
    require_data: bool = False
    retrained: bool = False
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            precision_named(self.precision)
        if self.min_top1 is not None and not 0 <= self.min_top1 <= 1:
            raise InputError(f"--min-top1 is a fraction such as 0.9, not {self.min_top1:g}.")
        for key, value in self.tolerances.items():
            name = key.rpartition(".")[2]
            if name not in ADJUSTABLE_CHECKS:
                hint = suggest(name, ADJUSTABLE_CHECKS)
                raise InputError(f"No check '{name}' takes a tolerance.", hint)
            if not 0 <= value < math.inf:
                raise InputError(
                    f"The tolerance for {key} must be finite and 0 or more, not {value}."
                )
        if self.retrained:
            self._require_retrain_options()
        elif self.max_drop is not None:
            raise InputError(
                "--max-drop applies only with --retrained.", "Add --retrained, or drop --max-drop."
            )

    def _require_retrain_options(self) -> None:
        if self.max_drop is not None and not 0 <= self.max_drop < 1:
            raise InputError(
                f"--max-drop is a fraction from 0 to below 1, not {self.max_drop:g}.",
                "For half a percentage point, write 0.005.",
            )
        for key, value in self.tolerances.items():
            name = key.rpartition(".")[2]
            if name not in _RETRAIN_TOLERANCES:
                raise InputError(
                    f"--tolerance {key} means nothing with --retrained, which makes no such check.",
                    "Drop it. --max-drop sets the accuracy that may be lost.",
                )
            if name == "class-drop" and value > 1:
                raise InputError(
                    f"The tolerance for {key} is a fraction such as 0.2, not {value:g}."
                )

    def given(self, output: str | None, name: str) -> float | None:
        """Return the tolerance that was given for the check `name` on an output, if any.

        Args:
            output: The output's name, or None for a check of the whole model.
            name: The check's name.
        """
        return self.tolerances.get(f"{output}.{name}", self.tolerances.get(name))

    def limit(self, output: str | None, name: str, measured: float) -> float:
        """Return the tolerance that was given for the check `name`, or else `measured`."""
        given = self.given(output, name)
        return measured if given is None else given


def require_known_outputs(policy: Policy, reference: Signature) -> None:
    """Raise InputError if the policy names an unknown output or kind of output."""
    names = [spec.name for spec in reference.outputs]
    with_tolerance = filter(None, (key.rpartition(".")[0] for key in policy.tolerances))
    for output in (*policy.output_kinds, *with_tolerance):
        if output not in names:
            raise InputError(f"The reference has no output '{output}'.", suggest(output, names))
    for kind in policy.output_kinds.values():
        if kind not in KINDS:
            raise InputError(f"'{kind}' is no kind of output.", suggest(kind, KINDS))
