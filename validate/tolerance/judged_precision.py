"""Choosing the precision whose error a candidate is allowed."""

from triton_parity.core.precision import FP16, FP32, TF32, Precision, coarsest, precision_named
from triton_parity.runtime.runner import Identity


def judged_precision(given: str | None, reference: Identity, candidate: Identity) -> Precision:
    """Return the given precision, or else the coarser of the two models'.

    A candidate that states none is taken for FP16. FP32 becomes TF32 on a GPU, where convolutions
    use it unless an engine was built without it.
    """
    if given:
        precision = precision_named(given)
    else:
        precision = coarsest(
            precision_named(candidate.provenance.precision or FP16.name),
            precision_named(reference.provenance.precision or FP32.name),
        )
    candidate_uses_tf32 = candidate.device == "gpu" and candidate.provenance.allows_tf32
    if precision is FP32 and (reference.device == "gpu" or candidate_uses_tf32):
        return TF32
    return precision
