from types import SimpleNamespace

import pytest

from triton_parity import convert
from triton_parity.core import Preprocessing


@pytest.fixture(scope="session")
def resnet(shared, tmp_path_factory):
    """The published ResNet-20 as `pt` (batched) and `one` (not), and `fp16`."""
    folder, repo = shared / "cifar10", tmp_path_factory.mktemp("resnet") / "models"
    steps = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    source = {
        "weights": folder / "resnet20-12fca82f.th",
        "labels": "cifar10",
        "preprocessing": steps,
    }
    for name, limit in (("pt", 64), ("one", 0)):
        convert.trace(
            f"{folder}/cifar_resnet.py:resnet20",
            name=name,
            max_batch_size=limit,
            repo=repo,
            **source,
        )
    convert.fp16(repo=repo)
    return SimpleNamespace(repo=repo, data=folder / "cifar10-test.npz", steps=steps, folder=folder)
