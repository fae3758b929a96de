"""Loading `hf:ID`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from triton_parity.core.datasets import labels
from triton_parity.core.errors import InputError, ParityError, listing, missing_extra
from triton_parity.runtime.sources import flatten_io, parts
from triton_parity.runtime.sources.hubs import LoadedModel, from_timm, hub_error
from triton_parity.runtime.sources.hugging_face import sentences, speech, text, vision

# The arguments that say where a repository's files are, and so hold for each of them.
_LOCATION = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
_TO_GENERATE = "To serve generation, use Triton's TensorRT-LLM or vLLM backend."


def from_hugging_face(
    name: str, arguments: Mapping[str, Any], pretrained: bool, submodule: str | None = None
) -> LoadedModel:
    if name.startswith("timm/"):
        return from_timm(name, arguments, pretrained)
    location = {key: arguments[key] for key in _LOCATION if key in arguments}
    try:
        with _quiet():
            model, missing = _build(name, arguments, location, pretrained)
            described = _nearest_model(model, submodule)
            loaded = _describe(name, described, location)
            if not submodule:
                loaded = _as_a_whole(name, model, loaded, location)
    except ParityError:
        raise
    except Exception as error:  # Each HTTP library has its own tree of errors.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"hf:{name} needs Python code from its repository, which is not run unasked.",
                "If you have read that code and trust it, pass: --arg trust_remote_code=True",
            ) from None
        raise hub_error(f"hf:{name}", error) from None
    for module in model.modules():
        # The tracer reads every property, and `loss_function` warns if this is not set.
        if getattr(module, "loss_type", "") is None:
            module.loss_type = "ForCausalLM"
    state = model.state_dict(keep_vars=True)
    random = {key: state[key] for key in sorted(missing) if key in state}
    return replace(loaded, whole=model, random_weights=not pretrained, random_tensors=random)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' report on loading, which also lists weights that are never used."""
    try:
        from transformers.utils import logging
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    library: Any = logging
    level, had_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity_error()
    if not sys.stderr.isatty():
        library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(level)
        if had_bars:
            library.enable_progress_bar()


def _build(
    name: str, arguments: Mapping[str, Any], location: Mapping[str, Any], pretrained: bool
) -> tuple[Any, set[str]]:
    """Return the model, and the names of the weights that its checkpoint lacks."""
    import transformers

    # Without an explicit False, transformers would prompt the user.
    trust = {"trust_remote_code": arguments.get("trust_remote_code") or False}
    config = transformers.AutoConfig.from_pretrained(name, **{**arguments, **trust})
    config.use_cache = False
    architecture = config.architectures[0] if config.architectures else "AutoModel"
    kind: Any = getattr(transformers, architecture, transformers.AutoModel)
    is_auto = hasattr(kind, "from_config")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # So `compare --eager` builds the same model.
        if not pretrained:
            return (kind.from_config(config, **trust) if is_auto else kind(config)).float(), set()
        model, report = kind.from_pretrained(
            name,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **location,
            **(trust if is_auto else {}),
        )
    if unfit := sorted(report["mismatched_keys"]):
        sizes = (f"{key} (file {list(saved)}, model {list(own)})" for key, saved, own in unfit)
        message = f"The weights of hf:{name} do not fit its config: {listing(sizes, 3)}."
        raise InputError(message, "Check --arg, or pass --weights FILE." if arguments else "")
    return model.float(), set(report["missing_keys"])


def _nearest_model(whole: Any, submodule: str | None) -> Any:
    """Return the innermost model on the way to a part that takes text, sound or images itself."""
    nearest = module = whole
    for word in parts.full_path(whole, submodule).split(".") if submodule else ():
        module = module.get_submodule(word)
        if getattr(module, "main_input_name", None) in flatten_io.parameters_of(module).names:
            nearest = module
    return nearest


def _describe(name: str, model: Any, location: Mapping[str, Any]) -> LoadedModel:
    if model.main_input_name == "input_ids":
        if not hasattr(model.config, "vocab_size"):
            towers = [
                key for key, each in model.named_children() if hasattr(each, "main_input_name")
            ]
            hint = f"Convert one part, with --submodule and one of: {listing(towers)}."
            refusal = InputError(f"hf:{name} takes more than one kind of input.", hint)
            return LoadedModel(model, refusal=refusal if towers else None)
        return text.describe(name, model, location)
    if model.main_input_name in speech.INPUT_NAMES:
        return speech.describe(name, model, location)
    if model.main_input_name == "pixel_values":
        return vision.describe(name, model, location)
    return LoadedModel(model)


def _as_a_whole(
    name: str, model: Any, loaded: LoadedModel, location: Mapping[str, Any]
) -> LoadedModel:
    """Add what holds for the repository's model, and for none of its parts."""
    config = model.config
    classes = [config.id2label[index] for index in sorted(config.id2label or {})]
    if not loaded.labels and not all(each.startswith("LABEL_") for each in classes):
        loaded = replace(loaded, labels=labels.clean(classes))
    if model.main_input_name == "input_ids" and loaded.task is None:
        loaded = sentences.add_embedding(loaded, name, location)
    has_decoder = config.is_encoder_decoder and loaded.task is None
    if loaded.task or not (model.can_generate() or has_decoder):
        return loaded
    hint = _TO_GENERATE
    if config.is_encoder_decoder:
        encoder = model.get_encoder()
        path = next(path for path, each in model.named_modules() if each is encoder)
        hint += f" To convert its encoder, pass: --submodule {path}"
    problem = f"hf:{name} generates its answer token by token, and that is out of scope."
    note = f"{problem} What is converted is one forward pass. {hint}"
    notes = {**loaded.notes, "generation": note} if model.can_generate() else loaded.notes
    refusal = InputError(problem, hint) if config.is_encoder_decoder else None
    return replace(loaded, notes=notes, refusal=refusal)
