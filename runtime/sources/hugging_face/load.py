"""Loading `hf:ID`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triton_parity.core.datasets import labels
from triton_parity.core.errors import ParityError, missing_extra
from triton_parity.runtime.sources import flatten_io, parts
from triton_parity.runtime.sources.hubs import LoadedModel, from_timm, hub_error
from triton_parity.runtime.sources.hugging_face import speech, text, vision

# The arguments that say where a repository's files are, and so hold for its tokenizer too.
_LOCATION = ("revision", "subfolder", "cache_dir", "token", "local_files_only")


def from_hugging_face(
    name: str, arguments: Mapping[str, Any], pretrained: bool, submodule: str | None = None
) -> LoadedModel:
    if name.startswith("timm/"):
        return from_timm(name, arguments, pretrained)
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    try:
        # Without an explicit False, transformers would prompt the user.
        options = {"trust_remote_code": False, **arguments}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        config.use_cache = False
        architecture = config.architectures[0] if config.architectures else "AutoModel"
        kind = getattr(transformers, architecture, transformers.AutoModel)
        if pretrained:
            model, report = kind.from_pretrained(name, config=config, output_loading_info=True)
            missing = report["missing_keys"]
        else:
            model, missing = getattr(kind, "from_config", kind)(config), ()
        location = {key: arguments[key] for key in _LOCATION if key in arguments}
        described = _nearest_model(model.float(), submodule)
        loaded = _describe(name, described, location)
    except ParityError:
        raise
    except Exception as error:  # Each HTTP library has its own tree of errors.
        raise hub_error(f"hf:{name}", error) from None
    classes = [config.id2label[index] for index in sorted(config.id2label or {})]
    named = () if all(each.startswith("LABEL_") for each in classes) else labels.clean(classes)
    if described is model:
        loaded = replace(loaded, labels=loaded.labels or named)
    state = model.state_dict(keep_vars=True)
    random = {key: state[key] for key in sorted(missing) if key in state}
    return replace(loaded, whole=model, random_weights=not pretrained, random_tensors=random)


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
        return text.describe(name, model, location)
    if model.main_input_name in speech.INPUT_NAMES:
        return speech.describe(name, model)
    if model.main_input_name == "pixel_values":
        return vision.describe(name, model, location)
    return LoadedModel(model)
