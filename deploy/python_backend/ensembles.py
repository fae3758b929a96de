"""An ensemble that takes encoded images or raw text, and returns what fits the model's task."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from triton_parity.convert import publishing
from triton_parity.convert.publishing import Target
from triton_parity.core import files, tasks
from triton_parity.core.datasets import images
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import MAX_PIXELS, Preprocessing, geometry, layout
from triton_parity.core.datasets.text import encoding, roles
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.store import DEFAULT, Artifact, Repository
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import python_env
from triton_parity.core.triton.config import Config
from triton_parity.deploy.python_backend import conda_env, generate, steps, text_steps
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.deploy.python_backend.steps import Plan, Step

log = logging.getLogger(__name__)

IMAGE = TensorSpec("image", "BYTES", (1,))
_REQUIREMENTS = "requirements.txt"
_ENVIRONMENT = "environment.tar.gz"
_SERVE_AS_IT_IS = (
    "An ensemble is made for an image classifier or a text model. Serve this model as it is, or "
    "publish your own steps with `deploy python file.py:function`."
)


def ensemble(
    model: str | None = None,
    *,
    name: str = "classify",
    top: int = 5,
    preprocessing: Preprocessing | None = None,
    pairs: bool | None = None,
    multi_label: bool = False,
    pack: str | None = None,
    repo: files.StrPath = DEFAULT,
) -> Generated:
    """Publish an ensemble that decodes an image or tokenises a text, and runs a model on it.

    A classifier's ensemble returns labels and scores, and a tagger's its tagged words. Any other
    text model's returns that model's outputs.

    Args:
        model: An image classifier with labels, or a text model with a tokenizer. By default the
            selected model, or `pt`.
        name: The ensemble's name. Its other steps are `NAME_preprocess` and `NAME_postprocess`.
        top: How many classes it returns.
        preprocessing: Steps to use in place of the manifest's, or for a model that has none.
        pairs: Whether it takes a pair of texts. By default, only for a reranker or a model that
            answers questions.
        multi_label: Whether to apply a sigmoid to each class's logit, in place of a softmax.
        pack: The server's version of Python, such as "3.12". The packages that the first step
            imports are then packed with it.
        repo: The model repository.
    """
    store = Repository(repo)
    artifact = generate.deployable(store, model)
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    if artifact.version != store.get(artifact.name).version:
        raise InputError(f"{artifact} is not the version that is served.", "Roll back to it first.")
    task = artifact.manifest.task if artifact.manifest else None
    data_spec = DataSpec(artifact.signature, processor=artifact.processor, task=task)
    given = preprocessing or Preprocessing()
    with publishing.workspace() as work:
        if encoding.has_tokenizer(data_spec):
            plan = text_steps.plan(
                artifact, data_spec, work, top=top, pairs=pairs, multi_label=multi_label
            )
        else:
            _require_images(artifact, task)
            if pairs:
                raise InputError(f"--pairs is for a text model, and {artifact} takes images.")
            plan = _image_plan(artifact, given, top, multi_label)
        return _publish(store, name, artifact, plan, work, pack)


def warn_of_packages(artifacts: Iterable[Artifact]) -> None:
    """Warn of each Python model that lists packages, and comes without a packed environment."""
    for artifact in artifacts:
        is_packed = python_env.KEY in configs.parameters(artifact.config)
        if (artifact.folder / _REQUIREMENTS).is_file() and not is_packed:
            log.warning(
                "%s needs the packages in its %s, which Triton does not install. Add them to the "
                "image, or pack them: `deploy ensemble` takes --pack.",
                *(artifact, _REQUIREMENTS),
            )


def _publish(
    store: Repository, name: str, artifact: Artifact, plan: Plan, work: Path, pack: str | None
) -> Generated:
    first, last = f"{name}_preprocess", f"{name}_postprocess"
    config = configs.new(
        name=name,
        platform="ensemble",
        max_batch_size=artifact.signature.max_batch_size,
        input=generate.declarations(plan.before.inputs),
        output=generate.declarations(plan.outputs),
    )
    members = [(first, _same(plan.before.inputs), _same(plan.before.outputs))]
    members.append((artifact.name, dict(plan.input_map), dict(plan.output_map)))
    if plan.after:
        members.append((last, _same(plan.after.inputs), _same(plan.after.outputs)))
    for member, input_map, output_map in members:
        config.ensemble_scheduling.step.add(
            model_name=member, model_version=-1, input_map=input_map, output_map=output_map
        )
    # Check every name and config first, so that a refusal publishes nothing.
    for each in (name, first, last) if plan.after else (name, first):
        generate.check_name(store, each, ensemble=each == name)
    Target(store, name).base_config()
    content, own_config = _with_packages(plan.before, work, pack)
    published = [generate.publish(store, first, plan.before.code, content, own_config)]
    if plan.after:
        code, content = plan.after.code, dict(plan.after.files)
        published.append(generate.publish(store, last, code, content, after=published))
    generated = generate.publish(store, name, None, config=config, after=published)
    log.info(
        "It takes %s, and returns %s.",
        *(listing(spec.name for spec in side) for side in (plan.before.inputs, plan.outputs)),
    )
    if pack is None:
        needed = listing(plan.before.requirements)
        log.info("In NVIDIA's image, %s needs %s. Install that, or pass --pack.", first, needed)
    return generated


def _same(specs: Sequence[TensorSpec]) -> dict[str, str]:
    return {spec.name: spec.name for spec in specs}


def _with_packages(
    step: Step, work: Path, python: str | None
) -> tuple[dict[str, Path], Config | None]:
    """Return a step's files with its list of packages, and its config if those are packed."""
    content = {**step.files, _REQUIREMENTS: work / _REQUIREMENTS}
    files.write_text(content[_REQUIREMENTS], "".join(f"{each}\n" for each in step.requirements))
    if python is None:
        return content, None
    packed = conda_env.pack_environment(content[_REQUIREMENTS], work / _ENVIRONMENT, python=python)
    config = configs.new(backend="python")
    path = f"{python_env.MODEL_FOLDER}/{{version}}/{_ENVIRONMENT}"
    config.parameters[python_env.KEY].string_value = path
    return content | {_ENVIRONMENT: packed}, config


