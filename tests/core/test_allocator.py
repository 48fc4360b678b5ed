"""The allocator belongs to the process, so only a process of fedcl's own changes it."""

import atexit
import platform
import sys
import threading

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.machine import reuse_freed_memory


@pytest.fixture
def changed(monkeypatch):
    """Tells whether the allocator would have been changed, and leaves it as it is."""
    monkeypatch.setattr(platform, "libc_ver", lambda *_: ("other", ""))
    monkeypatch.setattr("fedcl.core.machine._claimed", threading.Event())
    reuse_freed_memory.cache_clear()
    yield lambda: reuse_freed_memory.cache_info().misses > 0
    reuse_freed_memory.cache_clear()


def test_a_run_in_a_users_program_leaves_the_allocator_alone(changed, tmp_path):
    scenario = {"data": "digits", "clients": {"count": 2}, "schedule": {"rounds_per_task": 1}}
    fedcl.run(scenario, tmp_path / "run", device="cpu")
    assert main(["--version"]) == 0
    assert not changed()


def test_the_command_changes_the_allocator_of_its_own_process_when_it_trains(
    changed, monkeypatch, tmp_path
):
    monkeypatch.setattr(sys, "argv", ["fedcl", "--version"])
    monkeypatch.setattr(atexit, "register", lambda function: function)
    assert main() == 0
    assert not changed()
    short = ["--set", "schedule.rounds_per_task=1"]
    monkeypatch.setattr(sys, "argv", ["fedcl", "run", "quickstart", *short, "--out", str(tmp_path)])
    assert main() == 0
    assert changed()
