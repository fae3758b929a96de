"""Small projects for the tests of `triton-parity check`."""

import json
from pathlib import Path

import torch
from junitparser import JUnitXml

# Its width comes from a module beside it, and its gain from a file that it reads itself.
MODEL = """
from pathlib import Path
import torch
from sizes import WIDTH

class Net(torch.nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.first = torch.nn.Linear(4, WIDTH)
        self.last = torch.nn.Linear(WIDTH, WIDTH)
        self.gain = float(Path(__file__).with_name("gain.txt").read_text())
        self.offset = offset

    def forward(self, x):
        return self.last(self.first(x) * self.gain) / self.gain + self.offset
"""
OVERFLOWS_FP16 = 1e6
REPORTS = (
    "--json", "out/r.json", "--junit", "out/r.xml", "--markdown", "out/r.md", "--html", "out/r.html"
)  # fmt: skip


def write_source(folder, width=3, gain=1.0):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(MODEL)
    (folder / "sizes.py").write_text(f"WIDTH = {width}\n")
    (folder / "gain.txt").write_text(str(gain))
    write_weights(folder / "weights.pt", width)


def write_weights(path, width=3, seed=0):
    torch.manual_seed(seed)
    layers = {"first": torch.nn.Linear(4, width), "last": torch.nn.Linear(width, width)}
    torch.save(torch.nn.ModuleDict(layers).state_dict(), path)


def table(name, *lines):
    """The table of a model whose source is in the folder of the same name."""
    source = f'source = "{name}/model.py:Net"\nweights = "{name}/weights.pt"\ninput-shape = [4]'
    return "\n".join([f"[tool.triton-parity.models.{name}]", source, *lines, ""])


def read_reports():
    """Return the JSON and each status by name, after checking that the other formats agree."""
    document = json.loads(Path("out/r.json").read_text())
    outcomes = [each for model in document["models"] for each in model["outcomes"]]
    cases = [case for suite in JUnitXml.fromfile("out/r.xml") for case in suite]
    bad = {case.classname for case in cases if not (case.is_passed or case.is_skipped)}
    markdown = Path("out/r.md").read_text().replace("\\", "")
    page = Path("out/r.html").read_text()
    for each in outcomes:
        name, status = each["name"], each["status"]
        title = f"{name}:{each['version']}" if each["version"] else name
        is_bad = status not in ("pass", "reference")
        assert (name in bad) == is_bad
        assert f"| {title} | {f'**{status.upper()}**' if is_bad else status} |" in markdown
        assert f'>{title}</a></td>\n<td><span class="badge {status}">' in page
    return document, {each["name"]: each["status"] for each in outcomes}
