"""Running the reference's simulated FP16 models, in the background and through the cache."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ParityError
from triton_parity.runtime.runner import IN_PROCESS, Identity, Runner, SimulatedErrors, Simulation
from triton_parity.validate.tolerance import simulated_errors
from triton_parity.validate.tolerance.cache import CachedSimulation
from triton_parity.validate.tolerance.noise import NoSimulationError

# The modules that a candidate keeps in FP32. Each distinct set needs a simulation of its own.
Keep = tuple[str, ...]


def simulation_of(reference: Runner, keep: Keep) -> Simulation:
    """Return the reference's simulation, or raise NoSimulationError with the reason."""
    identity, signature = reference.identity, reference.signature
    if identity.stored_simulation:
        return identity.stored_simulation
    artifact = identity.artifact
    if artifact is None or not artifact.path.is_file():
        raise NoSimulationError("the reference's model file is not available locally")
    if artifact.manifest and artifact.manifest.is_engine:
        raise NoSimulationError("the reference is a TensorRT engine")
    local = artifact.signature
    if (local.inputs, local.outputs) != (signature.inputs, signature.outputs):
        raise NoSimulationError("the reference's local file has another signature")

    def build() -> Simulation:
        beside_server = identity.location != IN_PROCESS
        loaded = identity.loaded_file() if identity.loaded_file else None
        return simulated_errors.build_simulation(
            artifact, keep, beside_server=beside_server, loaded=loaded
        )

    return CachedSimulation(artifact, keep, build)


class Simulator:
    """Simulates FP16 on a reference, in a thread of its own so as to overlap the pass over data."""

    def __init__(self, reference: Runner, candidates: Iterable[Identity]) -> None:
        self._pool = ThreadPoolExecutor(1)
        keeps = dict.fromkeys(each.provenance.keep_fp32 for each in candidates)
        self._simulations = {
            keep: self._pool.submit(simulation_of, reference, keep) for keep in keeps
        }
        self._first: dict[Keep, Future[list[SimulatedErrors]]] = {}
        self._started_on: Sequence[Batch] = ()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, first_batches: Sequence[Batch]) -> None:
        """Begin on the data's first samples, in the background."""
        self._started_on = first_batches
        for keep in self._simulations:
            self._first[keep] = self._pool.submit(self.run, keep, first_batches)

    def on_first_batches(self, keep: Keep, batches: Sequence[Batch]) -> list[SimulatedErrors]:
        """Like `run`, but use the result of `start` if it was given these batches."""
        if batches is self._started_on:
            return self._first[keep].result()
        return self.run(keep, batches)

    def run(self, keep: Keep, batches: Sequence[Batch]) -> list[SimulatedErrors]:
        """Simulate these batches now. Raises NoSimulationError."""
        simulation = self._simulations[keep].result()
        try:
            return [simulation(batch.inputs) for batch in batches]
        except ParityError as error:
            raise NoSimulationError(f"FP16 cannot be simulated ({error.message})") from None
