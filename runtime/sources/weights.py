"""Loading weights strictly, from the kinds of checkpoint that training runs save."""

import fnmatch
import logging
import pickle
import re
import shlex
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from triton_parity.core.errors import InputError, first_line, listing
from triton_parity.runtime.formats import detect
from triton_parity.runtime.jit import script_io

log = logging.getLogger(__name__)

StateDict = dict[str, Any]
# DataParallel and torch.compile add these parts to every key.
_WRAPPERS = ("module", "_orig_mod")
# Where checkpoints usually hold the weights, in order of preference.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "weights")


def refused_classes(error: Exception) -> list[str]:
    """Return the class that an error of torch's weights-only loader names, if it names one."""
    return re.findall(r"GLOBAL (\S+)", str(error))[:1]


def _is_weights_only_refusal(error: Exception) -> bool:
    return isinstance(error, pickle.UnpicklingError) and "weights only" in str(error).lower()


def untrusted(path: Path, classes: Collection[str], reason: str) -> InputError:
    """Return the error for an unsafe pickle. It shows `reason` if no unsafe class is known."""
    hint = "If you trust the file, pass --trust-pickle."
    if "torch.ScriptObject" not in classes:  # Even the state dict of a quantized LSTM has these.
        hint += " Or save only model.state_dict()."
    problem = f"{path} holds more than tensors, and unpickling it could run code"
    return InputError(f"{problem}: {listing(sorted(classes)) or reason}.", hint)


def read(path: Path, *, trusted: bool) -> Any:
    """Return whatever the file holds, on the CPU."""
    kind = detect.kind_of(path)
    if kind == "torchscript":
        return script_io.load(path).state_dict()
    if kind not in ("checkpoint", "safetensors"):
        raise InputError(f"{path} holds no weights: it is {detect.description(kind)}.")
    try:
        if kind == "safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # Pass a file object. Given a path, torch would choose the format by its suffix.
        with script_io.quiet(), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=not trusted)
    except Exception as error:  # Damaged pickles, and trusted ones, can raise anything.
        if _is_weights_only_refusal(error):
            classes = refused_classes(error)
            with suppress(Exception):
                classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) or classes
            raise untrusted(path, classes, reason="it is not a plain pickle") from None
        message = f"Cannot read the weights {path}: {first_line(error)}"
        raise InputError(message, "If it was cut short, copy it again.") from None


def load_into(
    model: nn.Module, path: Path, *, key: str | None, trusted: bool, ignore: Sequence[str] = ()
) -> None:
    """Load the file's weights into `model`. Every key must fit, except those in `ignore`."""
    own = model.state_dict()
    content = read(path, trusted=trusted)
    if key is None:
        key, state = _choose_state_dict(content, path, own)
    else:
        state = _under_key(content, path, key)
    state, prefixes = _rename_keys(state, own)
    state = {name: value for name, value in state.items() if name in own or torch.is_tensor(value)}
    state = _without_ignored(state, ignore, needed=own)
    state = _with_omitted_keys(state, model)
    _require_fit(state, own, f"The weights in {path} do not fit {type(model).__name__}")
    # Layers interpret their keys by a version in the metadata. The keys are now the model's own.
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(own, "_metadata", None)
    try:
        model.load_state_dict(versioned)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not load: {error}") from None
    location = f" from '{key}'" if key else ""
    removed = f", without the prefix {listing(prefixes)}" if prefixes else ""
    log.info("Loaded %d tensors of %s%s%s", len(state), path, location, removed)


def _state_dicts(content: Any, where: str = "", depth: int = 3) -> Iterator[tuple[str, StateDict]]:
    """Yield each dict of tensors in a checkpoint, with the dotted keys that lead to it."""
    if isinstance(content, nn.Module):
        yield where, dict(content.state_dict())
    elif isinstance(content, Mapping) and depth:
        named = {key: value for key, value in content.items() if isinstance(key, str)}
        # A quantized LSTM keeps its weights in script objects.
        if any(isinstance(value, torch.Tensor | torch.ScriptObject) for value in content.values()):
            yield where, named
        for key, value in named.items():
            yield from _state_dicts(value, f"{where}.{key}".lstrip("."), depth - 1)


def _under_key(content: Any, path: Path, key: str) -> StateDict:
    """Return the weights under `key`, which names a nested dict or is a prefix of flat keys."""
    candidates = dict(_state_dicts(content))
    prefix = f"{key.rstrip('.')}."
    selected = {}
    for where, state in candidates.items():
        for name, value in state.items():
            for full_name in (name, f"{where}.{name}"):
                if full_name.startswith(prefix):
                    selected[full_name.removeprefix(prefix)] = value
    if not selected:
        raise InputError(f"{path} has nothing under '{key}'.", f"It has: {listing(candidates)}.")
    return selected


