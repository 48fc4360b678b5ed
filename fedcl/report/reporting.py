"""Writes the report of a run, simulated or deployed, while it goes on and when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedcl.data import Streams
from fedcl.report import try_report
from fedcl.report.live import LiveReport, heartbeat
from fedcl.results import RunFolder, Watcher, write_holdings
from fedcl.scenario.resolved import ResolvedScenario


@contextmanager
def reported(
    folder: RunFolder, resolved: ResolvedScenario, streams: Streams | None, watch: Watcher
) -> Iterator[Watcher]:
    """Record who holds which data, and yield the watcher that keeps `report.html` current.

    A run that finishes or fails then gets its whole report. An interrupted one keeps the charts
    that it had, so that Ctrl-C is quick.
    """
    write_holdings(folder, resolved.catalog, resolved.roster, streams)
    page = folder.path / "report.html"
    live = LiveReport(folder, watch)
    try:
        with heartbeat(page):
            yield live
    except KeyboardInterrupt:
        live.update()
        raise
    except Exception:
        if (folder.path / "summary.json").is_file():
            try_report(folder.path, watch.note)
        raise
    try_report(folder.path, watch.note)
