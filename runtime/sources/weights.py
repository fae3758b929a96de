"""Loading weights strictly, from files as training runs leave them."""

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

State = dict[str, Any]
_WRAPPERS = ("module", "_orig_mod")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "weights")


def untrusted(path: Path, classes: str) -> InputError:
    hint = "If you trust the file, pass --trust-pickle."
    if "torch.ScriptObject" not in classes:  # A quantized LSTM's state dict holds those.
        hint += " Or save only model.state_dict()."
    return InputError(
        f"{path} holds more than tensors, and unpickling it could run code: {classes}.", hint
    )


def read(path: Path, *, trusted: bool) -> Any:
    """Whatever the file holds, on the CPU."""
    kind = detect.kind_of(path)
    if kind == "torchscript":
        return script_io.load(path).state_dict()
    if kind not in ("checkpoint", "safetensors"):
        raise InputError(f"{path} holds no weights: it is {detect.description(kind)}.")
    try:
        if kind == "safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # A file object, or torch would go by the suffix.
        with script_io.quiet(), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=not trusted)
    except Exception as error:  # Damaged pickles, and trusted ones, can raise anything.
        classes = re.findall(r"GLOBAL (\S+)", str(error))[:1]
        if isinstance(error, pickle.UnpicklingError) and "eights only" in str(error):
            with suppress(Exception):
                classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) or classes
            raise untrusted(path, listing(sorted(classes)) or "it is no plain pickle") from None
        raise InputError(
            f"Cannot read the weights {path}: {first_line(error)}",
            "If it was cut short, copy it again.",
        ) from None


def _state_dicts(found: Any, where: str = "", depth: int = 3) -> Iterator[tuple[str, State]]:
    if isinstance(found, nn.Module):
        yield where, dict(found.state_dict())
    elif isinstance(found, Mapping) and depth:
        # A quantized LSTM keeps its weights in script objects.
        if any(isinstance(value, torch.Tensor | torch.ScriptObject) for value in found.values()):
            yield where, {key: value for key, value in found.items() if isinstance(key, str)}
        for key, value in found.items():
            if isinstance(key, str):
                yield from _state_dicts(value, f"{where}.{key}".lstrip("."), depth - 1)


