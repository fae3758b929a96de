"""Reading what the sentence-transformers library saves beside a model, to embed as it does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from triton_parity.core import tasks
from triton_parity.core.errors import InputError, first_line
from triton_parity.runtime.sources import weights
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face import added_output, pooling

OUTPUT = "sentence_embedding"
# Older releases save one flag for each pooling mode, and join the results in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# They also name the text settings' file after the architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


@dataclass(frozen=True)
class _Files:
    """The files of a repository on the hub, or of a folder."""

    name: str
    location: Mapping[str, Any]

    def find(self, *path: str) -> Path | None:
        from transformers.utils import cached_file

        found = cached_file(
            self.name,
            "/".join(filter(None, path)),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.location,
        )
        return Path(found) if found else None

    def json(self, *path: str) -> Any:
        found = self.find(*path)
        try:
            return json.loads(found.read_bytes()) if found else {}
        except ValueError as error:
            raise InputError(f"its {'/'.join(filter(None, path))} is not JSON: {error}") from None


def add_embedding(loaded: LoadedModel, name: str, location: Mapping[str, Any]) -> LoadedModel:
    """Add the output that the repository's modules.json describes, or a note on why not."""
    repository = _Files(name, location)
    try:
        modules = repository.json("modules.json")
        if len(modules) < 2:  # A reranker lists only its transformer.
            return loaded
        general = repository.json("config_sentence_transformers.json")
        embedder = _embedder(repository, modules, general.get("truncate_dim"))
        processors = tuple(_as_configured(each, repository) for each in loaded.processors)
    except (InputError, LookupError, TypeError, AttributeError, RuntimeError, OSError) as error:
        problem = first_line(error).rstrip(".")
        if not isinstance(error, InputError):
            problem = f"its modules' files cannot be read ({type(error).__name__}: {problem})"
        note = (
            f"hf:{name} gets no {OUTPUT}, because {problem}. Its other outputs are not what "
            "sentence-transformers returns. For that, trace a module that wraps its model."
        )
        return replace(loaded, notes={**loaded.notes, OUTPUT: note})
    notes = dict(loaded.notes)
    if prompt := (general.get("prompts") or {}).get(general.get("default_prompt_name")):
        notes["prompt"] = (
            f"sentence-transformers puts {prompt!r} before each text for hf:{name}. "
            "Begin your texts with it."
        )
        if not repository.json(modules[1]["path"], "config.json").get("include_prompt", True):
            notes["prompt"] += f" It leaves those tokens out of the pooling; {OUTPUT} does not."
    return replace(
        loaded,
        model=added_output.with_output(loaded.model, OUTPUT, embedder),
        task=tasks.SENTENCE_SIMILARITY,
        output_kinds={OUTPUT: "embedding"},
        processors=processors,
        notes=notes,
    )


def _embedder(repository: _Files, modules: Any, size: int | None) -> pooling.Embedder:
    kinds = [_kind(module["type"]) for module in modules]
    for position, kind in enumerate(kinds):
        known = (("Transformer",), ("Pooling",), ("Dense", "Normalize", "Dropout"))
        if kind not in known[min(position, 2)]:
            raise InputError(f"module {position}, {modules[position]['type']}, is not supported")
    config = repository.json(modules[1]["path"], "config.json")
    if not config:
        raise InputError(f"its {modules[1]['path']}/config.json is missing")
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - set(pooling.MODES):
        raise InputError(f"the pooling mode {min(unknown)!r} is not supported")
    later = zip(kinds[2:], modules[2:], strict=True)
    layers = [_layer(repository, kind, each["path"]) for kind, each in later if kind != "Dropout"]
    return pooling.Embedder(modes, [*layers, pooling.Truncate(size)] if size else layers)


def _kind(class_path: str) -> str | None:
    """Return the name of one of the library's own classes. Any other could compute anything."""
    return (
        class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else None
    )


def _layer(repository: _Files, kind: str | None, folder: str) -> nn.Module:
    config = repository.json(folder, "config.json")
    if {config.get(f"module_{side}_name") for side in ("input", "output")} - {None, OUTPUT}:
        raise InputError(f"its {folder} works on something other than the pooled vector")
    if kind == "Normalize":
        return pooling.Normalize()
    named = config.get("activation_function", "torch.nn.Tanh")
    if not named.startswith("torch.nn.") or not hasattr(nn, named.rpartition(".")[2]):
        raise InputError(f"the activation of its {folder}, {named}, is not in torch.nn")
    file = repository.find(folder, "model.safetensors") or repository.find(
        folder, "pytorch_model.bin"
    )
    if file is None:
        raise InputError(f"its {folder} has no weights")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    activation = getattr(nn, named.rpartition(".")[2])()
    dense = pooling.Dense(linear, activation, adds_input=config.get("use_residual", False))
    dense.load_state_dict(weights.read(file, trusted=False))
    return dense


def _as_configured(tokenizer: Any, repository: _Files) -> Any:
    """Return the tokenizer, set to cut and to lower-case texts as the library does."""
    import transformers
    from tokenizers import normalizers

    found = (repository.json(f"sentence_{each}_config.json") for each in _ARCHITECTURES)
    config: dict[str, Any] = next(filter(None, found), {})
    tokenizer.model_max_length = config.get("max_seq_length") or tokenizer.model_max_length
    if not config.get("do_lower_case"):
        return tokenizer
    backend = tokenizer.backend_tokenizer
    steps = [normalizers.Lowercase(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    # A model's own tokenizer class would build its normaliser anew when it is loaded.
    kept = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **tokenizer.special_tokens_map,
        **{key: getattr(tokenizer, key) for key in kept},
    )
