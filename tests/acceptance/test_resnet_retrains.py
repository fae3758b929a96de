"""`compare --retrained` on retrains of a published ResNet-20.

Only its last layer is trained, on the first 5,000 images of the CIFAR-10 test set. The other 5,000
are judged. So little training cannot improve on the published weights, so the retrain that is
slightly better is held against a first version that saw only 100 of those images.
"""

import copy
import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from triton_parity import convert

pytestmark = pytest.mark.acceptance

TRAINING = 5000
CAT, DOG = 3, 5
VERSIONS = ("published", "first", "better", "fine-tuned", "ruined", "no cats")


def trained(head, features, labels):
    head = copy.deepcopy(head)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.9)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(features), labels).backward()
        optimizer.step()
    return head


@pytest.fixture(scope="module")
def retrains(resnet, tmp_path_factory):
    folder, stored = tmp_path_factory.mktemp("retrains"), np.load(resnet.data)
    images, labels = stored["images"], stored["labels"]
    np.savez(folder / "all.npz", images=images[TRAINING:], labels=labels[TRAINING:])
    is_cat = labels[TRAINING:] == CAT
    kept = TRAINING + np.flatnonzero(~is_cat | (is_cat.cumsum() <= 10))
    np.savez(folder / "few-cats.npz", images=images[kept], labels=labels[kept])

    load = runpy.run_path(str(resnet.folder / "cifar_resnet.py"))["load"]
    model = load(resnet.folder / "resnet20-12fca82f.th")
    published, model.linear = model.linear, nn.Identity()
    pixels = (images[:TRAINING] / 255 - resnet.steps.mean) / resnet.steps.std
    with torch.no_grad():
        inputs = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
        features = torch.cat([model(batch) for batch in inputs.split(50)])
    truth, blank = torch.tensor(labels[:TRAINING]), nn.Linear(64, 10)
    for parameter in blank.parameters():
        nn.init.zeros_(parameter)
    heads = {
        "published": published,
        "first": trained(blank, features[:100], truth[:100]),
        "better": trained(blank, features, truth),
        "fine-tuned": trained(published, features, truth),
        "ruined": trained(blank, features, truth.roll(1)),
        "no cats": trained(published, features, torch.where(truth == CAT, DOG, truth)),
    }
    for name in VERSIONS:
        model.linear = heads[name]
        convert.trace(
            model,
            max_batch_size=32,
            labels="cifar10",
            preprocessing=resnet.steps,
            repo=folder / "models",
        )
    return folder


@pytest.fixture
def compare(cli, retrains):
    def run(*names, data="all.npz"):
        models = [f"pt:{VERSIONS.index(name) + 1}" for name in names]
        options = ["--repo", retrains / "models", "--data", retrains / data, "--local"]
        ran = cli("validate", "compare", *models, "--retrained", *options, "--json", retrains / "r")
        print(ran.out)
        results = json.loads((retrains / "r").read_text())["candidates"]
        for each in results:
            each["failed"] = {c["name"] for c in each["checks"] if c["status"] == "fail"}
        return ran.code, [SimpleNamespace(**each) for each in results]

    return run


def test_a_slightly_better_retrain_passes(compare):
    code, (better,) = compare("first", "better")
    assert code == 0
    assert 0 < better.retrain["change"] < 0.02
    assert better.retrain["lost"] > 0


def test_a_ruined_retrain_fails_and_so_does_one_that_lost_a_class(compare):
    code, (tuned, ruined, no_cats) = compare("published", "fine-tuned", "ruined", "no cats")
    assert (code, tuned.failed) == (1, set())
    assert "accuracy-change" in ruined.failed
    assert "class-drop" in no_cats.failed


def test_losing_a_rare_class_fails_even_if_the_accuracy_holds(compare):
    code, (no_cats,) = compare("published", "no cats", data="few-cats.npz")
    assert (code, no_cats.failed) == (1, {"class-drop"})
    assert no_cats.retrain["regressions"][0]["label"] == "cat"
