"""What is settled before any Ray starts."""

import os
import socket
from types import SimpleNamespace

import pytest

from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.runtimes.ray import RayOptions, RaySession, connect, session


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--runtime rey", "Did you mean 'ray'"),
        ("--ray-workers 2", "--ray-workers needs --runtime ray"),
        ("--runtime ray --ray-workers 0", "--ray-workers"),
        ("--runtime ray --ray-cpus 1.5", "whole CPUs"),
        ("--runtime ray --ray-cpus nan", "--ray-cpus"),
        ("--runtime ray --ray-cpus inf", "--ray-cpus"),
        ("--runtime ray --ray-gpus 2", "--ray-gpus"),
        ("--runtime ray --ray-address 127.0.0.1", "HOST:PORT"),
        ("--runtime ray --ray-address ray://127.0.0.1:1", "not the URL"),
    ],
)
def test_bad_options_are_named(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(session, "_started", lambda *_: pytest.fail("Ray was started"))
    assert main(["run", "quickstart", "--out", str(tmp_path / "out"), *words.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_an_address_where_nothing_listens_is_refused(monkeypatch):
    monkeypatch.setattr(session, "find_spec", lambda name: True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        options = RayOptions(address=f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="no Ray cluster answers"), connect(options):
            pass


def cluster(*nodes, private=False, **options):
    ray = SimpleNamespace(
        nodes=lambda: [{"Alive": bool(has), "Resources": has} for has in nodes],
        cluster_resources=lambda: {"GPU": sum(has.get("GPU", 0) for has in nodes)},
    )
    return RaySession(ray, RayOptions(**options), private, {})


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([{"CPU": 3}, {"CPU": 3}, {}], {"cpus": 2}, (2, 0)),
        ([{"CPU": 2}], {"cpus": 0.4}, (4, 0)),
        ([{"CPU": 64}], {}, (10, 0)),
        ([{"CPU": 8, "GPU": 2}], {}, (8, 0.25)),
        ([{"CPU": 8, "GPU": 1}], {"workers": 3}, (3, 0.3333)),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 8}], {"gpus": 0.4}, (4, 0.4)),
    ],
)
def test_ten_clients_get_the_workers_that_fit(nodes, options, expected):
    assert cluster(*nodes, **options).size_pool(10, True, pytest.fail) == expected


def test_two_cpus_of_many_give_two_workers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {5, 9}, raising=False)
    notes, limited = [], cluster({"CPU": 64}, private=True, workers=8)
    assert 1 <= limited.size_pool(10, False, notes.append)[0] <= 2
    assert "of 8 workers" in notes[0]
