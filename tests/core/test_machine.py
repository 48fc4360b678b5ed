import os
from types import SimpleNamespace

import psutil

from fedcl.core import machine


def test_on_an_imitated_windows_memory_is_measured(monkeypatch):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=123_456))
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=789))
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert (machine.memory_bytes(), machine.peak_memory_bytes()) == (123_456, 789)
