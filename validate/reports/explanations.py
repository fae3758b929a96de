"""Each check in plain words: what it looks at, what its failure means, and what to do then."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Explanation:
    """`failure` and `advice` are clauses of one sentence. `{output}` stands for the output."""

    meaning: str
    failure: str
    advice: str


_CONVERT_AGAIN = "check the candidate's weights and operations, and convert it again"
_MORE_PRECISION = (
    "convert it at a higher precision, or find the modules to keep in FP32 with `validate diagnose`"
)
_FIX_BATCHING = (
    "look for layers left in training mode, operations across the batch, or a fixed batch size, "
    "and convert it again"
)
_CALIBRATE_AGAIN = "calibrate it again on real samples, preprocessed as the model's inputs are"
_FIX_STATE = "look for state or randomness in forward(), and convert it again"
_FIX_DETECTIONS = "check its box decoding, classes, score threshold and NMS, and convert it again"

# In the order of how much a failure tells. A summary is built from the first check that failed.
EXPLANATIONS = {
    "replicas": Explanation(
        "Whether every replica serves the same model.",
        "A replica serves another model than the rest",
        "reload or replace the replica that is named",
    ),
    "contract": Explanation(
        "Whether both models take and return the same shapes and types, as their configs declare.",
        "The shapes or types differ between the two models, or from a config",
        "give both the same tensors (`validate lint` checks a Triton config against its file)",
    ),
    "answers": Explanation(
        "Whether the candidate answers every request without an error.",
        "The candidate returned an error for inputs that the reference accepts",
        "fix that error, and convert it again",
    ),
    "reference-varies": Explanation(
        "Whether the reference's output depends on its input. If not, agreement proves nothing.",
        "The reference gives every input the same output",
        "check that its weights were loaded, and that the preprocessing is its own",
    ),
    "lineage": Explanation(
        "Whether the candidate was made from the weights that the reference has now.",
        "The candidate was made from other weights than the reference has",
        "convert it again from the reference",
    ),
    "labels": Explanation(
        "Whether each class has the same name in both models' manifests, label files and servers.",
        "The class names conflict, so the same output would be read as another class",
        "correct whichever list is wrong",
    ),
    "preprocessing": Explanation(
        "Whether both models state the same way to turn an image, text, clip or row into inputs.",
        "The models state different preprocessing, so one sample would become two different inputs",
        "publish the one that is wrong again, with the other's settings",
    ),
    "range-width": Explanation(
        "How many times wider an INT8 file's ranges are than the activations on these data.",
        "The INT8 ranges are far too wide for these data",
        _CALIBRATE_AGAIN,
    ),
    "range-clipping": Explanation(
        "The share of samples whose activations an INT8 range clips, for the worst range.",
        "The INT8 ranges clip the activations of too many samples",
        _CALIBRATE_AGAIN,
    ),
    "range-noise": Explanation(
        "How many times better an INT8 file's ranges are explained by noise than by these data.",
        "The INT8 ranges do not fit these data",
        _CALIBRATE_AGAIN,
    ),
    "finite": Explanation(
        "The number of samples for which a model returns NaN or an unexpected infinity.",
        "There is NaN or infinity in {output}",
        "check the data for such values, and look for an overflow with `validate diagnose`",
    ),
    "repeated": Explanation(
        "How much an answer changes when the same request is sent again.",
        "The same request gets different values of {output}",
        _FIX_STATE,
    ),
    "positions": Explanation(
        "How much a sample's answer changes with its position in the batch.",
        "A sample's values of {output} depend on its position in the batch",
        _FIX_BATCHING,
    ),
    "alone": Explanation(
        "How much a sample's answer changes when it is sent on its own.",
        "A sample gets other values of {output} alone than in a batch",
        _FIX_BATCHING,
    ),
    "batch-sizes": Explanation(
        "How much a sample's answer changes with the size of its batch.",
        "A sample's values of {output} depend on the size of its batch",
        _FIX_BATCHING,
    ),
    "concurrent": Explanation(
        "How much an answer changes when several clients send requests at once.",
        "The values of {output} change when several clients send requests at once",
        "look for state that requests share, or operations across the batch, and convert it again",
    ),
    "resolution": Explanation(
        "Whether every output is a number of a coarser precision, such as BF16.",
        "Every value of {output} is a number of a coarser precision than the one it is judged at",
        "convert it at the intended precision, or name the real one with --precision",
    ),
    "masks": Explanation(
        "Whether both models mask the same places, with -inf or another repeated constant.",
        "The masked places in {output} differ from the reference's",
        "check how the mask is built and applied, and convert it again",
    ),
    "lost-boxes": Explanation(
        "Detections that only one model has, and that no score threshold or tie explains.",
        "Some detections in {output} have no counterpart in the other model",
        _FIX_DETECTIONS,
    ),
    "box-count": Explanation(
        "How many more or fewer detections the candidate has in all, as a fraction.",
        "The number of detections in {output} differs from the reference's",
        _FIX_DETECTIONS,
    ),
    "changed-boxes": Explanation(
        "The fraction of detections that are moved, relabelled, rescored or unmatched.",
        "Too many detections in {output} are moved, relabelled, rescored or unmatched",
        _FIX_DETECTIONS,
    ),
    "box-error": Explanation(
        "The typical error in the coordinates of matched detections.",
        "The boxes in {output} have moved by more than rounding explains",
        _FIX_DETECTIONS,
    ),
    "score-error": Explanation(
        "The typical error in the scores of matched detections.",
        "The detections' scores in {output} differ by more than rounding explains",
        _CONVERT_AGAIN,
    ),
    "attribute-error": Explanation(
        "The typical error in the other values of matched detections, such as keypoints.",
        "The values that {output} gives for each detection differ by more than rounding explains",
        _CONVERT_AGAIN,
    ),
    "row-count": Explanation(
        "The fraction of samples for which the models return different numbers of rows.",
        "The number of rows in {output} differs from the reference's",
        "check any threshold, filter or size that tracing fixed, and convert it again",
    ),
    "row-difference": Explanation(
        "The largest difference in the number of rows, in any one sample.",
        "One sample has far more or far fewer rows in {output} than the reference gives it",
        "check any threshold, filter or size that tracing fixed, and convert it again",
    ),
    "ranking-overlap": Explanation(
        "The fraction of the reference's ranked items that the candidate leaves out.",
        "The ranking in {output} holds other items than the reference's",
        _CONVERT_AGAIN,
    ),
    "ranking-order": Explanation(
        "How often a rank holds another item than in the reference, for the worst rank.",
        "The ranking in {output} is in another order than the reference's",
        _CONVERT_AGAIN,
    ),
    "ranking-shift": Explanation(
        "The most places that any item moved in a ranking. A lost item moves off its end.",
        "An item of the ranking in {output} moved further than near ties explain",
        _CONVERT_AGAIN,
    ),
    "changed-classes": Explanation(
        "How much of any one class is lost or gained, in a class map, a tag sequence or flags.",
        "A class in {output} is lost or gained more often than near ties explain",
        _CONVERT_AGAIN,
    ),
    "decision-margin": Explanation(
        "Where a yes-or-no decision changed, how far the reference was from the threshold.",
        "A yes-or-no decision in {output} changed although it was not close",
        _CONVERT_AGAIN,
    ),
    "typical-error": Explanation(
        "The typical (rms) difference from the reference, over all values.",
        "The values of {output} differ too much from the reference's",
        _CONVERT_AGAIN,
    ),
    "weight-error": Explanation(
        "The typical difference that an INT8 file's weights cause, with no activation rounded.",
        "The file's weights move {output} by more than rounding them to INT8 explains",
        _CONVERT_AGAIN,
    ),
    "flip-margin": Explanation(
        "Where the top class changed, how far ahead it was in the reference. A near tie may flip.",
        "The top class in {output} changed for samples that were not close to a tie",
        _CONVERT_AGAIN,
    ),
    "worst-error": Explanation(
        "The largest difference from the reference in any one value.",
        "Some values of {output} are too far from the reference's",
        _CONVERT_AGAIN,
    ),
    "column-error": Explanation(
        "The error of the worst channel, on any axis, as a multiple of its own rounding noise.",
        "One channel of {output} is off by more than its own rounding explains",
        _CONVERT_AGAIN,
    ),
    "magnitude-error": Explanation(
        "The error among values of one order of magnitude, so that large ones hide no small ones.",
        "The values of one order of magnitude in {output} are off by more than rounding explains",
        _CONVERT_AGAIN,
    ),
    "value-error": Explanation(
        "The error of the worst single value, as a multiple of its own rounding noise.",
        "A value of {output} is off by many times its own rounding noise",
        _CONVERT_AGAIN,
    ),
    "signal-gain": Explanation(
        "How much the output's variation around its offset is scaled up or down.",
        "The variation of {output} around its offset is scaled",
        _CONVERT_AGAIN,
    ),
    "signal-error": Explanation(
        "The error as a fraction of how much the output varies between inputs.",
        "The error in {output} is so large a part of its variation that the signal is lost",
        _MORE_PRECISION,
    ),
    "class-bias": Explanation(
        "The largest mean error of any one class, which shows a small but steady shift.",
        "One class in {output} is steadily shifted",
        _CONVERT_AGAIN,
    ),
    "cosine-distance": Explanation(
        "The largest change in the direction of an embedding.",
        "The embeddings in {output} point in other directions than the reference's",
        _CONVERT_AGAIN,
    ),
    "softmax-distance": Explanation(
        "The largest change in any class's probability.",
        "The probabilities from {output} differ by more than rounding explains",
        _CONVERT_AGAIN,
    ),
    "top1-agreement": Explanation(
        "The share of samples with the same top class. Only near ties may differ.",
        "Too many samples get another top class in {output}",
        _CONVERT_AGAIN,
    ),
    "top5-agreement": Explanation(
        "The share of samples with the same five top classes. Only near ties may differ.",
        "Too many samples get other top five classes in {output}",
        _CONVERT_AGAIN,
    ),
    "changed-values": Explanation(
        "The fraction of integers, booleans or strings that changed.",
        "More values of {output} changed than near ties explain",
        _CONVERT_AGAIN,
    ),
    "changed-in-one-sample": Explanation(
        "The largest fraction of integers, booleans or strings that changed in any one sample.",
        "Too many values of {output} changed in one sample",
        _CONVERT_AGAIN,
    ),
    "sizes": Explanation(
        "Whether the models also agree at another input size, or with padding, that the data lack.",
        "The models differ at an input size or a padding that the data lack",
        "look for a size that tracing fixed or a mask that is ignored, and convert it again",
    ),
    "accuracy-drop": Explanation(
        "How much accuracy on the labelled data is lost at least, with 99.9% confidence.",
        "The candidate is less accurate than the reference, by more than chance explains",
        _CONVERT_AGAIN,
    ),
    "accuracy-change": Explanation(
        "The change in a retrain's accuracy. Its paired interval must lie above minus --max-drop.",
        "The new model has lost more accuracy than --max-drop allows",
        "look at the samples that went from right to wrong, and train again",
    ),
    "class-drop": Explanation(
        "The accuracy that a retrain lost on its worst class. It fails only beyond chance.",
        "The new model has lost much of a class that the old one got right",
        "look at that class in the training data, and train again",
    ),
    "reference-top1": Explanation(
        "The reference's accuracy on the labelled data, against --min-top1.",
        "The reference's own accuracy is below --min-top1",
        "check its weights, the preprocessing and the data's labels",
    ),
    "min-top1": Explanation(
        "The candidate's accuracy on the labelled data, against --min-top1.",
        "The candidate's accuracy is below --min-top1",
        _CONVERT_AGAIN,
    ),
    "enough-samples": Explanation(
        "Whether there are enough labelled samples to tell if a retrain is no worse.",
        "There are too few labelled samples to tell whether the new model is no worse",
        "compare again on more labelled data",
    ),
}
# Converting a retrain again would not mend these.
_RETRAIN_ADVICE = {
    "preprocessing": "train with the old preprocessing, or publish it under another name",
    "finite": "check whether the training diverged",
    "min-top1": "train again",
}


def of(name: str) -> Explanation:
    """Return a check's explanation, or a general one if it has none."""
    return EXPLANATIONS.get(name) or Explanation(
        "", f"The check '{name}' failed", "see its value and detail"
    )


