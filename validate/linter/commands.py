"""The linter's entry points: for a repository, a model, one config or a running server."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, last_line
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
_RUNNER = [sys.executable, "-m", "triton_parity.validate.linter.run_model"]


@dataclass
class _Model:
    name: str
    config: Config | None = None
    findings: list[Finding] = field(default_factory=list)
    runnable: list[Path] = field(default_factory=list)
    unrunnable: str = ""  # Why the model's files cannot be run here, if they cannot.


def lint(
    path: files.StrPath = store.DEFAULT, *, run: bool = True, release: str | None = None
) -> list[Finding]:
    """Find what would make Triton fail to load a model, fail requests or return wrong outputs.

    Args:
        path: A model repository, one model's folder, or one config file.
        run: Whether to also run each model file, in a child process. This executes the
            file's code, so turn it off for files that you do not trust.
        release: The Triton release to check against, such as "25.04".

    Returns:
        The errors and warnings of all models. The list is empty if nothing is wrong.

    Raises:
        InputError: If `path` does not exist or contains no model.
    """
    path = files.as_path(path, "repository, model or config")
    target = Release.parse(release) if release else None
    if path.is_file():
        name = path.resolve().parent.name if path.name == configs.FILE else path.stem
        model = _read(path, name)
        _check_config(model, None, target)
        return _collect([model], run=False)
    folders = _model_folders(path)
    models = [_check_folder(folder, target) for folder in folders]
    for model in models:
        if model.config is not None and model.config.ensemble_scheduling.step:
            model.findings += ensemble.check_members(model.config, _read_configs(folders[0].parent))
    return _collect(models, run=run)


def lint_server(server: Endpoint | str, *, release: str | None = None) -> list[Finding]:
    """Check the configs that a running server has loaded, and report the models that it has not.

    Args:
        server: The server's URL, or an Endpoint with its headers and certificates.
        release: The Triton release to check against, such as "25.04".
    """
    models = []
    with open_server(server) as client:
        if client.lacks_extensions:
            raise UnavailableError(
                f"The server at {client.transport.url} lacks Triton's extensions, so it has no "
                "configs to lint.",
                "Lint the model's folder, or check its answers with `validate compare`.",
            )
        client.transport.index()
        for state in client.states():
            model = _Model(state.name)
            if state.state == "READY":
                model.config = client.transport.config(state.name, state.version)
                _check_config(model, None, Release.parse(release) if release else None)
            elif state.failed:
                model.findings.append(error("not-loaded", state.reason, "Lint the model's folder."))
            elif state.state != "LOADING":
                message = "the model is not loaded: no load was requested, or its config is invalid"
                fix = "See the server's log, or lint the model's folder."
                model.findings.append(warning("not-loaded", message, fix))
            models.append(model)
    return _collect(models, run=False)


def lint_pair(name: str, config: Config, file: Path, *, run: bool) -> list[Finding]:
    """Check a config and a model file that are not in a repository yet."""
    model = _Model(name, config)
    backend = _check_config(model, None, None)
    if not (config.platform or backend):  # As Triton does, go by the file's name.
        backend = next((b for b, each in configs.DEFAULT_FILES.items() if each == file.name), "")
    _check_files(model, backend, [file], None)
    return _collect([model], run=run)


def _model_folders(path: Path) -> list[Path]:
    """Return `path` itself if it is a model's folder, and otherwise its subfolders."""
    if not path.is_dir():
        hint = "Give a repository, a model's folder or a config."
        raise InputError(f"{path} does not exist.", hint)
    children = sorted(child for child in path.iterdir() if child.is_dir())
    has_version = any(c.name.isdecimal() and not (c / configs.FILE).exists() for c in children)
    if has_version or (path / configs.FILE).exists():
        return [path.resolve()]
    if not children:
        raise InputError(f"{path} holds no model.", "Make one with: convert trace SOURCE")
    return children


def _read(path: Path, name: str) -> _Model:
    return _Model(name, *syntax.parse(configs.read_text(path)))


def _read_configs(root: Path) -> dict[str, Config | None]:
    """Return the config of each model in a repository, or None where it cannot be read."""
    by_name: dict[str, Config | None] = dict.fromkeys(Repository(root).names())
    for name in by_name:
        with suppress(InputError):
            by_name[name] = _read(root / name / configs.FILE, name).config
    return by_name


def _check_config(model: _Model, folder: Path | None, release: Release | None) -> str:
    """Add the findings on the config alone to `model`, and return the model's backend."""
    if model.config is None:
        return ""
    backend = store.infer_backend(model.config, folder)
    model.findings += config_rules.check(model.config, backend)
    model.findings += ensemble.check(model.config)
    model.findings += model_file.check_release(model.config, release)
    return backend


