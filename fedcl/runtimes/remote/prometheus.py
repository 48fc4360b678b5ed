"""A run's status as Prometheus metrics, for `fedcl serve --metrics`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedcl.core.errors import InputError
from fedcl.results.status import read_status
from fedcl.runtimes.remote.transport.channel import split_address


class StatusCollector(Collector):
    """Reads the run folder at each scrape, so the metrics always agree with `fedcl status`."""

    def __init__(self, run: Path) -> None:
        self.run = run

    def collect(self) -> Iterator[Metric]:
        """The run's metrics. There are none until its folder has been written."""
        try:
            status = read_status(self.run)
        except InputError:
            return
        yield GaugeMetricFamily("fedcl_round", "The rounds that are over.", status["round"])
        if status["rounds"] is not None:
            yield GaugeMetricFamily(
                "fedcl_rounds", "The rounds that the run has.", status["rounds"]
            )
        waiting = status["state"] == "waiting"
        yield GaugeMetricFamily("fedcl_waiting", "1 while too few sites are there.", waiting)
        for way in ("up", "down"):
            text = f"The bytes of training payloads sent {way}."
            yield CounterMetricFamily(f"fedcl_{way}_bytes", text, status[f"{way}_bytes"])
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
