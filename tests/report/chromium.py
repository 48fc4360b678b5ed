"""Opens reports in the machine's Chromium, which is kept off the network."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@contextmanager
def browser():
    """Yields a function that opens a folder's report, and returns the page once it is drawn."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)

        def show(folder, width=1280, theme="light"):
            page = chromium.new_page(viewport={"width": width, "height": 900}, color_scheme=theme)
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", problems.append)
            page.goto((folder / "report.html").absolute().as_uri())
            page.wait_for_selector("body[data-drawn]")
            return page

        yield show
    assert not problems, problems


def smallest_text(page):
    """The height in pixels, as shown, of the smallest letters in any chart."""
    size = "text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(...scale(text))"
    scale = "const scale = text => [text.getScreenCTM().a, text.getScreenCTM().b];"
    sizes = f"texts => {{ {scale} return texts.map({size}); }}"
    return min(page.locator("svg.marks text").evaluate_all(sizes))


def labels(page, chart):
    """The texts on a chart's axes and in its legends."""
    texts = page.locator(f"#{chart} :is(.role-axis-label, .role-legend-label) text")
    return texts.all_text_contents()
