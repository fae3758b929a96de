"""Printing the result of `predict`."""

from triton_parity.cli import console
from triton_parity.core.signature import Array
from triton_parity.validate.prediction import Prediction


def prediction(result: Prediction, top: int) -> None:
    description = f": {result.description}" if result.description else ""
    console.say(f"Predicted by {result.model}{description}", to=console.err)
    if result.guesses:
        guesses = [(each.label, f"{each.probability:7.2%}") for each in result.guesses]
        console.table(("Class", "Probability"), guesses)
    if result.tags:
        tags = [
            (
                " ".join(each.text.split()),
                each.label,
                f"{each.probability:7.2%}",
                each.start,
                each.end,
            )
            for each in result.tags
        ]
        console.table(("Text", "Tag", "Probability", "Start", "End"), tags)
    elif result.tags is not None:
        console.say("No word was tagged.")
    if result.boxes:
        boxes = [
            (each.label, f"{each.score:7.2%}", *map(round, each.corners)) for each in result.boxes
        ]
        console.table(("Class", "Score", "Left", "Top", "Right", "Bottom"), boxes)
    elif result.boxes is not None:
        console.say("Nothing was detected.")
    if result.text is not None:
        console.say(result.text or "No speech was recognised.")
    if result.values:
        values = [
            (name, list(array.shape) if array.size != 1 else "", _first_values(array, top))
            for name, array in result.values.items()
        ]
        console.table(("Output", "Shape", "Value"), values)
    for note in result.notes:
        console.say("Note:", note, to=console.err)


def _first_values(array: Array, count: int) -> str:
    first = array.ravel()[:count].tolist()
    words = [f"{each:.6g}" if isinstance(each, float) else str(each) for each in first]
    return ", ".join([*words, "..."] if array.size > count else words)
