"""Rendering a `model.py`, and publishing it."""

import pprint
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from triton_parity.convert.publishing import Target
from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import atomic_write, gate, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime import local
from triton_parity.validate import selection


@dataclass(frozen=True)
class Generated:
    """The name, version and version folder of a generated model that was published."""

    name: str
    version: int
    folder: Path


def resolve(repo: Repository, model: str | None) -> Artifact:
    """Return the named model. With no name, return what `validate select` chose, or else `pt`."""
    artifact = repo.get(model or "pt")
    if model:
        return artifact
    return selection.chosen(artifact) or artifact


def deployable(repo: Repository, model: str | None) -> Artifact:
    """Like `resolve`, but refuse a model that has failed, and warn of one that is unjudged."""
    artifact = resolve(repo, model)
    gate.require_deployable(artifact)
    return local.as_served(artifact)


def declarations(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    """Return the tensors in the form that Triton's `add_input` and `add_output` take."""
    return [
        {
            "name": spec.name,
            "data_type": configs.config_type(spec.dtype),
            "dims": list(spec.shape or (1,)),
        }
        for spec in specs
    ]


def render(template: str, **values: Any) -> str:
    """Render a template. Values are written as Python literals, so user text cannot become code."""
    import jinja2

    folder = resources.files("triton_parity.deploy.python_backend") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / f"{name}.py.jinja").read_text("utf-8")),
        finalize=lambda value: pprint.pformat(value, width=90, compact=True, sort_dicts=False),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    return environment.get_template(template).render(**values)


def check_name(repo: Repository, name: str, *, ensemble: bool = False) -> None:
    """Raise InputError if `name` is invalid, or is taken by a model of another kind."""
    folder = repo.path / store.check_name(name)
    path = folder / configs.FILE
    config = configs.read(path) if path.exists() else configs.new()
    empty = not any(folder.glob("*/*")) and not path.exists()
    same_kind = config.platform == "ensemble" if ensemble else any(folder.glob("*/model.py"))
    if not (empty or same_kind):
        raise InputError(f"{folder} holds another kind of model.", "Pass another --name.")


def publish(
    repo: Repository,
    name: str,
    code: str | None,
    content: Mapping[str, Path] | None = None,
    config: Config | None = None,
    *,
    after: Sequence[Generated] = (),
) -> Generated:
    """Publish a new version of a generated model, or with no `code` of an ensemble.

    In a config's parameters, `{version}` stands for the new version's number. `after` lists what
    this command has published already, so that an error can say what has changed.
    """
    switched = [f"{each.name}:{each.version}" for each in after]
    with atomic_write.writing(repo, switched) as scratch:
        check_name(repo, name, ensemble=code is None)
        folder = repo.path / name
        content = dict(content or {})
        if code is not None:
            files.write_text(content.setdefault("model.py", scratch / atomic_write.GENERATED), code)
        version = atomic_write.next_version(folder, count_empty=code is None)
        path = folder / configs.FILE
        is_generated = path.exists() and configs.is_stamped(configs.read_text(path))
        if config is None and is_generated:  # That config pins the previous version.
            config = configs.new(backend="python")
        if config is not None:
            Target(repo, name).base_config()  # Raises if the config was edited by hand.
            configs.pin(config, [version])
            for value in config.parameters.values():
                value.string_value = value.string_value.replace("{version}", str(version))
        text = None if config is None else configs.render(config, stamp=True)
        atomic_write.add_version(folder, version, content, text, scratch)
    return Generated(name, version, folder / str(version))
