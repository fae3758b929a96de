"""`convert freeze`: an FP32 variant in the form that runs fastest on this machine."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from triton_parity.convert import publishing, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import RefusedError, first_line
from triton_parity.core.precision import FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.serving_options import ServingOptions

log = logging.getLogger(__name__)

_WARM_UP_RUNS = 3
_MIN_ROUNDS = 3
_MAX_ROUNDS = 30
_TIMING_SECONDS = 3.0
# A different order of summation stays far below this error, and a wrong rewrite does not.
_MAX_RELATIVE_RMS = 1e-3


def freeze(
    parent: str = "pt",
    *,
    name: str = "frozen",
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Time the model as it is, frozen, and frozen with channels-last, and publish the fastest.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        name: The name to publish under.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.
    """
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(target, parent, allow_cpu_only=True)
    signature = variants.call_signature(original)
    with publishing.workspace() as folder:
        forms = {"unchanged": Path(shutil.copyfile(original.path, folder / "unchanged.pt"))}
        for method, file in _write_frozen_forms(original, folder).items():
            try:
                if variants.largest_change(original, file, signature) < _MAX_RELATIVE_RMS:
                    forms[method] = file
                else:
                    log.info("Not using %s: it changes the outputs", method)
            except RefusedError as error:
                log.info("Not using %s: %s", method, first_line(error))
        rates, device = _measure_rates(original, forms)
        method = max(rates, key=rates.__getitem__)
        options: dict[str, Any] = {"method": method, "device": device, "samples_per_second": rates}
        if variants.is_cpu_only(original):
            options["cpu_only"] = True
        precision = original.manifest.precision if original.manifest else FP32.name
        manifest = variants.derive_manifest(
            original, "frozen", signature, precision=precision, options=options
        )
        return publishing.publish(target, forms[method], manifest, original)


def _write_frozen_forms(parent: Artifact, folder: Path) -> dict[str, Path]:
    from triton_parity.runtime.jit import graphs, memory_passes, script_io
    from triton_parity.runtime.simulation import cast_plan

    module = cast_plan.load_planned(parent.path, precision=FP32)
    graphs.optimize_frozen(module.forward.graph)
    memory_passes.reuse_memory(module.forward.graph)
    forms = {"frozen": folder / "frozen.pt"}
    script_io.save(module, forms["frozen"])
    if memory_passes.use_channels_last(module.forward.graph):
        file = forms["frozen, channels-last"] = folder / "channels-last.pt"
        script_io.save(module, file)
    return forms


def _measure_rates(parent: Artifact, forms: dict[str, Path]) -> tuple[dict[str, float], str]:
    """Return each form's best samples per second, and the device that they ran on."""
    from triton_parity.runtime.local import device_for, open_runner

    device = device_for(parent.config)
    runners = {method: open_runner(parent, device, instead=file) for method, file in forms.items()}
    count = min(parent.signature.batch_limit, 64)
    inputs = synthetic.random_inputs(parent.signature.inputs, count)
    for runner in list(runners.values()) * _WARM_UP_RUNS:
        runner.run(inputs)
    rates = dict.fromkeys(runners, 0.0)
    deadline = time.monotonic() + _TIMING_SECONDS
    # The forms take turns, so that a burst of other work slows them all alike.
    for rounds in range(_MAX_ROUNDS):
        if rounds >= _MIN_ROUNDS and time.monotonic() > deadline:
            break
        for method, runner in runners.items():
            started = time.perf_counter()
            runner.run(inputs)
            rates[method] = max(rates[method], round(count / (time.perf_counter() - started), 1))
    return rates, device
