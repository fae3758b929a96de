"""Runs that the quick tests and the acceptance tests share, each with a model of its own."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, program

from triton_parity.serve.embedded import install


def resolved(folder, **variables):
    """Return the services of the compose file in `folder`, with the variables filled in."""
    command = [program("docker-compose"), "--profile", "*", "config", "--format", "json"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, check=True
    )
    return json.loads(done.stdout)["services"]


def pytriton_python():
    """Return the Python of an environment that extends this one with PyTriton and numpy<2."""
    if sys.version_info >= (3, 13):
        pytest.skip("PyTriton needs numpy 1, which has no build for Python 3.13")
    folder = Path(sys.prefix, "pytriton")
    if not (folder / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "outer.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
        )
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", install.WHEEL], check=True)
        (folder / "complete").touch()
    return folder / "bin" / "python"


def check_in_real_pytriton(repo, data):
    script = ROOT / "tests" / "programs" / "pytriton_session.py"
    done = subprocess.run(
        [pytriton_python(), script, repo, data], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))
    assert (result["verdict"], result["ordered"]) == ("pass", True)
    assert result["config"]["dynamic_batching"] == {
        "preferred_batch_size": [1],
        "max_queue_delay_microseconds": "100",
        "priority_levels": "2",
        "default_priority_level": "2",
        "default_queue_policy": {"max_queue_size": 2},
        "priority_queue_policy": {
            "1": {
                "timeout_action": "DELAY",
                "default_timeout_microseconds": "5000",
                "allow_timeout_override": True,
                "max_queue_size": 7,
            }
        },
    }
    assert result["config"]["response_cache"]["enable"]
    assert result["config"]["input"][1]["optional"]
    answered, rejected = result["answers"]
    assert answered == "True"
    assert "Exceeds maximum queue size" in rejected


def check_endpoints(repo, data, work):
    private = [program("unshare"), "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a private network namespace")
    script = ROOT / "tests" / "programs" / "sagemaker_session.py"
    done = subprocess.run(
        [*private, sys.executable, script, repo, data, work],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(done.stdout)
    for endpoint in ("real-time", "typed", "untyped"):
        status, output = result[endpoint]
        assert status == 0, output
        assert "PASS on 1,000 samples" in output
    status, output = result["failing"]
    assert status == 3, output
    assert "size" in output
    assert 1 < result["most in flight"] <= 4
    status, output = result["resumed"]
    assert status == 0, output
    sent_before, output_existed = result["before"]
    sent_after, most_repeats, journal_exists = result["after"]
    assert not output_existed
    assert sent_before < sent_after
    assert most_repeats == 1
    assert not journal_exists
    resumed, split = (
        [json.loads(line) for line in (work / name).read_text().splitlines()]
        for name in ("job.jsonl", "split.jsonl")
    )
    assert [each["sample"] for each in resumed] == [
        f"{data.name}[{index}]" for index in range(1000)
    ]
    np.testing.assert_allclose(
        *([each["outputs"]["output__0"] for each in lines] for lines in (resumed, split)), atol=0.1
    )
