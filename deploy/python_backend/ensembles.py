"""An ensemble that takes encoded images, and returns labels and scores."""

from dataclasses import replace

from triton_parity.convert import publishing
from triton_parity.convert.publishing import Target
from triton_parity.core import files
from triton_parity.core.datasets import images
from triton_parity.core.datasets.preprocessing import MAX_PIXELS, Preprocessing, geometry, layout
from triton_parity.core.errors import InputError
from triton_parity.core.repository.store import DEFAULT, Artifact, Repository
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.deploy.python_backend import generate
from triton_parity.deploy.python_backend.generate import Generated

IMAGE = TensorSpec("image", "BYTES", (1,))


def ensemble(
    model: str | None = None,
    *,
    name: str = "classify",
    top: int = 5,
    preprocessing: Preprocessing | None = None,
    repo: files.StrPath = DEFAULT,
) -> Generated:
    """Publish an ensemble that decodes an image, classifies it, and returns labels and scores.

    Args:
        model: An image classifier with labels. By default the selected model, or `pt`.
        name: The ensemble's name. Its other steps are `NAME_preprocess` and `NAME_postprocess`.
        top: How many classes it returns.
        preprocessing: Steps to use in place of the manifest's, or for a model that has none.
        repo: The model repository.
    """
    store = Repository(repo)
    artifact = generate.deployable(store, model)
    signature, labels = artifact.signature, artifact.labels
    scores = publishing.labelled_output(signature, len(labels)) if labels else None
    if len(signature.inputs) != 1 or scores is None or len(scores.shape) != 1:
        raise InputError(
            f"{artifact} is not an image classifier with class names: {signature}.",
            "Store the names with `convert trace ... --labels FILE`, or in a label_filename.",
        )
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    if artifact.version != store.get(artifact.name).version:
        raise InputError(f"{artifact} is not the version that is served.", "Roll back to it first.")
    top = min(top, len(labels))
    results = (TensorSpec("labels", "BYTES", (top,)), TensorSpec("scores", "FP32", (top,)))
    steps = {
        f"{name}_preprocess": _render_preprocess(artifact, preprocessing or Preprocessing()),
        f"{name}_postprocess": generate.render(
            "postprocess",
            max_batch_size=signature.max_batch_size,
            inputs=generate.declarations([replace(scores, name="values")]),
            outputs=generate.declarations(results),
            top=top,
            labels=list(labels),
        ),
    }
    config = configs.new(
        name=name,
        platform="ensemble",
        max_batch_size=signature.max_batch_size,
        input=generate.declarations([IMAGE]),
        output=generate.declarations(results),
    )
    for member, input_map, output_map in (
        (f"{name}_preprocess", {"image": "image"}, {"pixels": "pixels"}),
        (artifact.name, {signature.inputs[0].name: "pixels"}, {scores.name: "values"}),
        (f"{name}_postprocess", {"values": "values"}, {"labels": "labels", "scores": "scores"}),
    ):
        config.ensemble_scheduling.step.add(
            model_name=member, model_version=-1, input_map=input_map, output_map=output_map
        )
    # Check every name and config first, so that a refusal publishes nothing.
    for each in (name, *steps):
        generate.check_name(store, each, ensemble=each == name)
    Target(store, name).base_config()
    published: list[Generated] = []
    for member, code in steps.items():
        published.append(generate.publish(store, member, code, after=published))
    return generate.publish(store, name, None, config=config, after=published)


def _render_preprocess(artifact: Artifact, given: Preprocessing) -> str:
    (spec,) = artifact.signature.inputs
    channels, height, width = geometry(spec)
    steps = given.over(artifact.manifest.preprocessing if artifact.manifest else None)
    takes_pixels = spec.dtype == "UINT8"
    if steps.mean is None and not takes_pixels:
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
        resize=steps.resize,
        crop=steps.crop_for(height, width),
        interpolation=(steps.interpolation or "bilinear").upper(),
        mean=None if takes_pixels else steps.mean,
        std=None if takes_pixels else steps.std,
        formats=images.FORMATS,
        max_pixels=MAX_PIXELS,
    )
