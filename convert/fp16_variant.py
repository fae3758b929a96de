"""`convert fp16`: publishing the simulated FP16 model, which any machine can make and run."""

import logging
import math
from collections.abc import Sequence

from triton_parity.convert import publishing, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.precision import FP16
from triton_parity.core.repository import store
from triton_parity.core.triton.serving_options import ServingOptions

log = logging.getLogger(__name__)

_WARN_ABOVE_RELATIVE_RMS = 0.01


def fp16(
    parent: str = "pt",
    *,
    name: str = "fp16",
    keep_fp32: Sequence[str] = (),
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> store.Artifact:
    """Publish a simulated FP16 model. It shows an FP16 engine's rounding, and not its speed.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        name: The name to publish under.
        keep_fp32: The modules whose operators stay in FP32.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.
    """
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(target, parent)

    from triton_parity.runtime.jit import script_io
    from triton_parity.runtime.simulation import simulate

    signature = variants.call_signature(original)
    with publishing.workspace() as folder:
        file = folder / "model.pt"
        script_io.save(simulate.build(original.path, keep_fp32), file)
        change = variants.largest_change(original, file, signature)
        if math.isinf(change):
            log.warning(
                "On random inputs FP16 gives NaN or infinity. To find the module, run: "
                "validate diagnose %s",
                original.name,
            )
        elif change > _WARN_ABOVE_RELATIVE_RMS:
            log.warning(
                "On random inputs FP16 changes this model's outputs by %.0f%%. That may be "
                "harmless, as when near-ties change places: `validate compare` on your data tells. "
                "If that fails, to find the module, run: validate diagnose %s",
                100 * change,
                original.name,
            )
        manifest = variants.derive_manifest(
            original, "twin", signature, precision=FP16.name, keep_fp32=tuple(keep_fp32)
        )
        return publishing.publish(target, file, manifest, original)
