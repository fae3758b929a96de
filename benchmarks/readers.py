"""Time and peak memory of each reader of texts, tables and clips, at ten times the rows.

Each file is read to its end in a process of its own. The time runs from opening the data, and
leaves out the imports. The memory is the whole process's. Optional arguments: a scale for the
numbers of rows, then the names of the readers to run.
"""

import csv
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import common
import numpy as np

from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.signature import Signature, TensorSpec

RUNS = 3
WORDS = [f"word{letter}{other}" for letter in "abcdefghij" for other in "klmnopqrst"]
FEATURES, RATE = 32, 16_000
Rows = Iterator[dict[str, Any]]


def texts(count: int) -> Rows:
    random = np.random.default_rng(0)
    for number in range(count):
        words = [WORDS[each] for each in random.integers(len(WORDS), size=random.integers(20, 100))]
        yield {"text": f'{words[0]}, "{" ".join(words[1:])}".', "label": number % 2}


def numbers(count: int) -> Rows:
    random = np.random.default_rng(0)
    for number in range(count):
        values = random.normal(size=FEATURES).tolist()
        yield {f"f{place}": value for place, value in enumerate(values)} | {"label": number % 2}


def write_rows(path: Path, rows: Rows) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        chunks = iter(lambda: list(islice(rows, 10_000)), [])
        table = pyarrow.concat_tables(map(pyarrow.Table.from_pylist, chunks))
        pyarrow.parquet.write_table(table, path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if path.suffix == ".csv":
                writer.writerows([row.values()] if number else [row.keys(), row.values()])
            else:
                print(row["text"] if path.suffix == ".txt" else json.dumps(row), file=file)


def write_clips(folder: Path, count: int) -> None:
    """One second each, at a rate that has to be resampled."""
    import soundfile

    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 2) / f"{number}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, random.normal(0, 0.1, 22_050), 22_050)


def write_tokenizer(folder: Path) -> None:
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", '"', *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def data_spec_of(kind: str, folder: Path) -> DataSpec:
    def signature(*inputs: TensorSpec) -> Signature:
        return Signature(inputs, (TensorSpec("logits", "FP32", (2,)),), 32)

    if kind == "table":
        return DataSpec(signature(TensorSpec("x", "FP32", (FEATURES,))))
    if kind == "audio":
        wave = TensorSpec("wave", "FP32", (-1,), ((1, 2 * RATE),))
        return DataSpec(signature(wave), Preprocessing(sample_rate=RATE))
    names = ("input_ids", "attention_mask")
    tokens = (TensorSpec(name, "INT64", (-1,), ((1, 128),)) for name in names)
    return DataSpec(signature(*tokens), processor=Processor(folder / "tokenizer"))


def read(kind: str, path: Path, smallest: Path) -> tuple[int, float, float]:
    """Samples, seconds, and MiB. A child's rusage would begin at its parent's peak."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # Its size would hide any growth.
    data_spec = data_spec_of(kind, path.parent)
    list(open_data(smallest, data_spec).read())  # This imports what the reader needs.
    started = time.perf_counter()
    count = sum(map(len, open_data(path, data_spec).batches(32)))
    seconds = time.perf_counter() - started
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return count, seconds, int(peak) / 1024


def in_new_process(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(name: str, count: int, folder: Path) -> bool:
    kind, _, suffix = name.partition(".")
    sizes = (10, count, 10 * count)
    paths = [folder / f"{size}-{name}" for size in sizes]
    for size, path in zip(sizes, paths, strict=True):
        if suffix:
            write_rows(path, texts(size) if kind == "text" else numbers(size))
        else:
            write_clips(path, size)
    # A machine's speed drifts, so the sizes take turns.
    turns = range(RUNS if count < 100_000 else 1)
    runs = [[in_new_process(read, kind, path, paths[0]) for path in paths[1:]] for _ in turns]
    small, large = np.median(runs, axis=0)
    assert (small[0], large[0]) == sizes[1:]
    for samples, seconds, peak in (small, large):
        print(f"{name}, {samples:,.0f} samples: {seconds:.2f} s, {peak:.0f} MiB", flush=True)
    in_time = common.verdict(f"{name}: time at ten times the rows", large[1] / small[1], most=11)
    return common.verdict(f"{name}: peak memory", large[2] / small[2], most=1.2) and in_time


def main() -> None:
    rows = dict.fromkeys(("text.txt", "text.csv", "text.jsonl", "text.parquet"), 20_000)
    rows |= {"table.csv": 20_000, "table.parquet": 20_000, "audio": 1000}
    scale, met = float(sys.argv[1]) if sys.argv[1:] else 1, []
    for name in sys.argv[2:] or rows:
        with tempfile.TemporaryDirectory() as folder:
            if name.startswith("text"):
                write_tokenizer(Path(folder, "tokenizer"))
            met.append(measure(name, round(scale * rows[name]), Path(folder)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
