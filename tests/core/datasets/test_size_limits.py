"""Past each stated limit, a reader refuses within a cap on memory and time."""

import io
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

READER = """
import resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from triton_parity.core import InputError, Signature, TensorSpec
from triton_parity.core.datasets import batches, labels, readers
from triton_parity.core.triton import config
path = Path(sys.argv[1])
data_spec = batches.DataSpec(Signature((TensorSpec("x", "UINT8", (3, 32, 32)),), ()))
try:
    if path.stem == "labels":
        labels.read_labels(path)
    elif path.stem == "config":
        config.read(path)
    else:
        list(readers.open_data(path, data_spec).read())
except InputError as error:
    print(error)
"""


def header(shape):
    np.lib.format.write_array_header_1_0(
        buffer := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue()


def sparse(size, start=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)

    return write


def huge_png(path):
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", 10_000, 9_000, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b""),
    )
    parts = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("images.npy", "w") as member,
    ):
        member.write(header((1100, 1024, 1024)))
        for _ in range(1100):
            member.write(bytes(1 << 20))


CASES = {
    "huge.png": (huge_png, "80,000,000 pixels"),
    "bomb.npz": (bomb, "would expand"),
    "liar.npy": (sparse(200, header((10**6, 10**6))), "cut short"),
    "wide.npy": (sparse(3 << 30, header((1, 3, 30_000, 30_000))), "limit is 1 GiB"),
    "memo_batch": (lambda path: path.write_bytes(b"\x80\x02}r\xff\xff\xff\x7f."), "memo index"),
    "test_batch.bin": (sparse(1 << 30), "limit is 512 MiB"),
    "list.csv": (sparse(1 << 30), "limit is 256 MiB"),
    "labels.txt": (sparse(1 << 30), "limit is 16 MiB"),
    "labels.json": (lambda path: path.write_text("[" * 200_000), "not valid JSON"),
    "config.pbtxt": (sparse(1 << 30), "limit is 4 MiB"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    write, cause = CASES[name]
    write(tmp_path / name)
    done = subprocess.run(
        [sys.executable, "-c", READER, tmp_path / name], capture_output=True, text=True
    )
    (tmp_path / name).unlink()
    assert cause in done.stdout, done.stderr