def _choose_state_dict(content: Any, path: Path, own: StateDict) -> tuple[str, StateDict]:
    """Return the checkpoint's state dict that best fits the model's `own`, and its location."""
    candidates = dict(_state_dicts(content))
    if not candidates:
        raise InputError(f"{path} holds no state dict, but a {type(content).__name__}.")
    # Prefixes may differ, so count the keys that end as the model's do, such as in `weight`.
    endings = {name.rpartition(".")[2] for name in own}
    counts = {
        where: sum(name.rpartition(".")[2] in endings for name in state)
        for where, state in candidates.items()
    }
    enough = min(max(counts.values()), sum("num_batches_tracked" not in name for name in own))
    fitting = [where for where, count in counts.items() if count >= enough]
    if len(fitting) == 1:
        return fitting[0], candidates[fitting[0]]
    chosen = next((key for key in _USUAL_KEYS if key in fitting), None)
    if chosen is None:
        problem = f"{path} holds several sets of weights: {listing(fitting)}."
        raise InputError(problem, "Choose with --weights-key.")
    others = listing(where for where in fitting if where != chosen)
    log.warning("Using '%s' of %s. --weights-key chooses another: %s.", chosen, path, others)
    return chosen, candidates[chosen]


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _rename_keys(state: StateDict, own: StateDict) -> tuple[StateDict, list[str]]:
    """Return the weights under the model's `own` keys, and the prefixes that were removed."""
    if state.keys() == own.keys():
        return state, []
    own_keys = {_without_wrappers(key): key for key in own}
    unwrapped = {_without_wrappers(key): value for key, value in state.items()}
    prefix = _best_prefix(unwrapped, own_keys)
    renamed, outside = {}, []
    for key, value in unwrapped.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            renamed[own_keys.get(name, name)] = value
        else:
            outside.append(key)
    if outside:
        log.warning("Left out of the weights, as not under '%s': %s.", prefix, listing(outside, 4))
    removed = [f"{part}." for part in _WRAPPERS if any(part in key.split(".") for key in state)]
    return renamed, [*removed, prefix] if prefix else removed


def _best_prefix(file_keys: Collection[str], model_keys: Collection[str]) -> str:
    """Return the prefix that fits most keys. Ties go to "" or "model.", then to the shortest."""
    prefixes = {""}
    for key in file_keys:
        starts = [dot.end() for dot in re.finditer(r"\.", key)]
        prefixes.update(key[:start] for start in starts if key[start:] in model_keys)
    matches = {prefix: sum(prefix + key in file_keys for key in model_keys) for prefix in prefixes}
    most = max(matches.values())
    best = sorted(prefix for prefix in prefixes if matches[prefix] == most)
    usual = [prefix for prefix in best if set(prefix.split(".")) <= {"", "model"}]
    tied = usual or best
    if len(tied) > 1 and most == len(model_keys):
        problem = f"The weights fit the model under several prefixes: {listing(tied)}."
        raise InputError(problem, "Choose one with --weights-key.")
    return min(tied, key=len)


def _without_ignored(state: StateDict, patterns: Sequence[str], needed: StateDict) -> StateDict:
    """Drop the keys that a pattern matches, or that lie under it, unless the model needs them."""
    globs = [glob for pattern in patterns for glob in (pattern, f"{pattern}.*")]
    extra = [name for name in state if name not in needed]
    dropped = [name for name in extra if any(fnmatch.fnmatchcase(name, glob) for glob in globs)]
    if dropped:
        log.info("Left out of the weights, as asked: %s.", listing(dropped, 4))
    return {name: value for name, value in state.items() if name not in dropped}


def _with_omitted_keys(state: StateDict, model: nn.Module) -> StateDict:
    """Add tied weights, which safetensors stores once, and the counters that old files lack."""
    own = model.state_dict(keep_vars=True)
    given = {id(own[name]): state[name] for name in own if name in state}
    completed = dict(state)
    for name, value in own.items():
        if torch.is_tensor(value) and id(value) in given:
            completed.setdefault(name, given[id(value)])
        elif name.endswith("num_batches_tracked"):
            completed.setdefault(name, value)
    return completed


def _require_fit(state: StateDict, own: StateDict, heading: str) -> None:
    """Raise InputError, listing the keys at fault, unless `state` has the model's `own` shapes."""
    missing = [name for name in own if name not in state]
    unexpected = [name for name in state if name not in own]
    misshapen = [
        f"{name} (file {list(getattr(state[name], 'shape', ()))}, model {list(tensor.shape)})"
        for name, tensor in own.items()
        if name in state and torch.is_tensor(tensor) and not nn.parameter.is_lazy(tensor)
        if getattr(state[name], "shape", None) != tensor.shape
    ]
    faults = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen}
    lines = [f"\n  {len(keys)} {kind}: {listing(keys, 6)}" for kind, keys in faults.items() if keys]
    if lines:
        hint = _misfit_hint(unexpected, only_extra=not (missing or misshapen))
        raise InputError(f"{heading}:{''.join(lines)}", hint)


def _misfit_hint(extra: list[str], *, only_extra: bool) -> str:
    hint = "Check that SOURCE builds the network that was trained."
    if not only_extra:
        return f"{hint} --arg NAME=VALUE passes arguments to it."
    if len(extra) > 4:  # Name the top-level modules instead of every key.
        extra = list(dict.fromkeys(name.partition(".")[0] for name in extra))
    flags = shlex.join(word for name in extra[:8] for word in ("--ignore-weights", name))
    return f"{hint} If only training uses those keys, leave them out with: {flags}"
