"""`convert config`: changing how a published model is served."""

import difflib
from dataclasses import replace

from triton_parity.convert import publishing
from triton_parity.core.files import StrPath
from triton_parity.core.repository import atomic_write, store
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime import formats, local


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
        is_optional = formats.for_file(artifact.config, artifact.path).completes_config
        is_new = is_optional and not path.exists()
        config = configs.new() if is_new else configs.read(path, skip_unknown=False)
        before = configs.render(config).splitlines(keepends=True)
        if _depend_on_tensors(options):  # Write out what the backend would add to the config.
            artifact = local.as_served(replace(artifact, config=config))
            config = artifact.config
        publishing.apply_options(options, config, artifact.signature)
        if options.serve_versions is not None:
            publishing.pin_newest(config, repository, name, artifact.version, artifact.manifest)
        after = configs.render(config).splitlines(keepends=True)
        diff = "".join(difflib.unified_diff(before, after, str(path), str(path)))
        if diff:
            publishing.require_servable(name, config, artifact.path, run=bool(options.warmup))
        if diff and not dry_run:
            is_generated = not is_new and configs.is_stamped(configs.read_text(path))
            text = configs.render(config, stamp=is_generated)
            atomic_write.replace_config(path.parent, text, scratch)
    return diff


def _depend_on_tensors(options: ServingOptions) -> bool:
    """Return whether there is an option for batching or warm-up."""
    rest = replace(options, instances=None, device=None, gpus=None, response_cache=None)
    return replace(rest, serve_versions=None, parameters={}) != ServingOptions()
