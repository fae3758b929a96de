"""Publishing an artifact as a new version: its file, labels, manifest and config, all at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from triton_parity.core import files
from triton_parity.core.datasets.processor import FOLDER as PROCESSOR
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.errors import InputError, RefusedError, UnavailableError, suggest
from triton_parity.core.repository import atomic_write, model_files, store
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import serving_options
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime import formats
from triton_parity.runtime.formats.format import Format
from triton_parity.validate.linter.commands import lint_pair

# What to do with a config that was edited by hand: fail, build on it, or start a new one.
EditedConfig = Literal["refuse", "keep", "replace"]


@dataclass(frozen=True)
class Target:
    """Where an artifact goes, and how it is to be served."""

    repo: Repository
    name: str
    serving: ServingOptions = field(default_factory=ServingOptions)
    edited_config: EditedConfig = "refuse"

    @classmethod
    def checked(
        cls, repo: files.StrPath, name: str, options: ServingOptions | None, edited: EditedConfig
    ) -> "Target":
        """Return a Target, raising now, before the slow work, if publishing to it would fail."""
        target = cls(Repository(repo), store.check_name(name), options or ServingOptions(), edited)
        if target.repo.path.exists() and not target.repo.path.is_dir():
            raise InputError(f"The model repository {repo} is not a folder.", "Check --repo.")
        target.base_config()
        return target

    @property
    def folder(self) -> Path:
        return self.repo.path / self.name

    def base_config(self) -> tuple[Config | None, bool]:
        """Return the config to build on, and whether the result is generated (not hand-edited)."""
        path = self.folder / configs.FILE
        if not path.exists():
            return None, True
        if configs.is_stamped(configs.read_text(path)):
            return configs.read(path), True
        if self.edited_config == "refuse":
            raise RefusedError(
                f"{path} was written or edited by hand, so nothing was published.",
                "Pass '--edited-config keep' to change only its tensors and version, "
                "'--edited-config replace' to write a new one (a copy is kept), or another --name.",
            )
        if self.edited_config == "keep":
            return configs.read(path, skip_unknown=False), False
        return None, True


@contextmanager
def workspace() -> Iterator[Path]:
    """Yield a temporary folder for files that are not checked yet."""
    try:
        with files.temporary_folder() as folder:
            yield folder
    except files.DiskFullError as error:
        raise UnavailableError(f"Nothing was published. {error.message}", error.hint) from None
    except OSError as error:
        raise UnavailableError(f"Nothing was published: {error}.") from None


def labelled_output(signature: Signature, count: int) -> TensorSpec | None:
    """Return the output that has `count` entries, one for each class. Logits are preferred."""
    matching = [spec for spec in signature.outputs if count in spec.shape[:1] + spec.shape[-1:]]
    return min(matching, key=lambda spec: "logit" not in spec.name.lower(), default=None)


def publish(
    target: Target,
    file: Path,
    manifest: Manifest,
    parent: Artifact | None = None,
    *,
    beside: Sequence[Path] = (),
    processor: Processor | None = None,
) -> Artifact:
    """Publish `file` as a new version, with its external data and the files in `beside` next to it.

    A variant's first config is based on its `parent`'s, and it gets a copy of its processor.
    """
    content = _data_files(file, manifest)
    manifest = replace(manifest, sha256=model_files.sha256(file))
    content |= {manifest.file: file, manifests.FILE: file.with_name(manifests.FILE)}
    content |= {each.name: each for each in beside}
    if stored := processor or (parent.processor if parent else None):
        content |= stored.files
    files.write_text(content[manifests.FILE], manifest.render())
    if manifest.labels:
        content[store.LABELS] = file.with_name(store.LABELS)
        files.write_text(content[store.LABELS], "".join(f"{x}\n" for x in manifest.labels))
    with atomic_write.writing(target.repo) as scratch:
        base, generated = target.base_config()
        version = atomic_write.next_version(target.folder)
        config = build_config(target.name, manifest, version, base, parent)
        formats.for_filename(manifest.file).adapt_config(config, file)
        apply_options(target.serving, config, manifest.signature)
        pin_newest(config, target.repo, target.name, version, manifest)
        require_servable(target.name, config, file, run=bool(config.model_warmup))
        text = configs.render(config, stamp=generated)
        atomic_write.add_version(target.folder, version, content, text, scratch)
    return Artifact(target.name, version, target.folder / str(version), config, manifest)


def _data_files(file: Path, manifest: Manifest) -> dict[str, Path]:
    data = model_files.data_files(file)
    own = (manifests.FILE, store.LABELS, store.EXPORT, store.LAST_CONFIG, store.REJECTED)
    for name in data:
        if name.partition("/")[0] in (manifest.file, PROCESSOR, *own):
            raise InputError(
                f"The model keeps weights in '{name}', a name that a version's folder needs.",
                "Save the model with another name for its external data.",
            )
    return data


def apply_options(options: ServingOptions, config: Config, signature: Signature) -> None:
    """Edit `config` as `options` say. Refuse a parameter that the model's backend does not read."""
    file_format = formats.for_config(config, configs.backend(config))
    for key, value in options.parameters.items():
        if value and file_format and file_format.load and key not in file_format.parameters:
            known = file_format.parameters
            hint = suggest(key.upper() if "".join(known).isupper() else key.lower(), known)
            raise InputError(f"The {file_format.backend_title} has no parameter '{key}'.", hint)
    serving_options.apply(options, config, signature)


