"""A run's status as Prometheus metrics, for `fedcl serve --metrics`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedcl.core.errors import InputError
from fedcl.results.status import RunStatus, read_status
from fedcl.sites.transport.channel import split_address

_WAYS = ("up", "down")


class StatusCollector(Collector):
    """Reads the run folder at each scrape.

    The run's totals of bytes fall when rounds are taken back. Prometheus would take that for a
    restart from zero, so the counters start at zero with the process and add only the increases.
    """

    def __init__(self, run: Path) -> None:
        self.run = run
        self._lock = threading.Lock()
        self._counted = dict.fromkeys(_WAYS, 0)
        self._last_totals = dict.fromkeys(_WAYS, 0)
        with suppress(InputError):  # A new run has no folder yet.
            status = read_status(run)
            self._last_totals = {way: status[f"{way}_bytes"] for way in _WAYS}

    def _read(self) -> tuple[RunStatus, dict[str, int]]:
        """The status, and the bytes that were sent each way since this process started."""
        with self._lock:  # Of two scrapes at once, the older status must not come last.
            status = read_status(self.run)
            for way in _WAYS:
                total = status[f"{way}_bytes"]
                self._counted[way] += max(0, total - self._last_totals[way])
                self._last_totals[way] = total
            return status, dict(self._counted)

    def collect(self) -> Iterator[Metric]:
        """The run's metrics. There are none until its folder has been written."""
        try:
            status, counted = self._read()
        except InputError:
            return
        yield GaugeMetricFamily("fedcl_round", "The rounds that are over.", status["round"])
        if status["rounds"] is not None:
            yield GaugeMetricFamily(
                "fedcl_rounds", "The rounds that the run has.", status["rounds"]
            )
        waiting = status["state"] == "waiting"
        yield GaugeMetricFamily("fedcl_waiting", "1 while too few sites are there.", waiting)
        for way, count in counted.items():
            text = f"The bytes of training payloads sent {way} since the server started."
            yield CounterMetricFamily(f"fedcl_{way}_bytes", text, count)
        there = GaugeMetricFamily("fedcl_site_up", "1 if the site takes part.", labels=["site"])
        heard = GaugeMetricFamily(
            "fedcl_site_last_contact_timestamp_seconds", "Its last message.", labels=["site"]
        )
        for name, site in status["sites"].items():
            if site["state"] != "retired":
                there.add_metric([name], site["state"] in ("connected", "working"))
                if site["last_contact"]:
                    heard.add_metric(
                        [name], datetime.fromisoformat(site["last_contact"]).timestamp()
                    )
        yield from (there, heard)


@contextmanager
def exported(run: Path, address: str) -> Iterator[None]:
    """Offer the metrics of the run in this folder over HTTP, for as long as the block lasts."""
    host, port = split_address(address, "--metrics")
    registry = CollectorRegistry()
    registry.register(StatusCollector(run))
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise InputError(f"--metrics: cannot listen on {address}: {error.strerror}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
