"""Any order of trace, compare, edit, promote and rollback, against a plain account of the rule."""

import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository.store import Repository

SMALL = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
DATA = {"large": SMALL * 100, "small": SMALL, "few": SMALL[:2]}
AGES = st.integers(0, 1)  # The newest version, or the one before it.


class Shifted(torch.nn.Module):
    """x + 1, up to `ceiling`. `number` tells the files apart."""

    def __init__(self, ceiling, number=0):
        super().__init__()
        self.register_buffer("ceiling", torch.tensor([ceiling, number]))

    def forward(self, x):
        return torch.minimum(x, self.ceiling[0]) + 1


class Releases(RuleBasedStateMachine):
    """The model `m` is compared with `pt`. Files are known by their hashes."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.repo, self.live = self.folder / "staging", self.folder / "live"
        self.files = {}  # By version.
        self.failed_on = {}  # The data that each file has failed on, and not passed since.
        self.passed = set()  # Each file that passed, with the batch limit that it had then.
        self.rolled_back = set()

    def teardown(self):
        shutil.rmtree(self.folder)

    def publish(self, model, name):
        options = {"input_shape": "4", "max_batch_size": 8, "edited_config": "replace"}
        return convert.trace(model, name=name, repo=self.repo, **options)

    def served(self, live=None):
        """The file that is served, and its batch limit."""
        artifact = Repository(live or self.live).find("m")
        return (artifact.manifest.sha256, artifact.config.max_batch_size) if artifact else None

    @initialize()
    def start(self):
        self.publish(Shifted(1e6), "pt")
        for _ in range(2):
            self.trace(50.0)
            self.compare(0, "few", None)
            self.promote(0, named=True)

    def version(self, age):
        return max(1, len(self.files) - age)

    @rule(ceiling=st.sampled_from([50.0, 1e6]))
    def trace(self, ceiling):
        artifact = self.publish(Shifted(ceiling, len(self.files) + 1), "m")
        self.files[artifact.version] = artifact.manifest.sha256

    @rule(age=AGES, data=st.sampled_from(list(DATA)), precision=st.sampled_from([None, "fp32"]))
    def compare(self, age, data, precision):
        artifact = Repository(self.repo).get(f"m:{self.version(age)}")
        report = validate.compare(
            "pt",
            str(artifact),
            data=[{"input__0": DATA[data]}],
            location=validate.Location(self.repo, "local"),
            policy=validate.Policy(precision),
        )
        failed_on = self.failed_on.setdefault(artifact.manifest.sha256, set())
        if report.passed:
            failed_on.discard(data)
            self.passed.add((artifact.manifest.sha256, artifact.config.max_batch_size))
        else:
            failed_on.add(data)

    @rule(age=AGES, other=st.sampled_from(["small", "few"]))
    def compare_on_large_and_then_on_other_data(self, age, other):
        self.compare(age, "large", None)
        self.compare(age, other, None)

    @rule()
    def edit(self):
        path = self.repo / "m" / "config.pbtxt"
        old, new = (8, 4) if "max_batch_size: 8" in path.read_text() else (4, 8)
        path.write_text(
            path.read_text().replace(f"max_batch_size: {old}", f"max_batch_size: {new}")
        )

    @rule(age=AGES, named=st.booleans())
    def promote(self, age, named, live=None):
        artifact = Repository(self.repo).get(f"m:{self.version(age)}" if named else "m")
        file, before = artifact.manifest.sha256, self.served(live)
        with suppress(RefusedError):
            convert.promote(live or self.live, [str(artifact)] if named else [], repo=self.repo)
        wanted = (file, artifact.config.max_batch_size)
        is_allowed = (
            wanted in self.passed and not self.failed_on.get(file) and file not in self.rolled_back
        )
        assert self.served(live) == (wanted if is_allowed else before)

    @rule()
    def rollback(self):
        before, after = self.try_rollback(self.live)
        if after != before:
            self.rolled_back.add(before)
            self.rolled_back.discard(after)

    def try_rollback(self, live):
        """Return the files that are served before and after."""
        before, _ = self.served(live)
        with suppress(RefusedError, InputError):
            convert.rollback("m", repo=live)
        after, _ = self.served(live)
        assert after == before or not self.failed_on.get(after)
        return before, after

    @contextmanager
    def copy_of_live(self):
        copy = shutil.copytree(self.live, self.folder / "copy")
        yield copy
        shutil.rmtree(copy)

    @invariant()
    def promote_and_rollback_follow_the_rule_after_every_step(self):
        for age in (0, 1):
            with self.copy_of_live() as copy:
                self.promote(age, named=True, live=copy)
        with self.copy_of_live() as copy:
            self.try_rollback(copy)


def test_no_version_is_served_while_its_failure_stands():
    limits = settings(
        max_examples=10,
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(Releases), settings=limits)
