"""A model, an ensemble or a multi-model set as SageMaker's `model.tar.gz`."""

import gzip
import logging
import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.repository import gate, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton.releases import Release
from triton_parity.deploy import native_code
from triton_parity.deploy.python_backend import ensembles, generate
from triton_parity.deploy.sagemaker import image_uri
from triton_parity.validate.linter import commands

log = logging.getLogger(__name__)

DEFAULT_RELEASE = image_uri.NEWEST_RELEASE


@dataclass(frozen=True)
class Packaged:
    """The archives, and the image, mode and environment for SageMaker's CreateModel.

    `inference_ami_version` is for the production variant of a GPU endpoint. It selects the driver.
    """

    archives: tuple[Path, ...]
    image: str
    mode: str
    environment: dict[str, str]
    inference_ami_version: str | None = None


def package(
    models: Sequence[str] = (),
    *,
    output: files.StrPath | None = None,
    multi_model: bool = False,
    release: str = DEFAULT_RELEASE,
    region: str | None = None,
    image: str | None = None,
    repo: files.StrPath = store.DEFAULT,
) -> Packaged:
    """Lint models, and write SageMaker archives. The same models always give the same bytes.

    Args:
        models: The models. By default the selected model, or `pt`. An ensemble includes its steps.
        output: The archive to write, or with `multi_model` a folder for the archives.
        multi_model: Whether to write one archive for each model, for a multi-model endpoint.
        release: The tag of SageMaker's Triton image, such as "26.05".
        region: The AWS region. By default AWS_REGION, or us-east-1.
        image: The URI of an image to use in place of SageMaker's.
        repo: The model repository.
    """
    repository, target = Repository(repo), Release.parse(release)
    chosen = [repository.get(model) for model in ([models] if isinstance(models, str) else models)]
    chosen = chosen or [generate.resolve(repository, None)]
    if len(chosen) > 1 and not multi_model:
        raise InputError("One endpoint serves one model or ensemble.", "Pass --multi-model.")
    image = image or image_uri.uri(region, target)
    groups = [_with_members(repository, artifact) for artifact in chosen]
    members = {each.name: each for group in groups for each in group}.values()
    for artifact in members:
        for version in _served_versions(artifact):
            gate.require_deployable(repository.get(f"{artifact.name}:{version}"))
    for artifact in members:
        _require_servable(repository, artifact, target)
    native_code.warn_of_hardware(members)
    ensembles.warn_of_packages(members)
    archives = _archive_paths(repository, chosen, output, multi_model)
    for archive, group in zip(archives, groups, strict=True):
        _write(archive, group)
    if multi_model:
        mode, environment = "MultiModel", {"SAGEMAKER_MULTI_MODEL": "true"}
    else:
        mode, environment = "SingleModel", {"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": chosen[0].name}
    ami_version = image_uri.inference_ami_version(target)
    return Packaged(tuple(archives), image, mode, environment, ami_version)


def _archive_paths(
    repository: Repository, models: list[Artifact], output: files.StrPath | None, multi_model: bool
) -> list[Path]:
    default = "models" if multi_model else "model.tar.gz"
    path = files.as_path(default if output is None else output, "output")
    archives = [path / f"{each.name}.tar.gz" for each in models] if multi_model else [path]
    if any(archive.resolve().is_relative_to(repository.path.resolve()) for archive in archives):
        raise InputError("The archives would lie inside the repository.", "Pass another --output.")
    return archives


def _with_members(repository: Repository, artifact: Artifact) -> list[Artifact]:
    """Return the model and, for an ensemble, the models of its steps at every depth."""
    group = [artifact]
    for each in group:  # The list grows during the loop.
        for step in each.config.ensemble_scheduling.step:
            if all(step.model_name != known.name for known in group):
                group.append(repository.get(step.model_name))
    return group


def _served_versions(artifact: Artifact) -> list[int]:
    return store.served_versions(artifact.config, store.versions(artifact.folder.parent))


def _require_servable(repository: Repository, artifact: Artifact, release: Release) -> None:
    if artifact.version not in _served_versions(repository.get(artifact.name)):
        raise InputError(
            f"{artifact} is not the version that is served.", f"Run: convert rollback {artifact}"
        )
    findings = commands.lint(artifact.folder.parent, release=release.tag)
    for each in findings:
        if each.severity == "warning":
            log.warning("%s: %s. %s", each.model, each.message, each.fix)
    if errors := [each for each in findings if each.severity == "error"]:
        lines = "".join(f"\n  {each.rule}: {each.message}" for each in errors)
        raise RefusedError(
            f"'{artifact.name}' would not work on Triton {release}:{lines}", errors[0].fix
        )


def _entries(artifact: Artifact) -> Iterator[Path]:
    """Yield the model's folders and files, without unserved versions, old configs and exports."""
    root, served = artifact.folder.parent, _served_versions(artifact)
    left_out = (store.LAST_CONFIG, store.EXPORT)
    for folder, children, names in os.walk(root, followlinks=True):
        children[:] = sorted(name for name in children if name[0] != "." and name != "__pycache__")
        if Path(folder) == root:
            children[:] = [c for c in children if store.version_number(c) in (None, *served)]
        yield Path(folder)
        for name in sorted(names):
            if name not in left_out and not name.startswith("config.replaced-"):
                yield Path(folder, name)


def _write(archive: Path, group: Sequence[Artifact]) -> None:
    with (
        files.replacing(archive) as temporary,
        temporary.open("wb") as raw,
        gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for artifact in sorted(group, key=lambda each: each.name):
            for path in _entries(artifact):
                # Store no owner or date. Store links as files, because SageMaker refuses links.
                entry = tarfile.TarInfo(path.relative_to(artifact.repo.path).as_posix())
                entry.mode = 0o755 if path.is_dir() or path.stat().st_mode & stat.S_IXUSR else 0o644
                if path.is_dir():
                    entry.type = tarfile.DIRTYPE
                    tar.addfile(entry)
                    continue
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    tar.addfile(entry, file)
