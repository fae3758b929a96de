"""`convert freeze`: an FP32 variant, tuned for the device at hand."""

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
from triton_parity.core.precision import (
    FP32,
)
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.serving_options import ServingOptions

log = logging.getLogger(__name__)

_WARM_UP_RUNS, _LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 3, 30, 3.0
# Another order of summing stays far below this, and a wrong rewrite does not.
_SAME = 1e-3


def freeze(
    parent: str = "pt",
    *,
    name: str = "frozen",
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Time the model as it is, frozen, and frozen with channels-last; publish the fastest."""
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.parent_of(target, parent, allow_cpu_only=True)
    signature = variants.call_signature(original)
    with publishing.workspace() as folder:
        forms = _forms(original, folder)
        for method, file in list(forms.items())[1:]:
            try:
                if not variants.largest_change(original, file, signature) < _SAME:
                    raise RefusedError("it changes the outputs")
            except RefusedError as error:
                log.info("Not using %s: %s", method, first_line(error))
                del forms[method]
        rates, device = _rates(original, forms)
        method = max(rates, key=rates.__getitem__)
        options: dict[str, Any] = {"method": method, "device": device, "samples_per_second": rates}
        if variants.is_cpu_only(original):
            options["cpu_only"] = True
        precision = original.manifest.precision if original.manifest else FP32.name
        manifest = variants.derived(
            original, "frozen", signature, precision=precision, options=options
        )
        return publishing.publish(target, forms[method], manifest, original)


def _forms(parent: Artifact, folder: Path) -> dict[str, Path]:

    from triton_parity.runtime.jit import graphs, memory_passes, script_io
    from triton_parity.runtime.simulation import cast_plan

    forms = {"unchanged": Path(shutil.copyfile(parent.path, folder / "unchanged.pt"))}
    module = cast_plan.planned(parent.path, precision=FP32)
    graphs.optimize_frozen(module.forward.graph)
    memory_passes.reuse_memory(module.forward.graph)
    script_io.save(module, forms.setdefault("frozen", folder / "frozen.pt"))
    if memory_passes.use_channels_last(module.forward.graph):
        script_io.save(module, forms.setdefault("frozen, channels-last", folder / "last.pt"))
    return forms


def _rates(parent: Artifact, forms: dict[str, Path]) -> tuple[dict[str, float], str]:
    """Each form's best of several rounds in turn, so that a busy moment favours none."""
    from triton_parity.runtime.local import device_for, open_runner

    device = device_for(parent.config)
    runners = {m: open_runner(parent, device, instead=f) for m, f in forms.items()}
    count = min(parent.signature.batch_limit, 64)
    inputs = synthetic.random_inputs(parent.signature.inputs, count)
    for runner in list(runners.values()) * _WARM_UP_RUNS:
        runner.run(inputs)
    rates, deadline = dict.fromkeys(runners, 0.0), time.monotonic() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.monotonic() > deadline:
            break
        for method, runner in runners.items():
            started = time.perf_counter()
            runner.run(inputs)
            rates[method] = max(rates[method], round(count / (time.perf_counter() - started), 1))
    return rates, device
