"""Loading `hf:ID`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triton_parity.core.datasets import labels
from triton_parity.core.errors import missing_extra
from triton_parity.runtime.sources.hubs import LoadedModel, from_timm, hub_error
from triton_parity.runtime.sources.hugging_face import text, vision


def from_hugging_face(name: str, arguments: Mapping[str, Any], pretrained: bool) -> LoadedModel:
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
            is_random = bool(report["missing_keys"])
        else:
            model, is_random = getattr(kind, "from_config", kind)(config), True
        loaded = _describe(name, model)
    except Exception as error:  # Each HTTP library has its own tree of errors.
        raise hub_error(f"hf:{name}", error) from None
    classes = [config.id2label[index] for index in sorted(config.id2label or {})]
    named = () if all(each.startswith("LABEL_") for each in classes) else labels.clean(classes)
    return replace(loaded, model=model.float(), labels=named, random_weights=is_random)


def _describe(name: str, model: Any) -> LoadedModel:
    if model.main_input_name == "input_ids":
        return text.describe(name, model)
    if model.main_input_name == "pixel_values":
        return vision.describe(name, model)
    return LoadedModel(model)
