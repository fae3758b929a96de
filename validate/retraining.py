"""`validate compare --retrained`: whether new weights are no worse than the old ones."""

from collections.abc import Sequence
from pathlib import Path

from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.runtime.runner import Runner
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import Progress
from triton_parity.validate.reports.report import Report


def compare(
    models: Sequence[Runner],
    dataset: Dataset,
    data_spec: DataSpec,
    policy: Policy,
    save_worst: Path | None,
    progress: Progress,
) -> Report:
    raise NotImplementedError