def _plain(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _align(state: State, expected: list[str]) -> tuple[State, str]:
    """Rename the keys to the model's. Returns them with the prefix that was taken off."""
    if set(state) == set(expected):
        return state, ""
    names = {_plain(key): key for key in expected}
    plain = {_plain(key): value for key, value in state.items()}
    prefixes = {""} | {
        key[: at + 1]
        for key in plain
        for at, c in enumerate(key)
        if c == "." and key[at + 1 :] in names
    }

    def matches(prefix: str) -> tuple[int, bool, int]:
        usual = set(prefix.split(".")) <= {"", "model"}
        return sum(prefix + name in plain for name in names), usual, -len(prefix)

    prefix = max(sorted(prefixes), key=matches)
    rivals = sorted(p for p in prefixes if matches(p)[:2] == matches(prefix)[:2])
    if len(rivals) > 1 and matches(prefix)[0] == len(names):
        raise InputError(
            f"The weights fit the model under several prefixes: {listing(rivals)}.",
            "Choose one with --weights-key.",
        )
    if outside := [key for key in plain if not key.startswith(prefix)]:
        log.warning("Left out of the weights, as not under '%s': %s.", prefix, listing(outside, 4))
    inner = {k.removeprefix(prefix): value for k, value in plain.items() if k.startswith(prefix)}
    wrappers = [f"{w}." for w in _WRAPPERS if any(w in key.split(".") for key in state)]
    return {names.get(k, k): v for k, v in inner.items()}, listing(
        filter(None, [*wrappers, prefix])
    )


def _choose(found: Any, path: Path, key: str | None, expected: list[str]) -> tuple[str, State]:
    options = dict(_state_dicts(found))
    if key is not None:
        under = {
            name.removeprefix(f"{key.rstrip('.')}."): value
            for where, state in options.items()
            for each, value in state.items()
            for name in (each, f"{where}.{each}")
            if name.startswith(f"{key.rstrip('.')}.")
        }
        if not under:
            raise InputError(f"{path} has nothing under '{key}'.", f"It has: {listing(options)}.")
        return key, under
    if not options:
        raise InputError(f"{path} holds no state dict, but a {type(found).__name__}.")
    leaves = {name.rpartition(".")[2] for name in expected}
    sizes = {w: sum(k.rpartition(".")[2] in leaves for k in state) for w, state in options.items()}
    enough = min(max(sizes.values()), sum("num_batches_tracked" not in k for k in expected))
    fitting = [where for where, size in sizes.items() if size >= enough]
    usual = [where for word in _USUAL_KEYS for where in fitting if where == word]
    if len(fitting) > 1 and not usual:
        raise InputError(
            f"{path} holds several sets of weights: {listing(fitting)}.",
            "Choose with --weights-key.",
        )
    chosen = (usual or fitting)[0]
    if len(fitting) > 1:
        others = listing(where for where in fitting if where != chosen)
        log.warning("Using '%s' of %s. --weights-key chooses another: %s.", chosen, path, others)
    return chosen, options[chosen]


def _without(state: State, patterns: Sequence[str], needed: Collection[str]) -> State:
    """Drop the keys that a pattern matches, or that lie under it, unless the model needs them."""
    dropped = [
        name
        for name in state
        if name not in needed
        if any(fnmatch.fnmatchcase(name, p) for each in patterns for p in (each, f"{each}.*"))
    ]
    if dropped:
        log.info("Left out of the weights, as asked: %s.", listing(dropped, 4))
    return {name: value for name, value in state.items() if name not in dropped}


def _misfit_hint(faults: Mapping[str, list[str]]) -> str:
    hint = "Check that SOURCE builds the network that was trained."
    if faults["missing"] or faults["misshapen"]:
        return f"{hint} --arg NAME=VALUE passes arguments to it."
    extra = faults["unexpected"]
    names = extra if len(extra) <= 4 else dict.fromkeys(name.partition(".")[0] for name in extra)
    flags = shlex.join(word for name in list(names)[:8] for word in ("--ignore-weights", name))
    return f"{hint} If those keys belong to training alone, leave them out with: {flags}"


def load_into(
    model: nn.Module, path: Path, *, key: str | None, trusted: bool, ignore: Sequence[str] = ()
) -> None:
    """Load the file's weights into `model`. Every key must fit, except those in `ignore`."""
    own = model.state_dict()
    where, state = _choose(read(path, trusted=trusted), path, key, list(own))
    state, stripped = _align(state, list(own))
    state = {k: v for k, v in state.items() if k in own or isinstance(v, torch.Tensor)}
    state = _without(state, ignore, own)
    # safetensors stores tied weights once, and old checkpoints lack BatchNorm's counter.
    tensors = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    given = {id(tensor): state[name] for name, tensor in tensors.items() if name in state}
    state |= {k: given[id(v)] for k, v in tensors.items() if k not in state and id(v) in given}
    state |= {k: v for k, v in own.items() if k not in state and k.endswith("num_batches_tracked")}
    faults = {
        "missing": [name for name in own if name not in state],
        "unexpected": [name for name in state if name not in own],
        "misshapen": [
            f"{name} (file {list(getattr(state[name], 'shape', ()))}, model {list(tensor.shape)})"
            for name, tensor in tensors.items()
            if name in state and not nn.parameter.is_lazy(tensor)
            if getattr(state[name], "shape", None) != tensor.shape
        ],
    }
    if any(faults.values()):
        lines = [
            f"\n  {len(keys)} {what}: {listing(keys, 6)}" for what, keys in faults.items() if keys
        ]
        raise InputError(
            f"The weights in {path} do not fit {type(model).__name__}:{''.join(lines)}",
            _misfit_hint(faults),
        )
    # Layers read their keys by a version, which renaming has lost. The keys are now the model's.
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(own, "_metadata", None)
    try:
        model.load_state_dict(versioned)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not load: {error}") from None
    details = [f" from '{where}'"] * bool(where) + [f", without the prefix {stripped}"] * bool(
        stripped
    )
    log.info("Loaded %d tensors of %s%s", len(state), path, "".join(details))