def _require_images(artifact: Artifact, task: str | None) -> None:
    signature, processor = artifact.signature, artifact.processor
    is_for_audio = task in (tasks.SPEECH_RECOGNITION, tasks.AUDIO_CLASSIFICATION)
    if is_for_audio or (processor and processor.has_feature_extractor):
        raise InputError(f"{artifact} takes audio.", _SERVE_AS_IT_IS)
    has_boxes = any(spec.shape[1:] == (4,) for spec in signature.outputs)
    takes_image = any(layout(spec.shape) for spec in signature.inputs)
    if task == tasks.OBJECT_DETECTION or (takes_image and has_boxes and not _scores(artifact)):
        raise InputError(f"{artifact} is a detector.", _SERVE_AS_IT_IS)
    if not takes_image and any(map(roles.holds_tokens, signature.inputs)):
        raise InputError(
            f"{artifact} takes {listing(signature.inputs)}, and has no tokenizer.",
            "If it is a text model, store one: convert trace ... --tokenizer ID_OR_FOLDER",
        )
    if not takes_image:
        message = f"{artifact} takes {listing(signature.inputs)}, which is no image and no text."
        raise InputError(message, _SERVE_AS_IT_IS)


def _scores(artifact: Artifact) -> TensorSpec | None:
    count = len(artifact.labels)
    scores = publishing.labelled_output(artifact.signature, count) if count else None
    return scores if scores and len(scores.shape) == 1 else None


def _image_plan(artifact: Artifact, given: Preprocessing, top: int, multi_label: bool) -> Plan:
    signature, scores = artifact.signature, _scores(artifact)
    if len(signature.inputs) != 1 or scores is None:
        raise InputError(
            f"{artifact} is not an image classifier with class names: {signature}.",
            "Store the names with `convert trace ... --labels FILE`, or in a label_filename.",
        )
    (spec,) = signature.inputs
    pixels = replace(spec, name="pixels")
    before = Step(_render_preprocess(artifact, given), [IMAGE], [pixels], requirements=["pillow"])
    after = steps.ranking(artifact, scores, artifact.labels, top, multi_label)
    return Plan(before, {spec.name: "pixels"}, {scores.name: "values"}, after, after.outputs)


def _render_preprocess(artifact: Artifact, given: Preprocessing) -> str:
    (spec,) = artifact.signature.inputs
    channels, height, width = geometry(spec)
    stated = given.over(artifact.manifest.preprocessing if artifact.manifest else None)
    takes_pixels = spec.dtype == "UINT8"
    if stated.mean is None and not takes_pixels:
        raise InputError(
            f"{artifact} has no record of how its images are normalised.",
            "Pass --mean a,b,c --std a,b,c, or store them with `convert trace`.",
        )
    return generate.render(
        "preprocess",
        max_batch_size=artifact.signature.max_batch_size,
        inputs=generate.declarations([IMAGE]),
        outputs=generate.declarations([replace(spec, name="pixels")]),
        geometry=(channels, height, width),
        layout=layout(spec.shape),
        resize=stated.resize,
        crop=stated.crop_for(height, width),
        interpolation=(stated.interpolation or "bilinear").upper(),
        mean=None if takes_pixels else stated.mean,
        std=None if takes_pixels else stated.std,
        formats=images.FORMATS,
        max_pixels=MAX_PIXELS,
    )
