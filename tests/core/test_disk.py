"""Windows and macOS are imitated here: the tests see what fedcl would ask of them."""

import errno
import fcntl
import os
import stat
from types import SimpleNamespace

import psutil
import pytest
import torch

from fedcl.core import archive, disk
from fedcl.core.errors import RunError
from fedcl.core.journal import Journal
from fedcl.privacy.secure.quantization import Contribution
from fedcl.privacy.secure.site import Release
from fedcl.sites.client.secure import UnmaskRecord
from fedcl.sites.client.state_folder import StateFolder
from fedcl.sites.transport import authority

FULL_FSYNC = 51


@pytest.fixture
def mac(monkeypatch):
    """Lists the size of each file that is flushed in full, and None for a folder."""
    drive = SimpleNamespace(flushed=[], failure=None)

    def control(descriptor, command):
        assert command == FULL_FSYNC
        if drive.failure:
            raise OSError(drive.failure, os.strerror(drive.failure))
        status = os.fstat(descriptor)
        drive.flushed.append(None if stat.S_ISDIR(status.st_mode) else status.st_size)

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_FSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    return drive


def test_on_a_mac_ledgers_and_states_are_flushed_past_the_drives_cache(mac, tmp_path):
    Journal(tmp_path / "ledger").append("paid")
    archive.replace({"weight": torch.ones(2)}, tmp_path / "state")
    update = Contribution({"weight": torch.ones(2)}, 1, 1, 0, {})
    UnmaskRecord(tmp_path).approve(Release(b"1", "masked", [0, 1, 2], b"round 1", update))
    state, unmasked = ((tmp_path / name).stat().st_size for name in ("state", "unmasked.jsonl"))
    assert mac.flushed == [len("paid\n"), None, state, None, unmasked, None]


def test_a_mac_takes_a_network_drive_but_not_a_failed_flush(mac, tmp_path):
    journal = Journal(tmp_path / "ledger")
    mac.failure = errno.ENOTSUP
    journal.append("paid")
    assert journal.lines() == [b"paid"]
    mac.failure = errno.EIO
    with pytest.raises(RunError, match="cannot write"):
        journal.append("paid again")


@pytest.fixture
def windows(monkeypatch):
    """Lists each call of a program, with the size that its file had then."""
    system = SimpleNamespace(calls=[], status=0)

    def run(command, **options):
        system.calls.append((command, os.lstat(command[1]).st_size))
        return SimpleNamespace(returncode=system.status, stderr="Access is denied.")

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(disk, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(psutil.Process, "username", lambda _: "WARD\\site")
    return system


def test_on_windows_each_key_is_private_before_it_is_written(windows, tmp_path):
    authority.update(tmp_path, ["0"])
    drafts = [key.with_name(".key.pem.partial") for key in tmp_path.rglob("key.pem")]
    rights = ["/inheritance:r", "/grant:r", "WARD\\site:F", "*S-1-5-18:F"]
    assert len(drafts) == 3
    assert sorted(windows.calls) == sorted((["icacls", str(d), *rights], 0) for d in drafts)


def test_on_windows_a_state_folder_hands_its_privacy_down(windows, tmp_path, caplog):
    with StateFolder(tmp_path, "0").claim():
        [(command, _)] = windows.calls
    rights = ["/inheritance:r", "/grant:r", "WARD\\site:(OI)(CI)F", "*S-1-5-18:(OI)(CI)F"]
    assert command == ["icacls", str(tmp_path), *rights]
    windows.status = 5
    disk.deny_others(tmp_path)
    assert f"Other users may be able to read {tmp_path}: Access is denied." in caplog.text
