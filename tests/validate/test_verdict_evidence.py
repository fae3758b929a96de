"""The evidence for the verdict: with default options, faults fail and sound conversions pass."""

import shutil

import conversions
import pytest
from helpers import failed

from triton_parity import validate
from triton_parity.validate import Location


@pytest.fixture(scope="module")
def conversions_repo(shapes, tmp_path_factory):
    repo = tmp_path_factory.mktemp("conversions") / "models"
    for name in ("pt", "fp16"):
        shutil.copytree(shapes.repo / name, repo / name)
    conversions.write_all(shapes.model, repo)
    return repo


def judge_all(shapes, location):
    report = validate.compare("pt", list(conversions.CASES), data=shapes.data, location=location)
    assert report.samples == 1000
    return {candidate.name: candidate for candidate in report.candidates}


@pytest.fixture(scope="module")
def local_results(shapes, conversions_repo):
    return judge_all(shapes, Location(conversions_repo, "local"))


@pytest.fixture(scope="module")
def served_results(real_server, shapes, conversions_repo):
    return judge_all(shapes, Location(conversions_repo, "start-server"))


def largest_fraction_of_a_tolerance(result):
    return max(
        each.value / each.limit for each in result.checks if each.limit and not each.at_least
    )


def assert_right_verdict(results, name):
    case, result = conversions.CASES[name], results[name]
    # A file that cannot run at all fails too, and would prove nothing about its fault.
    assert "worst-error" in {check.name for check in result.checks}
    if name == conversions.MARGINAL:
        sound = [results[key] for key, each in conversions.CASES.items() if each.verdict == "pass"]
        nearest = max(map(largest_fraction_of_a_tolerance, sound))
        assert result.verdict == "fail" or largest_fraction_of_a_tolerance(result) > 2 * nearest
    else:
        assert result.verdict == case.verdict, f"{case.reason} Failed checks: {failed(result)}"


@pytest.mark.parametrize("name", conversions.CASES)
def test_the_verdict_in_process(local_results, name):
    assert_right_verdict(local_results, name)


@pytest.mark.acceptance
@pytest.mark.parametrize("name", conversions.CASES)
def test_the_verdict_on_the_server(served_results, name):
    assert_right_verdict(served_results, name)
