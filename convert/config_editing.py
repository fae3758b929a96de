"""`convert config`: changing how a published model is served."""

import difflib

from triton_parity.convert import publishing
from triton_parity.core.files import StrPath
from triton_parity.core.repository import atomic_write, store
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.serving_options import ServingOptions


def configure(
    name: str, options: ServingOptions, *, dry_run: bool = False, repo: StrPath = store.DEFAULT
) -> str:
    """Change how a model is served, and return the change to its config as a unified diff.

    Args:
        name: The model.
        options: The settings to change. Every other field of the config is kept.
        dry_run: Check the change and return the diff, but write nothing.
        repo: The model repository.
    """
    repository = store.Repository(repo)
    repository.get(store.check_name(name))  # Fail before the lock creates a missing repository.
    with atomic_write.writing(repository) as scratch:
        artifact = repository.get(name)
        path = artifact.folder.parent / configs.FILE
        config = configs.read(path, skip_unknown=False)
        before = configs.render(config).splitlines(keepends=True)
        publishing.apply_options(options, config, artifact.signature)
        if options.serve_versions is not None:
            publishing.pin_newest(config, repository, name, artifact.version, artifact.manifest)
        after = configs.render(config).splitlines(keepends=True)
        diff = "".join(difflib.unified_diff(before, after, str(path), str(path)))
        if diff:
            publishing.require_servable(name, config, artifact.path, run=bool(options.warmup))
        if diff and not dry_run:
            text = configs.render(config, stamp=configs.is_stamped(configs.read_text(path)))
            atomic_write.replace_config(path.parent, text, scratch)
    return diff
