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
from triton_parity.core.repository import atomic_write
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.validate import selection


@dataclass(frozen=True)
class Generated:
    """A published version of a generated model."""

    name: str
    version: int
    folder: Path


def resolve(store: Repository, model: str | None) -> Artifact:
    """A named model; or else what `validate select` chose for `pt`, or `pt` itself."""
    artifact = store.get(model or "pt")
    return artifact if model else selection.chosen(artifact) or artifact


def declared(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    """As `add_input` and `add_output` take them."""
    return [
        {
            "name": spec.name,
            "data_type": configs.config_type(spec.dtype),
            "dims": list(spec.shape or (1,)),
        }
        for spec in specs
    ]


def render(template: str, **values: Any) -> str:
    """Every value goes in as a Python literal, so users' text cannot become code."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(
            lambda name: (
                resources.files("triton_parity.deploy.python_backend")
                / "templates"
                / f"{name}.py.jinja"
            ).read_text("utf-8")
        ),
        finalize=lambda value: pprint.pformat(value, width=90, compact=True, sort_dicts=False),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    return environment.get_template(template).render(**values)


def check_name(store: Repository, name: str, *, ensemble: bool = False) -> None:
    """A generated model may only follow one of its own kind."""
    folder = store.path / repository.check_name(name)
    path = folder / configs.FILE
    config = configs.read(path) if path.exists() else configs.new()
    empty = not any(folder.glob("*/*")) and not path.exists()
    same_kind = config.platform == "ensemble" if ensemble else any(folder.glob("*/model.py"))
    if not (empty or same_kind):
        raise InputError(f"{folder} holds another kind of model.", "Pass another --name.")


def publish(
    store: Repository,
    name: str,
    code: str | None,
    content: Mapping[str, Path] | None = None,
    config: Config | None = None,
    *,
    after: Sequence[Generated] = (),
) -> Generated:
    """Publish a new version of a generated model, or with no `code` of an ensemble.

    In a config's parameters, `{version}` stands for the new version's number. `after` is what the
    same command has published already, which an error must not call unchanged.
    """
    switched = [f"{each.name}:{each.version}" for each in after]
    with atomic_write.writing(store, switched) as scratch:
        check_name(store, name, ensemble=code is None)
        folder, content = store.path / name, dict(content or {})
        if code is not None:
            files.write_text(content.setdefault("model.py", scratch / atomic_write.GENERATED), code)
        version = atomic_write.next_version(folder, count_empty=code is None)
        own = (folder / configs.FILE).exists() and configs.is_stamped(
            configs.read_text(folder / configs.FILE)
        )
        if config is None and own:  # Ours pins the version before this one.
            config = configs.new(backend="python")
        if config is not None:
            Target(store, name).base_config()
            configs.pin(config, [version])
            for value in config.parameters.values():
                value.string_value = value.string_value.replace("{version}", str(version))
        text = None if config is None else configs.render(config, stamp=True)
        atomic_write.land(folder, version, content, text, scratch)
    return Generated(name, version, folder / str(version))
