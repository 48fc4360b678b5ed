import threading
from contextlib import closing

import pytest

import fedcl
from fedcl.methods import Layout
from fedcl.report import reporting
from fedcl.sites.transport import dial
from tests.sites.months import Months
from tests.sites.processes import Processes
from tests.sites.rig import Federation, assert_same_run


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.setattr(dial, "LONGEST_RETRY_S", 0.1)
    monkeypatch.setattr(reporting, "try_report", lambda *_: None)  # a third of a small run's time
    monkeypatch.setattr("fedcl.sites.client.site.review", lambda *_: None)
    turn, build = threading.Lock(), Layout.__init__

    def one_at_a_time(*arguments, **options):
        # Initial weights come from torch's global generator, which real parties do not share.
        with turn:
            build(*arguments, **options)

    monkeypatch.setattr(Layout, "__init__", one_at_a_time)
    with closing(Federation(tmp_path)) as own:
        yield own


@pytest.fixture
def months(federation, monkeypatch):
    with closing(Months(federation, monkeypatch)) as study:
        yield study


@pytest.fixture
def matches_simulation(tmp_path):
    def check(scenario, extended=None):
        fedcl.run(scenario, tmp_path / "local", device="cpu")
        if extended:
            fedcl.resume(tmp_path / "local", extend=extended, device="cpu")
        assert_same_run(tmp_path / "local", tmp_path / "out", sorted(tmp_path.glob("site-*")))

    return check


@pytest.fixture
def processes(tmp_path):
    with closing(Processes(tmp_path)) as own:
        yield own
