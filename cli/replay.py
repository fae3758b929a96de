"""The command that repeats a failed comparison on the samples that --save-worst wrote."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from triton_parity.cli import console, sagemaker
from triton_parity.cli.options import ReplicaFlags
from triton_parity.core.repository import store
from triton_parity.serve import Endpoint
from triton_parity.serve.clients.addresses import without_credentials
from triton_parity.validate import Policy, Report, places, stale_replicas
from triton_parity.validate.measure.output_kinds import COUNTED


def show(
    report: Report, names: Sequence[str], samples: Path, where: ReplicaFlags, policy: Policy
) -> None:
    """Print the command. `names` are the models as the user gave them, the reference first."""
    results = zip(names[1:], report.candidates, strict=True)
    models = [name for name, result in results if result.verdict == "fail"]
    checks = {check.name for result in report.candidates for check in result.failed_checks}
    if stale_replicas.CHECK in checks and "://" in report.reference.location:
        models.append(names[0])  # The stale replica may be the reference's.
    console.say("Replay the worst samples:", _command(models, samples, where, policy))
    if where.header or any("@" in url for url in _urls(models, where)):
        console.say("Add the server's credentials to it, which are never printed.")
    if any(kind in COUNTED for kind in report.candidates[0].evidence.kinds.values()):
        console.say("A check of how often something changes may pass on so few samples.")


def _urls(models: Sequence[str], where: ReplicaFlags) -> list[str]:
    placed = (places.parse(name).url for name in models if places.has_place(name))
    return [*filter(None, placed), *(where.url or ())]


def _command(models: Sequence[str], samples: Path, where: ReplicaFlags, policy: Policy) -> str:
    shown = [str(places.parse(name)) if places.has_place(name) else name for name in models]
    words = ["validate", "compare", str(samples), *dict.fromkeys(shown)]
    words += store.repo_flag(where.repo)
    if where.local:
        words.append("--local")
    elif where.start_server:
        words.append("--start-server")
    elif not all(places.has_place(each) or each.startswith(sagemaker.SCHEME) for each in models):
        for url in where.url or [Endpoint().address]:
            words += ["--url", without_credentials(url)]
    if where.all_addresses:
        words.append("--all-addresses")
    options = {
        "--ca-cert": where.ca_cert,
        "--client-cert": where.client_cert,
        "--client-key": where.client_key,
        "--precision": policy.precision,
    }
    for flag, value in options.items():
        if value:
            words += [flag, str(value)]
    return shlex.join(words)