def require_servable(name: str, config: Config, file: Path, *, run: bool = False) -> None:
    """Lint a config against the file that it is about to serve."""
    errors = [each for each in lint_pair(name, config, file, run=run) if each.severity == "error"]
    if errors:
        lines = "".join(f"\n  {each.rule}: {each.message}" for each in errors)
        raise InputError(
            f"Triton cannot serve '{name}' with this config, so nothing was changed:{lines}",
            errors[0].fix,
        )


def build_config(
    name: str, manifest: Manifest, version: int, base: Config | None, parent: Artifact | None = None
) -> Config:
    """Return a copy of `base`, or else of the parent's config, updated to serve `manifest`."""
    signature = manifest.signature
    file_format = formats.for_filename(manifest.file)
    config = _starting_config(parent.config if base is None and parent else base, file_format)
    was_batched = bool(config.max_batch_size)
    config.name, config.platform = name, file_format.platform
    for stale in ("backend", "default_model_filename", "runtime"):
        config.ClearField(stale)
    if file_format.platform == configs.AOTI:  # NVIDIA's examples name both.
        config.backend = file_format.backend
    configs.set_signature(config, signature)
    if manifest.labels and (spec := labelled_output(signature, len(manifest.labels))):
        # The file is in the version's folder, so that the labels switch with the weights.
        config.output[signature.outputs.index(spec)].label_filename = f"{version}/{store.LABELS}"
    _update_batching(config, signature.max_batch_size, was_batched=was_batched)
    # Regenerate warm-up that this tool generated, or that belongs to the parent.
    warmups = [sample.name for sample in config.model_warmup]
    if warmups and (base is None or all(each.startswith("zeros_") for each in warmups)):
        del config.model_warmup[:]
        serving_options.add_warmup(config, signature)
    if manifest.is_engine:
        for group in config.instance_group or [config.instance_group.add()]:
            group.kind = "KIND_GPU"
    return config


def _starting_config(start: Config | None, file_format: Format) -> Config:
    """Return a copy of `start`, or a new config. A new format drops the old one's options."""
    config = configs.new() if start is None else configs.copy(start)
    if start is None or formats.for_config(config, configs.backend(config)) is not file_format:
        for name in ("cc_model_filenames", "model_operations"):
            config.ClearField(name)
        if config.HasField("optimization"):
            for name in ("graph", "cuda", "execution_accelerators"):
                config.optimization.ClearField(name)
        for group in config.instance_group:
            group.ClearField("profile")
        for each in formats.FORMATS:
            for key in each.parameters:
                config.parameters.pop(key, None)
        for key, value in file_format.default_parameters.items():
            config.parameters[key].string_value = value
    return config


def _update_batching(config: Config, max_batch_size: int, *, was_batched: bool) -> None:
    if not max_batch_size:
        config.ClearField("dynamic_batching")
    elif not was_batched:
        config.dynamic_batching.SetInParent()
    elif config.HasField("dynamic_batching"):
        sizes = config.dynamic_batching.preferred_batch_size
        sizes[:] = [size for size in sizes if size <= max_batch_size]


def pin_newest(
    config: Config, repo: Repository, name: str, version: int, manifest: Manifest | None
) -> None:
    """Pin `version`, and up to `serve_versions` - 1 earlier ones that fit the same config."""
    requested = configs.parameters(config).get(serving_options.VERSIONS_KEY, "1")
    count = int(requested) if requested.isdecimal() else 1
    pinned = {version: manifest}
    earlier = [number for number in store.trusted_versions(repo.path / name) if number < version]
    for number in earlier[::-1][: max(count - 1, 0)]:
        older = repo.get(f"{name}:{number}").manifest
        if _interface(older) != _interface(manifest):
            break
        pinned[number] = older
    digests = [each.sha256 for _, each in sorted(pinned.items()) if each]
    configs.pin(config, sorted(pinned), digests)


def _interface(manifest: Manifest | None) -> object:
    return (manifest.signature, manifest.labels, manifest.file) if manifest else None
