"""Two images that stand in for NVIDIA's in the compose file. They exist only in the private engine.

The server's holds the real 24.10 binary and this project's backend. The converter's holds torch and
Torch-TensorRT's RTX flavour. They say nothing of the libraries and drivers in NVIDIA's images.
"""

import importlib.metadata
import subprocess
import sys

from base_image import CACHE, LEFT_OUT, ensure_base_image
from private_engine import HOME

from triton_parity.serve import compose

TAG = "local"
# The containers have no network, so this package index is a folder in the images.
INDEX = "file:///srv/index"
BANNER = "This image's own entrypoint has run."

SERVER = f"""
FROM {{base}}
COPY index /srv/index
COPY triton-parity-source /srv/source
ENV TRITON_PARITY_CACHE={CACHE} OMP_NUM_THREADS=1
RUN python -m pip install --quiet --index-url {INDEX} /srv/source
COPY tritonserver /usr/bin/tritonserver
"""
TRITONSERVER = """#!/usr/bin/env python
import os, sys
from triton_parity.serve.embedded import install
server = install.ensure_installed()
os.execve(server.command[0], server.command + sys.argv[1:], server.variables())
"""
# As in NVIDIA's image, an entrypoint prints a banner, and every bash reads a start-up file.
CONVERTER = """
FROM {base}
COPY index /srv/index
COPY bashrc /etc/bash.bashrc
COPY entrypoint /opt/nvidia/nvidia_entrypoint.sh
ENV BASH_ENV=/etc/bash.bashrc OMP_NUM_THREADS=1
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh"]
"""


def build_images(engine, folder):
    base = ensure_base_image(engine)
    compose.export(folder)
    _write_index(folder / "index")
    scripts = {
        "tritonserver": TRITONSERVER,
        "entrypoint": f'#!/bin/bash\necho "{BANNER}"\nexec "$@"\n',
        "bashrc": '[ -z "$PS1" ] && return\n',
    }
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    for name, recipe in (("tritonserver", SERVER), ("pytorch", CONVERTER)):
        (folder / "Dockerfile").write_text(recipe.format(base=base))
        image = f"nvcr.io/nvidia/{name}:{TAG}-py3"
        engine.docker("build", "--force-rm", "--network=none", "--tag", image, folder)
    engine.docker("image", "prune", "--force")


def _write_index(index):
    for name in (*LEFT_OUT, "setuptools"):
        requirement = f"{name}=={importlib.metadata.version(name)}"
        kept = HOME / "wheels" / requirement
        if not any(kept.glob("*.whl")):
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*download, "--dest", kept, requirement], check=True)
        (wheel,) = kept.glob("*.whl")
        (index / name).mkdir(parents=True)
        (index / name / wheel.name).write_bytes(wheel.read_bytes())
        (index / name / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
