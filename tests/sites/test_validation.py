"""What sites send of their final scores, and what becomes of those that send nothing."""

from dataclasses import replace

import pytest

from fedcl.cli.run import show_summary
from fedcl.core.errors import InputError
from fedcl.report import write_report
from tests.report.folders import Report
from tests.server.interruptions import crash
from tests.sites.rig import LONG_S, finish, in_round, small, tamper

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("every", ["task", "end"])
def test_sites_that_die_in_the_last_task_are_left_out_and_named(every, federation, capsys):
    scenario = small(schedule__quorum=1, evaluation__every=every)
    for client in (1, 2):
        federation.join(tamper(federation.site(scenario, client), in_round(4, crash)))
    alive = federation.join_all(scenario, [0])
    result = finish(federation.serve(scenario, timeout_s=0.5), *alive)
    summary, last = result.summary, result.evaluations.query("round == 4")
    assert set(last.client) == {"0"}
    assert (summary["scored"]["clients"], summary["scored"]["missing"]) == (1, ["1", "2"])
    assert result.metrics["final"] == pytest.approx(last.score.mean())
    assert list(summary["tasks"].values()) == last.score.tolist()
    assert result.table("confusion")["rows"].sum() == last.examples.sum()
    assert result.rounds["score"].isna().tolist()[-1]

    sentence = "The figures leave out clients 1, 2, which were not scored after round 4."
    show_summary("run", summary, result.path)
    report = Report(write_report(result.path))
    assert sentence in summary["notes"] and sentence in federation.log.notes
    assert sentence in capsys.readouterr().out and sentence in report.text
    assert "Worst client" not in report.text


@pytest.mark.parametrize("method", ["fedavg", "local"])
def test_a_site_sends_its_confusion_counts_once_at_the_end(method, federation, matches_simulation):
    scenario, sent = small(method=method), []

    def listen(asked, answer):
        if answer.header.kind == "score_reply":
            sent.append(answer.header.counts)
        return answer

    sites = [federation.join(tamper(federation.site(scenario, 0), listen))]
    finish(federation.serve(scenario), *sites, *federation.join_all(scenario, [1, 2]))
    assert [len(all_counts) for all_counts in sent] == [0, 0, 2]  # and its histograms
    assert bool(sent[-1][0].shares) == (method == "fedavg")
    matches_simulation(scenario)


SPOILT = {
    "final counts once for each model": lambda counts: (),
    "unknown label": lambda counts: (replace(counts, confusion=((10, 0, 1),)),),
    "does not fit its scores": lambda counts: (replace(counts, confusion=counts.confusion * 2),),
    "shares are impossible": lambda counts: (replace(counts, own_baselines=float("nan")),),
}

SPOILT_HISTOGRAMS = {
    "do not have the shape": {"shape": (1 << 40,)},
    "do not fit their shape": {"places": (-1,), "values": (1.0,)},
    "statistics are impossible": {"places": (0,), "values": (-1.0,)},
}


@pytest.mark.parametrize("reason", [*SPOILT, *SPOILT_HISTOGRAMS])
def test_confusion_counts_that_cannot_be_true_turn_the_site_away(reason, federation):
    def spoil(asked, answer):
        if not getattr(answer.header, "counts", None):
            return answer
        confusion, histograms = answer.header.counts
        all_counts = *SPOILT.get(reason, lambda counts: (counts,))(confusion), histograms
        if reason in SPOILT_HISTOGRAMS:
            all_counts = confusion, replace(histograms, **SPOILT_HISTOGRAMS[reason])
        return replace(answer, header=answer.header.model_copy(update={"counts": all_counts}))

    scenario = small(tasks__count=1)
    bad = federation.join(tamper(federation.site(scenario, 1), spoil))
    result = finish(federation.serve(scenario), *federation.join_all(scenario, [0, 2]))
    with pytest.raises(InputError, match=reason):
        bad.result(LONG_S)
    assert result.summary["scored"]["missing"] == ["1"]
