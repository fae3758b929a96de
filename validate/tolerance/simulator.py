"""Running the reference's simulated models, in the background and through the cache."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ParityError
from triton_parity.core.precision import BF16, FP16, INT8
from triton_parity.core.signature import Arrays
from triton_parity.runtime.local import as_served
from triton_parity.runtime.runner import IN_PROCESS, Identity, Runner, SimulatedErrors, Simulation
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.validate.measure import int8_file
from triton_parity.validate.tolerance import simulated_errors
from triton_parity.validate.tolerance.cache import CachedSimulation
from triton_parity.validate.tolerance.judged_precision import judged_precision
from triton_parity.validate.tolerance.noise import NoSimulationError


def simulation_of(reference: Runner, twin: Twin, calibration: Sequence[Arrays] = ()) -> Simulation:
    """Return the reference's simulation, or raise NoSimulationError with the reason."""
    identity, signature = reference.identity, reference.signature
    if identity.provenance.precision == INT8.name:
        raise NoSimulationError("the reference is in INT8 already")
    if identity.stored_simulation and twin.precision is FP16:
        return identity.stored_simulation
    if identity.simulations:
        return identity.simulations(twin, calibration)
    if identity.stored_simulation:
        raise NoSimulationError(f"a golden file holds no simulated {twin.precision} errors")
    artifact = identity.artifact
    if artifact is None or not artifact.path.is_file():
        raise NoSimulationError("the reference's model file is not available locally")
    if artifact.manifest and artifact.manifest.is_engine:
        raise NoSimulationError("the reference is a TensorRT engine")
    local = as_served(artifact).signature
    if (local.inputs, local.outputs) != (signature.inputs, signature.outputs):
        raise NoSimulationError("the reference's local file has another signature")

    def build() -> Simulation:
        beside_server = identity.location != IN_PROCESS
        loaded = identity.loaded_file() if identity.loaded_file else None
        return simulated_errors.build_simulation(
            artifact, twin, calibration, beside_server=beside_server, loaded=loaded
        )

    return CachedSimulation(artifact, twin, build, calibration)


class Simulator:
    """Simulates a reference, in a thread of its own so as to overlap the pass over the data.

    `precision` is the one that the user gave, if any.
    """

    def __init__(
        self, reference: Runner, candidates: Iterable[Identity], precision: str | None = None
    ) -> None:
        self._reference, self._precision = reference, precision
        self._simulations: dict[Twin, Simulation] = {}
        self._twins = dict.fromkeys(map(self.twin_for, candidates))
        self._pool = ThreadPoolExecutor(1)
        self._first: dict[Twin, Future[list[SimulatedErrors]]] = {}
        self._started_on: Sequence[Batch] = ()
        self._wider: dict[int, Twin] = {}  # By the candidate's id.
        self._also_seen: dict[Twin, Sequence[Batch]] = {}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def twin_for(self, candidate: Identity) -> Twin:
        """Return the simulation that sets a candidate's tolerances."""
        reference, keep = self._reference.identity, candidate.provenance.keep_fp32
        precision = judged_precision(self._precision, reference, candidate)
        if precision is INT8:
            file = int8_file.find(candidate)
            return Twin(INT8, keep, file.form.weights) if file else Twin(INT8, keep)
        # Rounding to BF16 does nothing to a BF16 reference. Finer precisions are scaled from FP16.
        if precision is BF16 and reference.provenance.precision != BF16.name:
            return Twin(BF16, keep)
        return Twin(FP16, keep)

    def widen(self, candidate: Identity, samples: Sequence[Batch]) -> None:
        """Give a candidate one more INT8 simulation, whose ranges hold these samples too."""
        names = tuple(each.names[0] for each in samples)
        twin = self._wider[id(candidate)] = replace(self.twin_for(candidate), also_seen=names)
        self._also_seen[twin] = samples

    def wider_twin_for(self, candidate: Identity) -> Twin | None:
        return self._wider.get(id(candidate))

    def start(self, first_batches: Sequence[Batch]) -> None:
        """Begin on the data's first samples, in the background. INT8 is calibrated on these."""
        self._started_on = first_batches
        for twin in self._twins:
            self._first[twin] = self._pool.submit(self.run, twin, first_batches)

    def on_first_batches(self, twin: Twin, batches: Sequence[Batch]) -> list[SimulatedErrors]:
        """Like `run`, but use the result of `start` if it was given these batches."""
        if batches is self._started_on and twin in self._first:
            return self._first[twin].result()
        return self.run(twin, batches)

    def run(self, twin: Twin, batches: Sequence[Batch]) -> list[SimulatedErrors]:
        """Simulate these batches now. Raises NoSimulationError."""
        try:
            if twin not in self._simulations:
                seen = (*self._started_on, *self._also_seen.get(twin, ()))
                samples = [each.inputs for each in seen if twin.precision is INT8]
                self._simulations[twin] = simulation_of(self._reference, twin, samples)
            return [self._simulations[twin](batch.inputs) for batch in batches]
        except ParityError as error:
            reason = f"{twin.precision} cannot be simulated ({error.message})"
            raise NoSimulationError(reason) from None