def rank(name: str) -> int:
    """Return a check's place among those that failed. The most telling comes first."""
    return list(EXPLANATIONS).index(name) if name in EXPLANATIONS else len(EXPLANATIONS)


def summary(name: str, output: str | None, cause: str | None, *, retrained: bool = False) -> str:
    """Return one sentence on what differs and what to do, from a failed check and its cause."""
    explanation = of(name)
    failure = explanation.failure.replace("{output}", f"'{output}'" if output else "the output")
    if retrained and name in _RETRAIN_ADVICE:
        return f"{failure}; {_RETRAIN_ADVICE[name]}."
    if not cause:
        return f"{failure}; {explanation.advice}."
    # A cause opens with a headline, before a colon or a full stop, and may end with a command.
    headline = cause.partition(": ")[0].partition(". ")[0].rstrip(".")
    if headline.partition(" ")[0][1:].islower():  # An ordinary word, unlike NaN or BF16.
        headline = headline[0].lower() + headline[1:]
    command = cause.partition("Run: ")[2]
    advice = f"run `{command}`" if command else explanation.advice
    if headline.startswith("calibrated on"):
        advice = _CALIBRATE_AGAIN
    elif "mask is quantised" in headline and not command:
        advice = "quantise only its convolutions and matrix products"
    return f"{failure} (apparently, {headline}); {advice}."
