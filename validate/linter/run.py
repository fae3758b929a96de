"""`validate lint`: a repository, a model, one config, or a running server's configs."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, last_line
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime import formats
from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.clients.served_model import open_server
from triton_parity.validate.linter import config_rules, ensemble, folder_layout, model_file, syntax

RUN_SECONDS = 300
_RESULT_BYTES = 64 << 10
_RUNNER = [sys.executable, "-m", "triton_parity.validate.linter.execute"]


@dataclass
class _Model:
    name: str
    config: Config | None = None
    findings: list[Finding] = field(default_factory=list)
    runnable: list[Path] = field(default_factory=list)


def lint(
    path: files.StrPath = store.DEFAULT, *, run: bool = True, release: str | None = None
) -> list[Finding]:
    """Check what `path` is: a repository, a model's folder, or one config.

    With `run`, each TorchScript file is run in a child process, which runs the file's code.
    `release` is the tag of the Triton image that is to load it.
    """
    found = files.as_path(path, "repository, model or config")
    target = Release.parse(release) if release else None
    if found.is_file():
        model = _read(
            found, found.resolve().parent.name if found.name == configs.FILE else found.stem
        )
        _check_config(model, None, target)
        return _collect([model], run=False)
    if not found.is_dir():
        raise InputError(
            f"{found} does not exist.", "Give a repository, a model's folder or a config."
        )
    children = sorted(child for child in found.iterdir() if child.is_dir())
    numbered = any(
        child.name.isdecimal() and not (child / configs.FILE).exists() for child in children
    )
    one = (found / configs.FILE).exists() or numbered
    folders = [found.resolve()] if one else children
    if not folders:
        raise InputError(f"{found} holds no model.", "Make one with: convert trace SOURCE")
    models = [_check_folder(folder, target) for folder in folders]
    for model in models:
        if model.config is not None and model.config.ensemble_scheduling.step:
            model.findings += ensemble.check_members(model.config, _siblings(folders[0].parent))
    return _collect(models, run=run)


def lint_server(server: Endpoint | str, *, release: str | None = None) -> list[Finding]:
    """Check the configs that a running server has loaded, and report the models that it has not."""
    models = []
    with open_server(server) as client:
        client.transport.index()
        for state in client.states():
            model = _Model(state.name)
            if state.state == "READY":
                model.config = client.transport.config(state.name, state.version)
                _check_config(model, None, Release.parse(release) if release else None)
            elif state.failed:
                model.findings.append(error("not-loaded", state.reason, "Lint its folder."))
            elif state.state != "LOADING":
                message = "it is not loaded: nobody asked for it, or its config has a fault"
                model.findings.append(
                    warning("not-loaded", message, "See the server's log, or lint its folder.")
                )
            models.append(model)
    return _collect(models, run=False)


def lint_pair(name: str, config: Config, file: Path, *, run: bool) -> list[Finding]:
    """A config and a model file that are not in a repository yet."""
    model = _Model(name, config)
    backend = _check_config(model, None, None)
    _check_files(model, backend, [file], None)
    return _collect([model], run=run)


def _read(path: Path, name: str) -> _Model:
    return _Model(name, *syntax.parse(configs.read_text(path)))


def _siblings(root: Path) -> dict[str, Config | None]:
    found: dict[str, Config | None] = dict.fromkeys(Repository(root).names())
    for name in found:
        with suppress(InputError):
            found[name] = _read(root / name / configs.FILE, name).config
    return found


def _check_config(model: _Model, folder: Path | None, release: Release | None) -> str:
    if model.config is None:
        return ""
    backend = folder_layout.infer_backend(model.config, folder)
    model.findings += config_rules.check(model.config, backend)
    model.findings += ensemble.check(model.config)
    model.findings += model_file.check_release(model.config, release)
    return backend


def _check_folder(folder: Path, release: Release | None) -> _Model:
    path = folder / configs.FILE
    try:
        model = _read(path, folder.name) if path.exists() else _Model(folder.name, configs.new())
    except InputError as problem:
        return _Model(
            folder.name, None, [error("syntax", problem.message.rstrip("."), problem.hint)]
        )
    if not path.exists() and (problems := list(_without_config(folder))):
        return _Model(folder.name, None, problems)
    backend = _check_config(model, folder, release)
    if model.config is not None:
        model.findings += folder_layout.check(model.config, backend, folder)
        model.findings += folder_layout.check_environment(
            model.config, folder, release.python if release else None
        )
        present = [
            file
            for file in folder_layout.served_files(model.config, backend, folder)
            if file.exists()
        ]
        _check_files(model, backend, present, release)
    return model


def _without_config(folder: Path) -> Iterator[Finding]:
    backend = folder_layout.infer_backend(configs.new(), folder)
    deeper = next(folder.glob(f"*/{configs.FILE}"), None)
    if deeper:
        message = f"{deeper.relative_to(folder.parent)} lies one folder too deep"
        yield error("layout", message, "Triton looks for REPOSITORY/MODEL/config.pbtxt.")
    elif not store.versions(folder):
        message = "Triton takes every folder for a model, hidden ones too, and this one is none"
        yield error("layout", message, "Move it out of the repository.")
    elif backend == "pytorch":
        message = "it has no config.pbtxt, and the libtorch backend cannot work one out"
        yield error("no-config", message, "`convert trace` on the model file writes one.")


def _check_files(
    model: _Model, backend: str, found: Iterable[Path], release: Release | None
) -> None:
    file_format = formats.for_config(model.config, backend)
    if file_format is None:
        return
    for path in found:
        if wrong_format := list(model_file.check_format(path, file_format)):
            model.findings += wrong_format
            continue
        model.findings += model_file.check_file(
            model.name, model.config, path, file_format, release
        )
        if file_format.load:
            model.runnable.append(path)


def _collect(models: Sequence[_Model], *, run: bool) -> list[Finding]:
    loadable = [m for m in models if run and all(each.severity != "error" for each in m.findings)]
    _run([(model, file) for model in loadable for file in model.runnable])
    named = (replace(each, model=model.name) for model in models for each in model.findings)
    return list(dict.fromkeys(named))


def _run(tasks: list[tuple[_Model, Path]]) -> None:
    """One child does them all, and another takes over if a model kills it."""
    while tasks:
        lines = (
            json.dumps({"config": configs.render(m.config), "file": str(f.resolve())})
            for m, f in tasks
        )
        with files.temporary_folder() as scratch:
            results = scratch / "results"
            # Tries the space first, so that a full disk is not taken for a crash of the model.
            results.write_bytes(bytes(_RESULT_BYTES))
            results.write_bytes(b"")
            try:
                done = subprocess.run(
                    [*_RUNNER, str(results)],
                    input="\n".join(lines).encode(),
                    capture_output=True,
                    cwd=scratch,
                    timeout=RUN_SECONDS,
                    check=False,
                )
                cause = last_line(done.stderr.decode(errors="replace") or "no message")
                ending: Finding | None = error(
                    "crash",
                    f"running it ended the process with status {done.returncode}: {cause}",
                    "It could do the same to the server. --no-run skips this check.",
                )
            except subprocess.TimeoutExpired:
                ending = None
            answered = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
        for (model, _), found in zip(tasks, answered, strict=False):
            model.findings += [Finding(**each) for each in found]
        tasks = tasks[len(answered) :]
        if tasks and (ending or not answered):
            slow = warning(
                "not-run", f"running it took more than {RUN_SECONDS} s", "Compare it on a server."
            )
            tasks.pop(0)[0].findings.append(ending or slow)