def _check_folder(folder: Path, release: Release | None) -> _Model:
    path = folder / configs.FILE
    try:
        model = _read(path, folder.name) if path.exists() else _Model(folder.name, configs.new())
    except InputError as problem:
        unreadable = error("syntax", problem.message.rstrip("."), problem.hint)
        return _Model(folder.name, findings=[unreadable])
    problems = [] if path.exists() else list(_check_without_config(folder))
    if problems:
        return _Model(folder.name, findings=problems)
    backend = _check_config(model, folder, release)
    if model.config is not None:
        python = release.python if release else None
        model.findings += folder_layout.check(model.config, backend, folder, python)
        served = folder_layout.served_files(model.config, backend, folder)
        _check_files(model, backend, [file for file in served if file.exists()], release)
        model.unrunnable = _why_unrunnable(model.config, backend)
    return model


def _why_unrunnable(config: Config, backend: str) -> str:
    """A Python model is a program, which declares its own tensors: there is no file to check."""
    file_format = formats.for_config(config, backend)
    if config.cc_model_filenames:
        return "the files of cc_model_filenames were not checked"
    if file_format and not file_format.load:
        return (
            f"the config was not held against the file: {file_format.description} cannot run here"
        )
    if file_format is None and backend not in ("", "python", "pytorch"):
        return f"files of the {backend} backend are not checked"
    return ""


def _check_without_config(folder: Path) -> Iterator[Finding]:
    backend = store.infer_backend(configs.new(), folder)
    deeper = next(folder.glob(f"*/{configs.FILE}"), None)
    if deeper:
        message = f"{deeper.relative_to(folder.parent)} is one folder too deep"
        yield error("layout", message, "Triton looks for REPOSITORY/MODEL/config.pbtxt.")
    elif not store.versions(folder):
        message = "this folder is not a model, but Triton loads every folder, even a hidden one"
        yield error("layout", message, "Move it out of the repository.")
    elif backend == "pytorch":
        message = "there is no config.pbtxt, and the libtorch backend cannot generate one"
        yield error("no-config", message, "`convert trace` on the model file writes one.")


def _check_files(
    model: _Model, backend: str, paths: Iterable[Path], release: Release | None
) -> None:
    file_format = formats.for_config(model.config, backend)
    if file_format is None:
        return
    for path in paths:
        wrong_format = list(model_file.check_format(path, file_format))
        if wrong_format:
            model.findings += wrong_format
            continue
        found = list(model_file.check_file(model.name, model.config, path, file_format, release))
        model.findings += found
        if file_format.load and all(each.rule != "not-run" for each in found):
            model.runnable.append(path)


def _collect(models: Sequence[_Model], *, run: bool) -> list[Finding]:
    """Return all findings without repeats. With `run`, first run the models with no error."""
    loadable = [m for m in models if run and all(each.severity != "error" for each in m.findings)]
    _run([(model, file) for model in loadable for file in model.runnable])
    for model in (each for each in loadable if each.unrunnable):
        fix = "Compare it on the server that it was made for."
        model.findings.append(warning("not-run", model.unrunnable, fix))
    named = (replace(each, model=model.name) for model in models for each in model.findings)
    return list(dict.fromkeys(named))


def _run(pending: list[tuple[_Model, Path]]) -> None:
    """Run the files in one child process, and start another whenever it crashes or times out."""
    while pending:
        tasks = [(configs.render(model.config), str(file.resolve())) for model, file in pending]
        results, crash = _run_child(tasks)
        for (model, _), findings in zip(pending, results, strict=False):
            model.findings += findings
        pending = pending[len(results) :]
        # After a timeout, a model is blamed only if it had the whole time to itself.
        if pending and (crash or not results):
            model, _ = pending.pop(0)
            message = f"running the model took more than {RUN_SECONDS} s"
            model.findings.append(crash or warning("not-run", message, "Compare it on a server."))


def _run_child(tasks: list[tuple[str, str]]) -> tuple[list[list[Finding]], Finding | None]:
    """Return each finished task's findings, and a `crash` for the next task (None on a timeout)."""
    lines = "\n".join(map(json.dumps, tasks))
    with files.temporary_folder() as scratch:
        results = scratch / "results"
        # Check for free space first, so that a full disk is not reported as a model's crash.
        results.write_bytes(bytes(_RESULT_BYTES))
        results.write_bytes(b"")
        crash = None
        with suppress(subprocess.TimeoutExpired):
            child = subprocess.run(
                [*_RUNNER, str(results)],
                input=lines.encode(),
                capture_output=True,
                cwd=scratch,
                timeout=RUN_SECONDS,
                check=False,
            )
            cause = last_line(child.stderr.decode(errors="replace") or "no message")
            message = f"running the model ended the process with status {child.returncode}: {cause}"
            fix = "It may crash the server too. --no-run skips this check."
            crash = error("crash", message, fix)
        complete_lines = results.read_text().split("\n")[:-1]
    return [[Finding(**each) for each in json.loads(line)] for line in complete_lines], crash
