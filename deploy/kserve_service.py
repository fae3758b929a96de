"""`deploy kserve`: the InferenceService that serves a promoted repository with Triton."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError, listing
from triton_parity.core.repository import gate, locations, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import releases
from triton_parity.core.triton.releases import Release
from triton_parity.deploy import kserve_needs, native_code
from triton_parity.deploy.python_backend import ensembles
from triton_parity.validate.linter import commands

log = logging.getLogger(__name__)

# The schemes that KServe's controller accepts in a storageUri.
_SCHEMES = ("s3", "gs", "pvc", "file", "http", "https", "hdfs", "webhdfs", "oci", "hf")
_MAX_LABEL = 63
# KServe names a Service NAME-predictor, which must be a valid DNS label too.
_MAX_NAME = _MAX_LABEL - len("-predictor")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_CACHE_ARGUMENT = f"--cache-config=local,size={64 * files.MIB}"
# These lint rules read files that are not downloaded from a bucket.
_RULES_ON_CONTENTS = ("model-file", "manifest", "execution-env", "warmup")
_CONTENTS_KEY = "triton-parity/contents"


@dataclass(frozen=True)
class InferenceService:
    """A KServe InferenceService.

    Attributes:
        name: Its name in Kubernetes.
        release: The tag of its Triton image, such as "26.10".
        gpus: How many GPUs it asks for.
        models: Each version that it serves, as `NAME:VERSION`.
        document: The resource, as Kubernetes' API takes it.
    """

    name: str
    release: str
    gpus: int
    models: tuple[str, ...]
    document: dict[str, Any]

    @property
    def yaml(self) -> str:
        """The resource, as `kubectl apply -f` takes it."""
        return "".join(f"{line}\n" for line in _yaml_lines(self.document))


def kserve(
    repo: files.StrPath = store.DEFAULT,
    *,
    storage_uri: str | None = None,
    name: str | None = None,
    namespace: str | None = None,
    service_account: str | None = None,
    release: str | None = None,
    gpu: bool = False,
    memory: str | None = None,
    output: files.StrPath | None = None,
) -> InferenceService:
    """Describe a KServe InferenceService that serves every model of a repository with Triton.

    Args:
        repo: The promoted repository: a folder, or `s3://BUCKET/PREFIX`.
        storage_uri: Where the cluster reads that repository, such as `pvc://CLAIM/PATH`. A folder
            needs one. For a bucket it is the bucket's address by default.
        name: The InferenceService's name. By default, made from the last part of the storage URI.
        namespace: Its Kubernetes namespace. By default, the one that it is applied to.
        service_account: The service account that holds the storage's credentials.
        release: The tag of NVIDIA's Triton image. By default the one that the engines need, or
            with no engine NGC_TAG, as for `serve`.
        gpu: Whether to ask for a GPU even if no model needs one.
        memory: The server's memory, such as "8Gi". By default, that of KServe's runtime.
        output: A file to write the YAML to.

    Raises:
        RefusedError: A model has failed `compare` or would not load, or no one image or GPU suits
            all the engines.
        InputError: An argument is wrong, or the repository is empty or damaged.
    """
    in_bucket = locations.is_bucket(repo)
    with locations.opened(repo) as repository:
        artifacts = _served_versions(repository, repo)
        uri = _checked_uri(str(repo) if in_bucket and storage_uri is None else storage_uri)
        metadata = _metadata(_name_from(uri) if name is None else name, namespace)
        for artifact in artifacts:
            gate.require_deployable(artifact)
            if artifact.manifest and artifact.manifest.kind == "twin":
                log.warning("%s only simulates FP16, and is no faster than its parent.", artifact)
            if in_bucket:
                _check_in_bucket(artifact)
        engines = kserve_needs.engines_of(artifacts)
        target = kserve_needs.release_for(engines, release)
        gpus = max(kserve_needs.gpu_count(artifacts, engines), int(gpu))
        _require_loadable(repository, target, in_bucket=in_bucket)
        native_code.warn_of_hardware(artifacts)
        ensembles.warn_of_packages(artifacts)
        if in_bucket and target < Release(releases.DEFAULT):
            _warn_of_unread_graphs(artifacts, target)

    # KServe copies the repository when a pod starts. A new value here is what replaces the pods.
    predictor: dict[str, Any] = {"annotations": {_CONTENTS_KEY: _digest(artifacts)}}
    if service_account is not None:
        predictor["serviceAccountName"] = _checked_account(service_account)
    predictor["model"] = _model(artifacts, uri, target, gpus, memory)
    document = {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata,
        "spec": {"predictor": predictor},
    }
    models = tuple(map(str, artifacts))
    service = InferenceService(metadata["name"], target.tag, gpus, models, document)
    if output is not None:
        files.write_text(output, service.yaml)
    return service


def _served_versions(repository: Repository, given: files.StrPath) -> list[Artifact]:
    """Return every version that Triton would load, which can be several of one model."""
    artifacts = []
    for newest in repository.require().readable():
        present = store.versions(newest.folder.parent)
        for version in store.served_versions(newest.config, present):
            artifacts.append(repository.get(f"{newest.name}:{version}"))
    if not artifacts:
        raise InputError(f"{os.fspath(given)} holds no model.", "Run: convert promote --to THERE")
    return artifacts


def _check_in_bucket(artifact: Artifact) -> None:
    if artifact.manifest and not artifact.path.is_file():
        message = f"{artifact} lacks its model file, {artifact.path.name}."
        raise RefusedError(message, "Promote it again.")
    if artifact.manifest is None and artifact.path.name == "model.pt" and artifact.path.is_file():
        log.warning("%s has no manifest. If it is an engine, pass --gpu and --release.", artifact)


def _warn_of_unread_graphs(artifacts: Sequence[Artifact], release: Release) -> None:
    """A promotion holds a file against the default release only."""
    if graphs := [each for each in artifacts if each.path.suffix == ".onnx"]:
        log.warning(
            "The opset of %s was not held against Triton %s, since a bucket's files are not "
            "downloaded. On the repository that it came from, run: validate lint --release %s",
            *(listing(graphs), release, release),
        )


def _require_loadable(repository: Repository, release: Release, *, in_bucket: bool) -> None:
    """Lint without running the models. KServe's Triton exits if any of them fails to load."""
    findings = commands.lint(repository.path, run=False, release=release.tag)
    if in_bucket:
        findings = [each for each in findings if each.rule not in _RULES_ON_CONTENTS]
    for each in findings:
        if each.severity == "warning":
            log.warning("%s: %s. %s", each.model, each.message, each.fix)
    if errors := [each for each in findings if each.severity == "error"]:
        lines = "".join(f"\n  {each.model}: {each.rule}: {each.message}" for each in errors)
        raise RefusedError(f"Triton {release} would not load every model:{lines}", errors[0].fix)


