"""Finding the replicas that serve another model, so that the model is judged on the others.

Replicas that state the same version and give the same answers form a group. If there are several
groups, the right one is the one that agrees with the repository's file, or else with the other
model of the comparison, or else the largest. Their order never decides.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from triton_parity.core.errors import ParityError, listing
from triton_parity.core.repository import model_files
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.serve.clients.replica_set import ReplicaSet
from triton_parity.validate.measure import common_sample, match_tensors
from triton_parity.validate.measure.common_sample import CommonSample, Replies, difference
from triton_parity.validate.reports.report import Check, Report

CHECK = "replicas"


@dataclass(eq=False)
class _Group:
    members: list[Runner]
    replies: Replies  # Those of the first member.

    @property
    def first(self) -> Runner:
        return self.members[0]

    @property
    def urls(self) -> list[str]:
        return [each.identity.location for each in self.members]


def has_replicas(models: Sequence[Runner]) -> bool:
    return any(isinstance(model, ReplicaSet) for model in models)


def leave_out(models: Sequence[Runner], sample: CommonSample) -> list[Runner]:
    """Return the models without their stale replicas. `sample` is of the first model's inputs."""
    settled = list(models)
    disputed: dict[int, tuple[ReplicaSet, list[_Group], CommonSample]] = {}
    for index, model in enumerate(models):
        if not isinstance(model, ReplicaSet) or len(model.replicas) < 2:
            continue
        own = sample.renamed(match_tensors.match(models[0].signature, model))
        groups = _groups(model.replicas, own)
        if not own.batches:
            model.not_compared = f"{model.identity} does not take the reference's inputs"
        if len(groups) == 1:
            continue
        if right := _like_the_file(groups, own):
            settled[index] = _keep(model, groups, right, own, "the repository's file")
        elif _all_are_unsteady(groups, own):
            model.not_compared = f"{model.identity} answers differently each time"
        else:
            disputed[index] = (model, groups, own)

    for index, (model, groups, own) in list(disputed.items()):
        # A retrained model is meant to differ from its reference, so neither vouches for the other.
        others = [] if sample.policy.retrained else range(1, len(models)) if index == 0 else [0]
        witnesses = [settled[other] for other in others if other not in disputed]
        if like := _like_a_witness(groups, witnesses, sample, is_reference=index == 0):
            settled[index] = _keep(model, groups, [like[0]], own, f"those that match {like[1]}")
        elif largest := _majority(groups):
            settled[index] = _keep(model, groups, [largest], own, "most replicas")
        else:
            settled[index] = _undecided(model, groups, own)
            continue
        del disputed[index]
    return settled


def look_again(models: Sequence[Runner], sample: CommonSample, report: Report) -> list[Runner]:
    """Ask every replica the samples that failed, since one may be wrong on only a few inputs."""
    failed = [each for each in report.candidates if each.verdict == "fail"]
    worst = tuple(each.sample for result in failed for each in result.evidence.worst)
    if not worst:
        return list(models)
    return leave_out(models, replace(sample, batches=worst + sample.batches))


def _groups(replicas: Sequence[Runner], sample: CommonSample) -> list[_Group]:
    groups: list[_Group] = []
    for replica, replies in zip(replicas, common_sample.ask(replicas, sample), strict=True):
        alike = [
            group
            for group in groups
            if not _state_differently(group.first.identity, replica.identity)
            and not group.replies.labels_differ(replies)
        ]
        # Equal answers are the usual case, and need no tolerances.
        own = next((group for group in alike if group.replies.digests == replies.digests), None)
        own = own or next((g for g in alike if difference(g.first, replica, sample) is None), None)
        if own:
            own.members.append(replica)
        else:
            groups.append(_Group([replica], replies))
    return groups


def _state_differently(first: Identity, second: Identity) -> bool:
    both_have_hashes = bool(first.sha256 and second.sha256)
    return first.version != second.version or (both_have_hashes and first.sha256 != second.sha256)


def _state_the_same(groups: Sequence[_Group]) -> bool:
    identities = [group.first.identity for group in groups]
    return not any(_state_differently(one, other) for one in identities for other in identities)


def _labels_differ(groups: Sequence[_Group]) -> bool:
    return any(one.replies.labels_differ(other.replies) for one in groups for other in groups)


def _like_the_file(groups: Sequence[_Group], sample: CommonSample) -> list[_Group]:
    """Return the groups that agree with the local file, if it is intact and can run here."""
    artifact = groups[0].first.identity.artifact
    if artifact is None or not sample.batches or not _state_the_same(groups):
        return []
    if _labels_differ(groups):
        groups = [group for group in groups if _has_labels(group, artifact.labels)]
        if len(groups) < 2:
            return list(groups)
    from triton_parity.runtime.local import open_runner

    file = None
    with suppress(ParityError):
        if not artifact.manifest or artifact.manifest.sha256 == model_files.sha256(artifact.path):
            file = open_runner(artifact)
    return [group for group in groups if file and difference(file, group.first, sample) is None]


