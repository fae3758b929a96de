"""A small trained network, from a CSV of numbers to a served verdict."""

import json

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.acceptance

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([45.0, 5000.0, 0.0]))
        self.register_buffer("std", torch.tensor([15.0, 2000.0, 1.0]))
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3)
        )

    def forward(self, features):
        return self.layers((features - self.mean) / self.std)
"""
PLANS = ("basic", "plus", "premium")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The network, its trained weights, and 600 other customers as a German Excel saves them."""
    random = np.random.default_rng(0)
    scaled = random.normal(size=(2600, 3))
    rows = (scaled * (15, 2000, 1) + (45, 5000, 0)).round(2)
    plans = np.digitize(scaled[:, 1] + scaled[:, 0] * scaled[:, 2] / 2, (-0.5, 0.5))
    names = {}
    exec(SOURCE, names)
    torch.manual_seed(0)
    model = names["Net"]()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        logits = model(torch.tensor(rows[600:], dtype=torch.float32))
        torch.nn.functional.cross_entropy(logits, torch.tensor(plans[600:])).backward()
        optimizer.step()
    monkeypatch.chdir(tmp_path)
    torch.save(model.state_dict(), "net.pt")
    (tmp_path / "net.py").write_text(SOURCE)
    (tmp_path / "plans.txt").write_text("\n".join(PLANS))
    lines = (";".join(map(str, [n, *rows[n], PLANS[plans[n]]])) for n in range(600))
    table = "\r\n".join(["id;age;income;score;plan", *lines]).replace(".", ",")
    (tmp_path / "rows.csv").write_text(table, encoding="utf-8-sig")
    return model


def test_a_table_goes_from_trace_to_a_served_verdict(project, real_server, cli, tmp_path):
    trace = ("convert", "trace", "net.py:Net", "--input-shape", 3, "--max-batch-size", 32)
    trace += ("--labels", "plans.txt", "--data", "rows.csv", "--no-export")
    assert cli(*trace, "--weights", "net.pt").code == 0
    assert cli("convert", "fp16").code == 0
    # The fault: incomes are scaled as in an older data set.
    project.std[1] = 2100
    torch.save(project.state_dict(), "stale.pt")
    assert cli(*trace, "--weights", "stale.pt", "--name", "stale").code == 0
    assert cli("convert", "fp16", "--from", "stale", "--name", "faulty").code == 0

    compare = ("validate", "compare", "pt", "fp16", "faulty", "--start-server")
    done = cli(*compare, "--data", "rows.csv", "--json", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.code, report["samples"]) == (1, 600)
    assert [each["verdict"] for each in report["candidates"]] == ["pass", "fail"]
    checks = {each["name"]: each["status"] for each in report["candidates"][1]["checks"]}
    assert checks["typical-error"] == "fail"  # By its answers, and not only by its lineage.
    assert report["reference"]["top1"] > 0.9
    assert "income=" in done.out