def _model(
    artifacts: Sequence[Artifact], uri: str, release: Release, gpus: int, memory: str | None
) -> dict[str, Any]:
    model: dict[str, Any] = {
        "modelFormat": {"name": "triton"},
        "runtime": "kserve-tritonserver",
        "runtimeVersion": f"{release}-py3",
        "protocolVersion": "v2",
        "storageUri": uri,
    }
    if any(each.config.response_cache.enable for each in artifacts):
        model["args"] = [_CACHE_ARGUMENT]  # KServe adds these to the runtime's own.
    amounts = {"nvidia.com/gpu": str(gpus)} if gpus else {}
    if memory is not None:
        if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", memory):
            raise InputError(f"{memory!r} is not an amount of memory.", "Write one such as 8Gi.")
        amounts["memory"] = memory
    if amounts:
        model["resources"] = {"requests": amounts, "limits": dict(amounts)}
    return model


def _digest(artifacts: Sequence[Artifact]) -> str:
    """Hash the served versions and their configs, which name the model files' own hashes."""
    text = "".join(f"{each}\n{configs.render(each.config)}" for each in artifacts)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checked_uri(uri: str | None) -> str:
    if uri is None:
        raise InputError(
            "A cluster cannot read a folder on this machine.",
            "Say where it finds the same files, as in --storage-uri pvc://CLAIM/PATH, or "
            "promote to a bucket and pass --repo s3://BUCKET/PREFIX.",
        )
    scheme, _, rest = uri.partition("://")
    if scheme not in _SCHEMES or not rest.strip("/") or not uri.isprintable():
        schemes = listing((f"{each}://" for each in _SCHEMES), most=len(_SCHEMES))
        raise InputError(f"KServe cannot read the storage URI {uri!r}.", f"It takes {schemes}.")
    if scheme == "s3" and ":" in rest.partition("/")[0]:
        raise InputError(
            f"KServe cannot read {uri!r}, which names an endpoint before the bucket.",
            "Pass --storage-uri s3://BUCKET/PREFIX. KServe takes the endpoint from its secret.",
        )
    return uri


def _name_from(uri: str) -> str:
    last = uri.partition("?")[0].rstrip("/").rpartition("/")[2]
    words = "-".join(re.findall(r"[a-z0-9]+", last.lower()))
    name = words if words[:1].isalpha() else f"models-{words}"
    return name[:_MAX_NAME].rstrip("-")


def _metadata(name: str, namespace: str | None) -> dict[str, str]:
    rule = "Use up to {} lower-case letters, digits and '-', with no '-' at either end"
    if not re.fullmatch(f"(?=[a-z]){_LABEL}", name) or len(name) > _MAX_NAME:
        hint = f"{rule.format(_MAX_NAME)}, beginning with a letter."
        raise InputError(f"{name!r} cannot be an InferenceService's name.", hint)
    if namespace is None:
        return {"name": name}
    if not re.fullmatch(_LABEL, namespace) or len(namespace) > _MAX_LABEL:
        raise InputError(f"{namespace!r} cannot be a namespace.", f"{rule.format(_MAX_LABEL)}.")
    return {"name": name, "namespace": namespace}


def _checked_account(name: str) -> str:
    if not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name) or len(name) > 253:
        hint = "Use lower-case letters, digits, '-' and '.'."
        raise InputError(f"{name!r} cannot be a service account's name.", hint)
    return name


def _yaml_lines(mapping: Mapping[str, Any]) -> Iterator[str]:
    """Quote every value: Kubernetes reads a bare `y` or `1e3` as a boolean or a number."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield f"{key}:"
            yield from (f"  {line}" for line in _yaml_lines(value))
        else:
            yield f"{key}: {json.dumps(value, ensure_ascii=False)}"
