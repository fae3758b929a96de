"""`validate profile`: throughput and latency of served models, by batch size and concurrency."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from triton_parity.core.datasets.batches import Batch, Dataset, join
from triton_parity.core.datasets.readers import Data, open_data, require_data
from triton_parity.core.errors import InputError, RequestTooLargeError
from triton_parity.core.repository import results
from triton_parity.core.repository.results import Speed
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.runner import Runner
from triton_parity.serve.clients.served_model import ServedModel
from triton_parity.validate import runners
from triton_parity.validate.measure import throughput
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.reports import placed_titles
from triton_parity.validate.reports.report import ModelInfo
from triton_parity.validate.runners import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_CONCURRENCY = 256
_MAX_WINDOW_SECONDS = 3600
_MAX_SAMPLES = 64  # Larger requests repeat these samples.


@dataclass(frozen=True)
class ModelProfile:
    """One model's measurements. The speed of a simulated FP16 model says nothing of an engine's."""

    model: ModelInfo
    points: tuple[Speed, ...]
    is_simulated: bool = False


def profile(
    names: Sequence[str] = (),
    *,
    batch_sizes: Sequence[int] = (),
    concurrency: Sequence[int] = (1, 4),
    window_seconds: float = 1.0,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
) -> list[ModelProfile]:
    """Measure served models in turn, and save the results in the repository for `select`.

    Args:
        names: Each a `NAME[:VERSION][@URL]`. By default, every model of the repository.
        batch_sizes: By default, 1 and the model's largest.
        concurrency: The numbers of clients to try at each batch size.
        window_seconds: The length of one measurement. It is repeated until three agree.
        data: The samples to send. By default, random inputs.
        data_options: How to read the data.
        location: The repository and the server. Its mode cannot be `local`.
    """
    location = location or Location()
    runners.require_one_server(location)
    require_data(data)
    if location.mode == "local":
        raise InputError("A profile measures a server.", "Use --url or --start-server.")
    clients_in_range = all(1 <= clients <= _MAX_CONCURRENCY for clients in concurrency)
    if not 0 < window_seconds <= _MAX_WINDOW_SECONDS or not clients_in_range:
        raise InputError(
            f"--window must be within 0..{_MAX_WINDOW_SECONDS} seconds, "
            f"and --concurrency within 1..{_MAX_CONCURRENCY}."
        )
    repo = Repository(location.repo)
    if isinstance(names, str):
        names = [names]
    names = names or [artifact.name for artifact in repo.require().current()]
    if not names:
        raise InputError(f"{location.repo} holds no model.", "Name the models to measure.")

    profiles = []
    with runners.open_models(names, location) as opened:
        for model in [_require_served(runner, batch_sizes) for runner in opened]:
            identity = model.identity
            data_spec = data_spec_for([model], data_options or DataOptions())
            dataset = open_data(data, replace(data_spec, labelled=False), allow_non_finite=True)
            samples = _first_samples(dataset, min(model.signature.batch_limit, _MAX_SAMPLES))
            dataset.log_notes()
            points = _measure_model(model, samples, batch_sizes, concurrency, window_seconds)
            version = runners.version_id(identity, location)
            if version and identity.artifact:
                results.record(repo, profiles=[results.Profile(version, points)])
            is_simulated = identity.manifest is not None and identity.manifest.kind == "twin"
            info = placed_titles.of_model(runners.describe(identity), identity)
            profiles.append(ModelProfile(info, points, is_simulated))
    return profiles


def _first_samples(dataset: Dataset, count: int) -> list[Batch]:
    """Return the samples of the first batch apart, so that each request is padded for itself."""
    samples = list(islice(dataset.batches(1), count))
    if not samples:
        raise InputError("The data hold no samples.")
    return list(takewhile(samples[0].can_join, samples))


def _require_served(model: Runner, batch_sizes: Sequence[int]) -> ServedModel:
    if not isinstance(model, ServedModel):
        raise InputError(f"{model.identity}, {model.identity.location}, is not a served model.")
    if min(batch_sizes, default=1) > model.signature.batch_limit:
        raise InputError(f"{model.identity} takes batches of up to {model.signature.batch_limit}.")
    return model


def _measure_model(
    model: ServedModel,
    samples: Sequence[Batch],
    batch_sizes: Sequence[int],
    concurrency: Sequence[int],
    window_seconds: float,
) -> tuple[Speed, ...]:
    name, limit = model.identity, model.signature.batch_limit
    if model.config.response_cache.enable:
        log.warning("%s caches its responses, so this measures the cache.", name)
    points: list[Speed] = []
    for size in sorted(set(batch_sizes or (1, limit))):
        if size > limit:
            log.warning("%s takes batches of up to %d, so %d is left out.", name, limit, size)
            continue
        inputs = join(samples[:size]).cycled(size).inputs
        try:
            for clients in concurrency:
                log.info("Measuring %s at batch %d with %d client(s).", name, size, clients)
                points.append(throughput.measure(model, inputs, clients, window_seconds))
        except RequestTooLargeError as error:
            if not points:
                raise
            log.warning(
                "Batches of %d and more are left out. %s %s", size, error.message, error.hint
            )
            break
    model.confirm()
    return tuple(points)
