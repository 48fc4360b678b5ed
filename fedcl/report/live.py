"""Keeps `report.html` current while a run goes on, for a small share of the run's time."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fedcl.report.page import Page, render
from fedcl.report.run import bare_page, run_page
from fedcl.results import RunFolder, Watcher

WORK_PER_UPDATE = 50
"""Between two updates, the run works this many times as long as one of them takes."""
SOONEST_S = 2.0
TABLE_BYTES_PER_S = 5e6
"""How fast the tables are read, which foretells the cost of the charts."""
HEARTBEAT_S = 15.0
"""The file is touched this often, so that an open page can tell a long round from a killed run."""


class LiveReport(Watcher):
    """Passes everything on to `watch`, and updates the page when a round ends and it is due.

    The line that says how far the run has come is cheap, and the charts are not, so each has a
    pace of its own.
    """

    def __init__(self, folder: RunFolder, watch: Watcher) -> None:
        self._folder = folder
        self._watch = watch
        self._drawn: Page | None = None
        self._worked_s = self._drawn_at = self._drawing_s = self._next_update = 0.0
        self._since = time.perf_counter()

    def begin(self, rounds: int, done: int) -> None:
        """Write the first page, which has no charts."""
        self.update()
        self._watch.begin(rounds, done)
        self._since = time.perf_counter()

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        """Update the page, if the run has worked for long enough since the last time."""
        self._worked_s += time.perf_counter() - self._since
        if self._worked_s >= self._next_update:
            self._draw_if_due()
            self.update()
        self._watch.round(number, train_loss, score)
        self._since = time.perf_counter()

    def note(self, text: str) -> None:
        """Pass a note on."""
        self._watch.note(text)

    def update(self) -> None:
        """Write where the run stands now, above the charts as they were last drawn."""
        took = self._timed(self._write)
        # A long run is updated less often, so that it does not write gigabytes in a day.
        pause = max(SOONEST_S, WORK_PER_UPDATE * took, min(self._worked_s / 100, 60))
        self._next_update = self._worked_s + pause

    def _write(self) -> None:
        page = bare_page(self._folder.path)
        if drawn := self._drawn:
            page = replace(drawn, progress=page.progress, resume=page.resume, live=page.live)
        self._folder.write_text("report.html", render(page))

    def _draw_if_due(self) -> None:
        def draw() -> None:
            self._drawn = run_page(self._folder.path)

        cost = max(self._drawing_s, sum(self._folder.lengths().values()) / TABLE_BYTES_PER_S)
        if self._worked_s - self._drawn_at >= WORK_PER_UPDATE * cost:
            self._drawn_at = self._worked_s
            self._drawing_s = self._timed(draw)

    def _timed(self, work: Callable[[], None]) -> float:
        began = time.perf_counter()
        # A page is not worth a run. The last report is made the same way, and tells of a failure.
        with suppress(Exception):
            work()
        return time.perf_counter() - began


@contextmanager
def heartbeat(page: Path) -> Iterator[None]:
    """Keep the page's time of modification current for as long as the block lasts."""
    over = threading.Event()

    def beat() -> None:
        while not over.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(page)

    thread = threading.Thread(target=beat, name="fedcl-report", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
