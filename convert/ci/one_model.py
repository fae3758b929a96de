"""Checking one model: converting it and its variants, loading them, and comparing each."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from triton_parity.convert.ci import builds, source_files
from triton_parity.convert.ci.report import Outcome, Problem, Step
from triton_parity.convert.ci.spec import ModelSpec
from triton_parity.core import any_error
from triton_parity.core.datasets.readers import require_data
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository import gate
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.serve.compose import Engine
from triton_parity.serve.embedded import model_control
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.comparison import compare
from triton_parity.validate.measure.data_pass import Progress
from triton_parity.validate.reports.render import render
from triton_parity.validate.reports.report import Evidence
from triton_parity.validate.runners import Location

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """One model to check. `own_server` is the URL of a server on which it has to be loaded."""

    model: ModelSpec
    location: Location
    own_server: str | None = None
    engine: Engine | None = None
    save_worst_in: Path | None = None
    plots: bool = True


@dataclass(frozen=True)
class Started:
    """A step has begun. If the process dies, this says where."""

    name: str
    step: Step


Send = Callable[[Started | Outcome], None]


def as_problem(step: Step, error: BaseException) -> Problem:
    shown = any_error.describe(error)
    return Problem(step, shown.message, shown.hint, shown.exit_code)


class ModelCheck:
    """Runs a job. Whenever an outcome changes, it is sent, so that a crash loses no result."""

    def __init__(self, job: Job, send: Send) -> None:
        self._job, self._model, self._send = job, job.model, send
        self._repo = Repository(job.location.repo)
        self._outcomes = {name: Outcome(name) for name in job.model.names}

    def run(self) -> None:
        model = self._model
        with self._step(model.name, "prepare"):
            self._require_data()
        if self._is_sound(model.name):
            self._convert()
        if self._is_sound(model.name) and self._job.own_server:
            self._load(self._job.own_server)
        if not self._is_sound(model.name):
            return
        for name, variant in model.named_variants:
            if self._is_sound(name):
                self._compare(name, variant.policy or model.policy)
        if model.eager or not any(each.report for each in self._outcomes.values()):
            # This makes the source run from its files, and not from stale bytecode.
            with source_files.recording():
                self._compare(model.name, model.policy)
        self._refuse_standing_failures()

    def _is_sound(self, name: str) -> bool:
        return self._outcomes[name].problem is None

    def _update(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        self._send(outcome)

    @contextmanager
    def _step(self, name: str, step: Step) -> Iterator[None]:
        """Make any error in the block the problem of `name`."""
        self._send(Started(name, step))
        try:
            yield
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            log.debug("%s", traceback.format_exc())
            self._update(replace(self._outcomes[name], problem=as_problem(step, error)))

    def _require_data(self) -> None:
        model = self._model
        require_data(model.data)
        if model.data is None and model.policy.require_data:
            message = f"'{model.name}' has no data, and require-data is set."
            raise InputError(message, "Give it 'data'.")

    def _convert(self) -> None:
        model, parent = self._model, None
        with self._step(model.name, "convert"):
            parent = self._built(builds.update_model(model, self._repo))
        if parent is None:
            return
        for name, variant in model.named_variants:
            with self._step(name, "convert"):
                self._built(builds.update_variant(model, name, variant, parent, self._job.engine))

    def _built(self, build: builds.Build) -> Artifact:
        artifact, reason = build.artifact, build.reason
        self._update(Outcome(artifact.name, artifact.version, bool(reason), reason or ""))
        return artifact

    def _load(self, url: str) -> None:
        names = list(filter(self._is_sound, self._outcomes))
        with ThreadPoolExecutor() as pool:
            loads = {
                name: pool.submit(model_control.load, url, name, self._repo.path) for name in names
            }
            for name, loading in loads.items():
                with self._step(name, "load"):
                    try:
                        loading.result()
                    except UnavailableError as error:
                        hint = f"Run: validate lint {self._repo.path / name}"
                        raise UnavailableError(error.message, hint) from None

    def _compare(self, name: str, policy: Policy) -> None:
        """Compare a variant with the model's file, or that file with its source."""
        model, folder = self._model, self._job.save_worst_in
        eager = name == model.name
        log.info("Comparing %s with %s.", name, "its source" if eager else model.name)
        with self._step(name, "compare"):
            report = compare(
                model.name,
                name,
                data=model.data,
                data_options=model.data_options,
                location=self._job.location,
                policy=policy,
                eager=eager,
                trust_pickle=model.trust_pickle,
                save_worst=folder / f"{name}.golden" if folder else None,
                progress=_log_progress(name),
            )
            # The arrays can be large, so only the page that is drawn from them is kept.
            candidates = tuple(replace(each, evidence=Evidence()) for each in report.candidates)
            slim = replace(report, candidates=candidates)
            self._update(replace(self._outcomes[name], report=slim))
            page = render(report if self._job.plots else slim, "html")
            self._update(replace(self._outcomes[name], page=page))

    def _refuse_standing_failures(self) -> None:
        """Go by `promote`'s rule: a pass on other or fewer samples does not end a failure."""
        for outcome in list(self._outcomes.values()):
            if outcome.status in ("pass", "reference"):
                with self._step(outcome.name, "gate"):
                    gate.refuse_failed(self._repo.get(outcome.title))


def _log_progress(name: str) -> Progress:
    last_logged = time.monotonic()

    def progress(done: int, total: int | None) -> None:
        nonlocal last_logged
        if time.monotonic() - last_logged > _PROGRESS_SECONDS:
            last_logged = time.monotonic()
            log.info("%s: %s samples", name, f"{done:,} of {total:,}" if total else f"{done:,}")

    return progress
