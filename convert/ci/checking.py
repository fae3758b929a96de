"""`triton-parity check`: one server for the run, and one child process for each model in turn."""

import logging
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from triton_parity.convert.ci.one_model import Job, Started, as_problem
from triton_parity.convert.ci.report import CheckReport, ModelResult, Outcome, Problem
from triton_parity.convert.ci.spec import ModelSpec, require_distinct_names
from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError, UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.compose import Engine
from triton_parity.serve.embedded import model_control
from triton_parity.serve.embedded.server import EmbeddedServer
from triton_parity.validate.runners import Location

log = logging.getLogger(__name__)

# With -P, no file in the project's folder shadows a library.
_WORKER = [sys.executable, "-P", "-m", "triton_parity.convert.ci.worker"]
_STOP_SECONDS = 30


def check(
    models: Sequence[ModelSpec],
    *,
    location: Location | None = None,
    engine: Engine | None = None,
    save_worst_in: files.StrPath | None = None,
    plots: bool = True,
) -> CheckReport:
    """Convert the models that have changed, serve them, and compare each variant with its model.

    The verdicts are also saved in the repository, where `promote` and `select` read them.

    Args:
        models: The models to check. Their paths are relative to the current folder.
        location: The repository, and where the models run. By default, on an embedded server that
            is started for the call. A running server has to poll this repository.
        engine: With a running server, which kind it is, so that TensorRT engines are built for it.
            By default "compose", if Docker has an NVIDIA runtime.
        save_worst_in: A folder in which each failure's worst samples are saved, as `NAME.golden`.
        plots: Whether to draw the plots and samples that the HTML page shows.

    Returns:
        The report. Whatever goes wrong with one model is part of it, so check `report.passed`.

    Raises:
        InputError: There is no model, two have the same name, or the repository is no folder.
    """
    started = time.monotonic()
    location = location or Location(mode="start-server")
    if not models:
        raise InputError("There is no model to check.")
    require_distinct_names(models)
    repo = Repository(location.repo)
    if repo.path.exists() and not repo.path.is_dir():
        raise InputError(f"The model repository {repo.path} is not a folder.", "Check --repo.")
    repo.path.mkdir(parents=True, exist_ok=True)
    if location.mode != "server":
        engine = "embedded"  # An engine loads only with the libraries that built it.
    worst = None if save_worst_in is None else files.as_path(save_worst_in, "folder for samples")

    results = []
    with closing(_OwnServer(repo)) as server:
        for number, model in enumerate(models, 1):
            log.info("[%d/%d] %s", number, len(models), model.name)
            job = Job(model, location, engine=engine, save_worst_in=worst, plots=plots)
            outcomes = server.run(job) if location.mode == "start-server" else _run(job)
            results.append(ModelResult(model.name, tuple(outcomes)))
    return CheckReport(tuple(results), round(time.monotonic() - started, 2))


class _OwnServer:
    """An embedded server that holds one model at a time. It is started again only if it dies."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._stack = ExitStack()
        self._server: EmbeddedServer | None = None
        self._cannot_start: Problem | None = None

    def close(self) -> None:
        self._server = None
        self._stack.close()

    def run(self, job: Job) -> list[Outcome]:
        server = self._running()
        if server is None:
            return [Outcome(name, problem=self._cannot_start) for name in job.model.names]
        endpoint = Endpoint(server.url, timeout=(job.location.server or Endpoint()).timeout, wait=0)
        location = Location(self._repo.path, "server", endpoint)
        outcomes = _run(replace(job, location=location, own_server=server.url))
        try:
            server.check_running()
            for name in job.model.names:
                model_control.unload(server.url, name)
        except UnavailableError as error:
            log.warning("%s", error.message)
            self.close()
            return [_with_server_error(each, error) for each in outcomes]
        return outcomes

    def _running(self) -> EmbeddedServer | None:
        if self._server is None and self._cannot_start is None:
            try:
                self._server = self._stack.enter_context(EmbeddedServer(self._repo.path, models=()))
                log.info("Started Triton at %s.", self._server.url)
            except (ParityError, OSError) as error:
                self._cannot_start = as_problem("prepare", error)
        return self._server


def _with_server_error(outcome: Outcome, error: UnavailableError) -> Outcome:
    """Add the server's end to a problem that it may have caused."""
    problem = outcome.problem
    if problem is None or problem.step not in ("load", "compare"):
        return outcome
    message = f"{problem.message}\n{error.message}"
    return replace(outcome, problem=replace(problem, message=message))


def _run(job: Job) -> list[Outcome]:
    """Check a model in a child process. Whatever was left without a verdict gets a problem."""
    model = job.model
    outcomes = {name: Outcome(name) for name in model.names}
    current = Started(model.name, "prepare")
    try:
        for event in _events(job):
            if isinstance(event, Started):
                current = event
            else:
                outcomes[event.name] = event
    except (UnavailableError, OSError) as error:
        problem = as_problem(current.step, error)
        outcomes[current.name] = replace(outcomes[current.name], problem=problem)

    is_reference = not model.eager and any(each.report for each in outcomes.values())
    cause = outcomes[model.name] if outcomes[model.name].problem else outcomes[current.name]
    for name, each in outcomes.items():
        if each.report or each.problem or (name == model.name and is_reference):
            continue
        assert cause.problem is not None
        message = f"It was not compared, because {cause.name} stopped at '{cause.problem.step}'."
        problem = Problem("compare", message, "", UnavailableError.exit_code)
        outcomes[name] = replace(each, problem=problem)
    return list(outcomes.values())


def _events(job: Job) -> Iterator[Started | Outcome]:
    """Yield the worker's events, and pass on its logs. Raise UnavailableError if it dies."""
    request = pickle.dumps((job, log.getEffectiveLevel()))
    with subprocess.Popen(_WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdin is not None and worker.stdout is not None
        try:
            with suppress(BrokenPipeError), worker.stdin:
                worker.stdin.write(request)
            event: Any
            while (event := pickle.load(worker.stdout)) is not None:
                if isinstance(event, tuple):
                    log.log(event[0], "%s", event[1])
                else:
                    yield event
        except (EOFError, pickle.UnpicklingError):
            raise _crash_error(job.model.name, worker.wait()) from None
        except BaseException:
            _stop(worker)
            raise


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    """Give the worker time to remove its temporary files and containers."""
    worker.terminate()
    try:
        worker.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()


def _crash_error(name: str, status: int) -> UnavailableError:
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    hint = f"To check it alone: triton-parity check {name} --debug"
    if status < 0 and -status == signal.SIGKILL:
        hint = f"The system kills a process in this way when memory runs out. {hint}"
    return UnavailableError(f"The process that checked '{name}' ended with {how}.", hint)
