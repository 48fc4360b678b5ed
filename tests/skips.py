"""With FEDCL_STRICT_SKIPS set, as in `.ci/run`, a skip fails unless its reason is listed here."""

import os

import pytest

LACKS = (
    "there is no CUDA device",
    "the stand-in is for a torch without CUDA",
    "network namespaces are not allowed here",
)
"""What a machine may lack and no script can install. A skip's reason begins with one of these."""
DATA = "FEDCL_DATA"
"""The real data sets are not in the repository. Their tests may skip only if this is not set."""


def fail_if_unlisted(report):
    if not (report.skipped and os.environ.get("FEDCL_STRICT_SKIPS")):
        return report
    if hasattr(report, "wasxfail"):
        reason = "it is expected to fail"
        del report.wasxfail
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    lacks_data = DATA in reason and DATA not in os.environ
    if not (reason.startswith(LACKS) or lacks_data):
        report.outcome = "failed"
        report.longrepr = f"skipped for a reason that tests/skips.py does not list: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unlisted((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_unlisted((yield))
