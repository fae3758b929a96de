"""Clips as samples, with notes on what was done to them."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core.datasets.audio import clips, front_end
from triton_parity.core.datasets.batches import Batch, DataSpec

# Floats above this are likely integers that were saved without scaling.
_LOUDEST = 16


class ClipReader:
    """Reads clips for one model, and keeps `notes` on the most that any one pass has read."""

    def __init__(self, data_spec: DataSpec, where: object, notes: dict[str, str]) -> None:
        self._data_spec, self._notes = data_spec, notes
        self._front = front_end.for_model(data_spec, where)
        self._counts: Counter[str] = Counter()
        self._read = self._most_read = 0

    def start_pass(self) -> None:
        self._counts, self._read = Counter(), 0

    def sample(self, path: Path, name: str, label: int) -> Batch:
        front = self._front
        clip = clips.read_clip(path, front.rate, front.lengths[-1], front.channels)
        return self._of_clip(clip, name, label)

    def of_array(self, sound: Any, rate: Any, name: str, label: int) -> Batch:
        front = self._front
        clip = clips.from_array(sound, rate, name, front.rate, front.lengths[-1], front.channels)
        return self._of_clip(clip, name, label)

    def _of_clip(self, clip: clips.Clip, name: str, label: int) -> Batch:
        front = self._front
        self._note(clip)
        with np.errstate(over="ignore", invalid="ignore"):  # The caller refuses what is not finite.
            inputs = front.to_inputs(clip.sound)
        ordered = {spec.name: inputs[spec.name] for spec in self._data_spec.signature.inputs}
        batch = self._data_spec.sample(ordered, name, label, front.padding)
        # With nothing to mark it, padding is sound, and an answer would depend on its batch.
        return batch if front.marks_padding else replace(batch, padding=None)

    def _note(self, clip: clips.Clip) -> None:
        rate, lengths = self._front.rate, self._front.lengths
        peak = np.abs(clip.sound).max()
        happened = {
            "cut": clip.was_cut,
            "short": len(clip.sound) < lengths[0],
            "silent": peak == 0,
            "loud": peak > _LOUDEST,
        }
        self._counts.update(topic for topic, is_so in happened.items() if is_so)
        self._read += 1
        if self._read <= self._most_read:
            return
        self._most_read = self._read
        for topic, count in self._counts.items():
            were = "was" if count == 1 else "were"
            what = {
                "cut": f"cut to {lengths[-1] / rate:.4g} s, the longest that the model takes",
                "short": f"padded to {lengths[0] / rate:.4g} s, the shortest that the model takes",
                "silent": "silent",
                "loud": "stored as floats far outside -1..1, and not scaled",
            }[topic]
            of_all = f"{count:,} of {self._read:,} clips" if self._read > 1 else "The clip"
            self._notes[topic] = f"{of_all} {were} {what}."
