import errno
import itertools
import subprocess
import sys

import pytest
from helpers import ROOT, config, constant_model, put, traffic, tree, wait_until

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError, UnavailableError
from triton_parity.core.repository import atomic_write
from triton_parity.core.repository.store import Repository
from triton_parity.serve import EmbeddedServer

PUBLISHER = [sys.executable, ROOT / "tests" / "programs" / "killed_publish.py"]


def publish(repo, value, **options):
    return convert.trace(constant_model(value), input_shape="4", repo=repo, **options)


@pytest.mark.parametrize("first", [True, False])
def test_kill_9_at_any_step_leaves_a_sound_repository(tmp_path, first):
    source, repo = publish(tmp_path / "source", 2).folder, tmp_path / "models"
    if not first:
        publish(repo, 1)
    for step in itertools.count():
        if subprocess.run([*PUBLISHER, source, repo, str(step)]).returncode == 0:
            break
        assert [str(each) for each in Repository(repo).current()] == ([] if first else ["pt:1"])
        assert Repository(repo).names() == ([] if first else ["pt"])
        assert first or validate.lint(repo, run=False) == []
    assert step > 3
    assert Repository(repo).get("pt").path.read_bytes() == (source / "model.pt").read_bytes()
    assert not (tmp_path / ".models.staging").exists()


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
@pytest.mark.parametrize("where", ["shutil.copyfile", "replace_config"])
def test_a_failure_changes_nothing(tmp_path, monkeypatch, mounted, fault, where):
    if mounted:
        monkeypatch.setattr(atomic_write, "_can_rename", lambda *_: False)
    publish(tmp_path / "models", 1)
    before = tree(tmp_path / "models")

    def fail(*_):
        raise fault

    monkeypatch.setattr(f"triton_parity.core.repository.atomic_write.{where}", fail)
    with pytest.raises(UnavailableError if isinstance(fault, OSError) else KeyboardInterrupt):
        publish(tmp_path / "models", 2)
    assert tree(tmp_path / "models") == before
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == [
        ".triton-parity.lock",
        "pt",
    ]


def test_concurrent_publishes_all_succeed(tmp_path):
    source = publish(tmp_path / "source", 1).folder
    jobs = []
    for index in range(4):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "models").symlink_to(tmp_path / "source")
        jobs.append(
            subprocess.Popen([*PUBLISHER, source, tmp_path / str(index) / "models", "1000"])
        )
    assert [job.wait() for job in jobs] == [0] * 4
    listed = convert.list_versions(repo=tmp_path / "source")
    assert [(each.artifact.version, each.served) for each in listed] == [
        (n, n == 5) for n in range(1, 6)
    ]


def test_a_hand_edited_config_is_overwritten_only_on_request(tmp_path):
    text = config(
        "input__0:FP32:4", "output__0:FP32:4", extra="# mine\ninstance_group { count: 3 }"
    )
    folder = put(tmp_path, "pt", constant_model(0), text)
    with pytest.raises(RefusedError, match="by hand"):
        publish(tmp_path, 1)
    assert (folder / "config.pbtxt").read_text() == text
    assert not (folder / "2").exists()
    assert publish(tmp_path, 1, edited_config="keep").config.instance_group[0].count == 3
    assert (folder / "config.replaced-1").read_text() == text
    assert not publish(tmp_path, 2, edited_config="replace").config.instance_group
    publish(tmp_path, 3)
    with (folder / "config.pbtxt").open("a") as file:
        file.write("instance_group { count: 2 }")
    with pytest.raises(RefusedError, match="edited"):
        publish(tmp_path, 4)


def test_an_empty_version_folder_is_used(tmp_path):
    (tmp_path / "pt" / "1").mkdir(parents=True)
    assert publish(tmp_path, 1).version == 1


def test_every_publish_is_linted(tmp_path):
    options = convert.ServingOptions(preferred_batch_sizes=(16,))
    with pytest.raises(InputError, match="preferred batch size 16"):
        publish(tmp_path, 1, max_batch_size=8, serving=options)
    assert Repository(tmp_path).names() == []


@pytest.mark.acceptance
def test_publishing_and_rolling_back_under_requests_drops_none(real_server, tmp_path):
    repo = tmp_path / "models"
    publish(repo, 1)
    with EmbeddedServer(repo) as server, traffic(server.url, "pt") as replies:
        for value in range(2, 7):
            publish(repo, value)
            wait_until(lambda value=value: replies and replies[-1][0] == value)
        convert.rollback("pt", repo=repo)
        wait_until(lambda: replies[-1][0] == 5)
    assert [reply for reply in replies if reply[0] != reply[1]] == []
    assert len(replies) > 100
