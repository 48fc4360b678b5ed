"""The reports in a real browser."""

import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fedcl.report import write_report
from tests.report.chromium import CHROMIUM, QUIET, needs_chromium
from tests.report.folders import HOSTILE, Report, crowd, hostile

FLAGS = [
    "--headless",
    *QUIET,
    "--enable-logging=stderr",
    "--virtual-time-budget=20000",
    "--dump-dom",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]

pytestmark = [pytest.mark.slow, needs_chromium]


def browse(page, scratch):
    """The page once its scripts have run, its console's lines, and the addresses it asked for."""
    log = scratch / "network.json"
    places = [f"--user-data-dir={scratch / 'profile'}", f"--log-net-log={log}"]
    done = subprocess.run(
        [CHROMIUM, *FLAGS, *places, page.as_uri()],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=True,
        timeout=180,
    )
    events = [event.get("params", {}) for event in json.loads(log.read_bytes())["events"]]
    # The browser's own requests have no origin.
    asked = {e["url"] for e in events if e.get("initiator", "not an origin") != "not an origin"}
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return Report(done.stdout), console, asked


def marks(page):
    """How many shapes each chart drew for its data, not counting axes and legends."""
    drawn, chart, inside = dict.fromkeys(page.specs, 0), None, False
    for tag, attributes in page.elements:
        if "data-spec" in attributes:
            chart = attributes["id"]
        elif tag == "g":
            inside = "role-mark" in attributes.get("class", "")
        elif tag == "path" and inside and attributes.get("d"):
            assert "NaN" not in attributes["d"], chart
            drawn[chart] += 1
    return drawn


@pytest.mark.parametrize(
    ("kind", "charts"),
    [
        ("run", {"scores", "matrix", "attention", "samples", "timeline", "bytes", "compass"}),
        ("comparison", {"score", "differences", "curves", "pareto-bytes", "pareto-time"}),
        ("hostile", {"holdings", "order", "outcomes", "score-bytes", "score-time"}),
        ("crowd", {"clients", "sizes", "timeline"}),
    ],
)
def test_every_chart_is_drawn_with_no_error_and_no_request(kind, charts, request, tmp_path):
    folder = {
        "run": lambda: request.getfixturevalue("made_run").path,
        "comparison": lambda: request.getfixturevalue("comparison"),
        "hostile": lambda: hostile(tmp_path / "run"),
        "crowd": lambda: crowd(tmp_path / "run", 10_000, 1),
    }[kind]()
    page, console, asked = browse(write_report(folder), tmp_path)
    assert (console, asked) == ([], set())
    drawn = marks(page)
    assert charts <= drawn.keys()
    assert all(drawn.values()), drawn
    assert "img" not in dict(page.elements)
    if kind == "hostile":
        assert set(HOSTILE) <= set(page.text)


def test_the_browser_would_notice(tmp_path):
    page = write_report(hostile(tmp_path / "run"))
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.png"
        html = re.sub("<meta http-equiv[^>]*>", "", page.read_text(encoding="utf-8"), count=1)
        html = html.replace("data-spec='", "data-spec='{}' data-lost='", 1)
        page.write_text(html.replace("<main>", f'<img src="{address}"><main>'), encoding="utf-8")
        try:
            seen, console, asked = browse(page, tmp_path)
        finally:
            server.shutdown()
    assert asked == {address}
    assert console
    assert marks(seen)["scores"] == 0