def _has_labels(group: _Group, labels: Sequence[str]) -> bool:
    served = (group.replies.labels or {}).values()
    return any(tuple(labels[: len(names)]) == names for names in served)


def _all_are_unsteady(groups: Sequence[_Group], sample: CommonSample) -> bool:
    """A model that is random differs even from itself. The `repeated` check reports that."""
    if not _state_the_same(groups) or _labels_differ(groups):
        return False
    return all(
        None not in group.replies.digests and difference(group.first, group.first, sample)
        for group in groups
    )


def _like_a_witness(
    groups: Sequence[_Group],
    witnesses: Sequence[Runner],
    sample: CommonSample,
    *,
    is_reference: bool,
) -> tuple[_Group, Identity] | None:
    """Return the only group that agrees with a model on the other side, and that model."""
    for witness in witnesses:
        agreeing = []
        for group in groups:
            pair = (group.first, witness) if is_reference else (witness, group.first)
            if difference(*pair, sample) is None:
                agreeing.append(group)
        if len(agreeing) == 1:
            return agreeing[0], witness.identity
    return None


def _majority(groups: Sequence[_Group]) -> _Group | None:
    """Return the largest group, unless another has a later version: a rollout may be half done."""
    largest, second = sorted(groups, key=lambda group: -len(group.members))[:2]
    if len(largest.members) == len(second.members):
        return None
    return None if any(_version(group) > _version(largest) for group in groups) else largest


def _version(group: _Group) -> int:
    version = group.first.identity.version or ""
    return int(version) if version.isdecimal() else 0


def _keep(
    model: ReplicaSet,
    groups: Sequence[_Group],
    right: Sequence[_Group],
    sample: CommonSample,
    authority: str,
) -> ReplicaSet:
    faults: dict[str, str] = {}
    for group in groups:
        if group not in right:
            how = _how_it_differs(right[0], group, sample)
            fault = f"serves another {model.identity.name} than {authority} ({how})"
            faults |= dict.fromkeys(group.urls, fault)
    kept = [each for group in right for each in group.members]
    return ReplicaSet(kept, faults | model.faults, model.identity.place, model.doubt)


def _undecided(model: ReplicaSet, groups: Sequence[_Group], sample: CommonSample) -> ReplicaSet:
    judged = max(groups, key=lambda group: (_version(group), len(group.members)))
    others = [
        f"{listing(group.urls)} ({_how_it_differs(judged, group, sample)})"
        for group in groups
        if group is not judged
    ]
    doubt = (
        f"the replicas of {model.identity.name} differ, and nothing tells which are right: "
        f"{listing(judged.urls)} against {' and '.join(others)}. "
        "Pass the --repo that they should serve"
    )
    return ReplicaSet(judged.members, model.faults, model.identity.place, doubt)


def _how_it_differs(right: _Group, other: _Group, sample: CommonSample) -> str:
    expected, found = right.first.identity, other.first.identity
    if expected.version != found.version:
        return f"version {found.version or 'unstated'}, not {expected.version or 'unstated'}"
    if _state_differently(expected, found):
        return f"sha256 {found.sha256!s:.12}, not {expected.sha256!s:.12}"
    if right.replies.labels_differ(other.replies):
        return "other class names"
    measured = difference(right.first, other.first, sample)
    return f"the same version with other answers: {measured}" if measured else "other answers"


def add_check(report: Report, models: Sequence[Runner], sample_count: int) -> Report:
    """Give each candidate a check of its own replicas and of the reference's."""
    candidates = []
    for result, model in zip(report.candidates, models[1:], strict=True):
        sets = [each for each in (models[0], model) if isinstance(each, ReplicaSet)]
        checks = (*result.checks, _check(sets, sample_count)) if sets else result.checks
        candidates.append(replace(result, checks=checks))
    return replace(report, candidates=tuple(candidates))


def _check(sets: Sequence[ReplicaSet], sample_count: int) -> Check:
    problems = [f"{url} {fault}" for each in sets for url, fault in each.faults.items()]
    problems += [each.doubt for each in sets if each.doubt]
    if problems:
        return Check(CHECK, "fail", detail="; ".join(dict.fromkeys(problems)))
    if reasons := [each.not_compared for each in sets if each.not_compared]:
        detail = f"their answers could not be compared: {reasons[0]}"
        return Check(CHECK, "not applicable", detail=detail)
    counts = " and ".join(
        f"{len(each.replicas)} replicas of {each.identity}" for each in dict.fromkeys(sets)
    )
    return Check(CHECK, "pass", detail=f"{counts} agree on {sample_count} common sample(s)")
