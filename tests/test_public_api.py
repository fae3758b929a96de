"""Code that was written for the release still works, and the public API is documented."""

import enum
import inspect
import json
import re
import tomllib
from dataclasses import dataclass

import public_api
import pytest
import release
from helpers import ROOT

PINNED = json.loads((ROOT / "tests" / "stored" / "signatures.json").read_text())
DELIBERATE_CHANGES = {
    # The default names one of AWS's images, and follows the newest that AWS publishes.
    "deploy.package: the default of 'release' was '25.04', and is '26.05'",
}


def test_the_released_signatures_still_hold():
    assert set(public_api.breaks(PINNED, public_api.exported())) == DELIBERATE_CHANGES


@pytest.mark.acceptance
def test_the_pinned_signatures_are_those_of_the_release(tmp_path):
    code = "from public_api import *; print(to_json(describe(exported())))"
    released = json.loads(release.run_python(code, release=release.export(tmp_path), cwd=tmp_path))
    assert {path: PINNED.get(path) for path in released} == released


def breaks_between(before, after):
    pinned = json.loads(public_api.to_json(public_api.describe({"api.name": before})))
    return public_api.breaks(pinned, {"api.name": after})


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, *, c="x", d=None: 0, None),
        (lambda a, b=1, *, d=None, new=0, c="x": 0, None),
        (lambda a=0, b=1, new=0, *rest, c="x", d=None, **options: 0, None),
        (lambda a, b=1, *, c="x": 0, "parameter 'd' is gone"),
        (lambda a, renamed=1, *, c="x", d=None: 0, "parameter 'b' is gone"),
        (lambda a, new=0, b=1, *, c="x", d=None: 0, "parameter 'b' moved from position 1 to 2"),
        (lambda a, *, b=1, c="x", d=None: 0, "'b' was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY"),
        (lambda a, b=2, *, c="x", d=None: 0, "the default of 'b' was 1, and is 2"),
        (lambda a, b=1, *, c="x", d: 0, "the default of 'd' was None, and is gone"),
        (lambda a, b=1, *, c="x", d=None, new: 0, "new parameter 'new' has no default"),
    ],
)
def test_the_checker_finds_a_changed_parameter(changed, problem):
    problems = breaks_between(lambda a, b=1, *, c="x", d=None: 0, changed)
    if problem is None:
        assert problems == []
    else:
        assert len(problems) == 1
        assert problem in problems[0]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Item:
    colour: Colour
    size: int

    @property
    def area(self): ...

    def scale(self, factor=2): ...


class Box:
    items: "tuple[Item, ...]"

    def __init__(self):
        self.label = ""


class RenamedBox(Box):
    weight: float


class OtherColour(enum.Enum):
    RED = "crimson"


@dataclass
class OtherItem:
    colour: OtherColour

    def scale(self, factor): ...


class OtherBox:
    items: list[OtherItem] | None


def returning(cls):
    def function() -> cls: ...

    return function


def test_the_checker_allows_a_returned_class_to_be_renamed_and_to_grow():
    assert breaks_between(returning(Box), returning(RenamedBox)) == []


def test_the_checker_follows_annotations_into_returned_objects():
    assert breaks_between(returning(Box), returning(OtherBox)) == [
        "api.name: attribute 'label' is gone",
        "api.name.items: attribute 'area' is gone",
        "api.name.items: attribute 'size' is gone",
        "api.name.items.colour: attribute 'BLUE' is gone",
        "api.name.items.colour: member RED = 'red' is gone",
        "api.name.items.colour: member BLUE = 'blue' is gone",
        "api.name.items.scale: the default of 'factor' was 2, and is gone",
    ]


def test_the_checker_finds_a_name_that_is_no_longer_exported():
    assert public_api.breaks(public_api.describe({"api.Item": Item}), {})[0] == "api.Item: is gone"


def test_every_package_folder_is_installed():
    """An editable install finds a folder that is not listed, and a wheel leaves it out."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {
        ".".join(("triton_parity", *file.parent.relative_to(ROOT).parts))
        for top in ROOT.glob("*/__init__.py")
        for file in top.parent.rglob("__init__.py")
    }
    assert packages == set(settings["tool"]["setuptools"]["packages"])


def documented_names(docstring):
    """Return the names that a Google-style docstring lists under `Args:` or `Attributes:`."""
    text = inspect.cleandoc(docstring or "")
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?|\n)+)", text, re.MULTILINE)
    return set(re.findall(r"^ {4}\*{0,2}(\w+)(?: \(.*\))?:", "\n".join(sections), re.MULTILINE))


def undocumented_parameters(value):
    docstrings = [value.__doc__]
    if inspect.isclass(value):
        if not public_api.has_constructor(value):
            return []
        # A subclass that inherits its constructor need not repeat its base's docstring.
        owner = next((base for base in value.__mro__ if "__init__" in vars(base)), value)
        docstrings += [owner.__doc__, value.__init__.__doc__]
    documented = set().union(*map(documented_names, docstrings))
    return [name for name, *_ in public_api.parameters(value) if name not in documented]


def test_a_parameter_counts_as_documented_only_under_args_or_attributes():
    def function(listed, mentioned, returned, **options):
        """Use `mentioned`.

        Args:
            listed: A description that goes on to the next line, where it says
                mentioned: again.
            **options: The rest.

        Returns:
            returned: Not an argument.
        """

    assert undocumented_parameters(function) == ["mentioned", "returned"]


def test_every_public_parameter_is_documented():
    missing = {
        name: parameters
        for name, value in public_api.exported().items()
        if (parameters := undocumented_parameters(value))
    }
    assert missing == {}
