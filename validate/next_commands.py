"""The `convert` commands that `validate diagnose` ends with."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.core.precision import FP16, FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import KINDS
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.onnx import int8_plan


@dataclass(frozen=True)
class Commands:
    """Writes commands that make variants of `original`, and replace no unrelated model."""

    original: Artifact
    diagnosed: Sequence[Artifact]  # The model that the user named, and those it was made from.
    repo: str

    def fp16(self, keep: Sequence[str] | None) -> tuple[str, ...]:
        """Return commands for FP16 with these modules in FP32. With None, for FP32 throughout."""
        own = [verb for verb in map(_verb_of, self.diagnosed[:1]) if verb in ("onnx", "aoti")]
        if keep is None:
            return tuple(self._command(v, ["--precision", FP32.name]) for v in (*own, "trt"))
        first = [self._command(verb, ["--precision", FP16.name], keep) for verb in own]
        return (*first, *(self._command(verb, [], keep) for verb in ("trt", "fp16")))

    def int8(
        self, keep: Sequence[str] | None, form: int8_plan.Form, data_words: Sequence[str]
    ) -> tuple[str, ...]:
        if keep is None:
            return ()
        target = [] if form is int8_plan.CPU else ["--target", form.name]
        return (self._command("int8", [*data_words, *target], keep),)

    def _command(self, verb: str, flags: Sequence[str], keep: Sequence[str] = ()) -> str:
        words = ["convert", verb, *flags]
        words += [word for module in keep for word in ("--keep-fp32", module)]
        if self.original.name != "pt":
            words += ["--from", self.original.name]
        words += store.repo_flag(self.repo)
        name = self._name(verb)
        is_default = name == verb and self.original.name == "pt"
        return shlex.join(words if is_default else [*words, "--name", name])

    def _name(self, verb: str) -> str:
        """Return the diagnosed variant's name, or that of a like one, or else a new name."""
        original = self.original
        siblings = sorted(original.repo.variants_of(original.name), key=lambda x: x.name != verb)
        if original.name == "pt":  # Its other variants were made with other options.
            siblings = [each for each in siblings if each.name == verb]
        if any(each.manifest and each.manifest.kind == "added" for each in self.diagnosed):
            siblings = []  # The user's own variants have nothing to do with a file from elsewhere.
        for variant in (*self.diagnosed, *siblings):
            if _verb_of(variant) == verb:
                return variant.name
        is_free = original.name == "pt" and verb not in original.repo.names()
        return verb if is_free else f"{original.name}_{verb}"


def _verb_of(artifact: Artifact) -> str:
    return (KINDS[artifact.manifest.kind].command if artifact.manifest else None) or ""
