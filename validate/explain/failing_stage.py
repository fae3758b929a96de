"""Which step broke it: eager to traced file, file to variant, or file to served."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from triton_parity.core import files, output_diff
from triton_parity.core.errors import ParityError
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate.measure import match_tensors, metrics
from triton_parity.validate.measure.data_pass import Side
from triton_parity.validate.reports.report import Check, Hop

Answers = Sequence[dict[str, Array]]
_FILE, _VARIANT = "eager -> traced file", "file -> variant"


def locate(
    reference: Runner,
    side: Side,
    checks: Sequence[Check],
    limits: Mapping[str, float],
    repo: Repository,
) -> list[Hop]:
    """Runs the local files on the worst samples, and sees where the answers part."""
    exhibits = side.worst[:4] + side.first[:2]
    expected, found = [each.expected for each in exhibits], [each.found for each in exhibits]
    candidate = side.model.identity

    def local(artifact: Artifact | None) -> Answers | None:
        from triton_parity.runtime.local import open_runner

        with suppress(ParityError):
            if artifact and exhibits:
                runner = match_tensors.pair(reference.signature, open_runner(artifact))
                return (
                    [runner.run(each.sample.inputs) for each in exhibits]
                    if runner.runnable
                    else None
                )
        return None

    def hop(step: str, one: Answers | None, other: Answers | None, broken: str) -> Hop:
        if one is None or other is None:
            return Hop(step, "not checked", "a file is not at hand, or cannot run here")
        return Hop(step, "ok") if _agree(one, other, limits) else Hop(step, "broken", broken)

    eager = reference.identity.is_eager
    variant_file = _artifact(candidate, repo)
    parent = variant_file.manifest.parent if variant_file and variant_file.manifest else None
    base_file = _artifact(reference.identity, repo)
    if eager or base_file is None:
        base_file = (
            repo.find(f"{parent.name}:{parent.version}")
            if parent
            else variant_file
            if eager
            else None
        )
    if base_file is None and variant_file is None:
        return []
    base, variant = local(base_file), local(variant_file)
    hops = [
        hop(_FILE, expected, base, f"{base_file} is not the eager model")
        if eager
        else _audited(base_file)
    ]
    unsteady = any(
        c.failed for c in checks if c.name in ("alone", "batch-sizes", "positions", "repeated")
    )
    if base_file is None or variant_file is None or base_file.folder != variant_file.folder:
        hops.append(
            hop(
                _VARIANT,
                base,
                variant,
                f"the file of {variant_file} departs from that of {base_file}",
            )
        )
        if unsteady and variant is not None:
            hops[-1] = Hop(
                _VARIANT, "broken", f"{candidate} answers by how it is batched or called"
            )
    stale = "the server answers unlike the file: a stale version, or another config"
    for identity, on_disk, served in (
        (reference.identity, base, expected),
        (candidate, variant, found),
    ):
        if "://" in identity.location and not (unsteady and identity is candidate):
            hops.append(hop(f"file -> served {identity}", on_disk, served, stale))
    return hops


def _artifact(identity: Identity, repo: Repository) -> Artifact | None:
    with suppress(ParityError):
        return identity.artifact or repo.find(identity.name)
    return None


def _audited(artifact: Artifact | None) -> Hop:
    if artifact is None or artifact.manifest is None or not artifact.path.is_file():
        return Hop(_FILE, "not checked", "the source is not known")
    if artifact.manifest.sha256 != files.sha256(artifact.path):
        return Hop(_FILE, "broken", f"{artifact.path} has changed since it was audited")
    return Hop(_FILE, "ok", "audited when it was published, and unchanged; --eager runs the source")


def _agree(ones: Answers, others: Answers, limits: Mapping[str, float]) -> bool:
    for one, other in zip(ones, others, strict=True):
        for name in one.keys() & other.keys() & limits.keys():
            a, b = one[name], other[name]
            if a.shape != b.shape:
                return False
            error = output_diff.errors(a, b)
            if a.dtype.kind == "f":
                error[(a == b) | ((a != a) & (b != b))] = 0
            gap = metrics.largest(error) if a.dtype.kind == "f" else metrics.mean_square(error)
            if gap.max() > limits[name]:
                return False
    return True
