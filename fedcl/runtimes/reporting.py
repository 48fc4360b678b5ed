"""Writes the report of a run, simulated or deployed, when the run ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedcl.core.errors import RunError
from fedcl.data import Streams
from fedcl.report import try_report
from fedcl.results import RunFolder, Watcher, write_holdings
from fedcl.scenario.resolved import ResolvedScenario


@contextmanager
def reported(
    folder: RunFolder, resolved: ResolvedScenario, streams: Streams | None, watch: Watcher
) -> Iterator[None]:
    """Record who holds which data, run the block, and then write `report.html`.

    A failed run gets a report too. An interrupted one does not, so that Ctrl-C is quick.
    """
    write_holdings(folder, resolved.catalog, resolved.roster, streams)
    (folder.path / "report.html").unlink(missing_ok=True)  # a resumed run outgrows it
    try:
        yield
    except RunError:
        try_report(folder.path, watch.note)
        raise
    try_report(folder.path, watch.note)
