"""A few months of `python -m benchmarks.soak`, which makes its own checks."""

import pytest

from benchmarks.soak import Months, soak

pytestmark = pytest.mark.slow


def test_a_spoiled_month_harms_no_live_model_and_no_row_is_lost(processes):
    plan = [Months.export_weeks_late, Months.swap_labels, Months.kill_the_server, Months.ordinary]
    audit = soak(processes, plan, private=False, seed=0)
    assert len(audit.held_back[3]) == 4
    assert (processes.folder / "site-east" / "report.html").is_file()


def test_private_sites_follow_the_calendar_with_secure_sums(processes):
    plan = [Months.add_a_site, Months.kill_a_site]
    audit = soak(processes, plan, private=True, seed=0)
    assert [len(series) for series in audit.accuracies.values()] == [3, 3, 3, 3, 2]
    for audit_log in processes.folder.glob("site-*/audit.jsonl"):
        assert "judgement" not in audit_log.read_text()
