"""The server's side of the gate: what becomes of a period whose model the sites hold back."""

from dataclasses import replace

import pytest
import torch

from fedcl.inference.in_use import read_verdicts
from fedcl.scenario import dump_scenario
from fedcl.server import rollback
from fedcl.sites.protocol import Judgement, pack_weights
from fedcl.sites.server import delivery
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.setbacks import Setback, is_repeat, rows_to_set_aside
from tests.server.interruptions import Crash
from tests.sites.hospitals import Hospitals, visits
from tests.sites.months import NAMES, swapped
from tests.sites.rig import LONG_S, round_of, tamper
from tests.sites.test_flower import Nodes

EAGER = {"training.batch_size": 16}


def agreement(*months, **digests):
    """Each site's digest of a month is that month's number, unless it is given."""
    return {
        "clients": ["a", "b", "c"],
        "tasks": [{"name": str(month)} for month in months],
        "digests": {
            site: {str(month): digests.get(f"{site}{month}", month) for month in months}
            for site in "abc"
        },
    }


def verdict(held_back=True, unlike=()):
    in_use = "v1-a" if held_back else "v2-b"
    return Judgement(version="v2-b", in_use=in_use, compared=True, unlike=unlike)


def setback(*months, **verdicts):
    verdicts = dict.fromkeys("abc", verdict()) | verdicts
    return Setback.of(agreement(*months), agreement(1), "settings", verdicts)


def test_rows_are_tried_twice_before_the_suspects_go_and_three_times_before_all_go():
    february = setback(1, 2, a=verdict(unlike=("2",)))
    march = setback(1, 2, 3, a=verdict(unlike=("2",)))
    assert rows_to_set_aside([february]) == rows_to_set_aside([february, february]) == {}
    assert rows_to_set_aside([february, march]) == {"a": {"2": 2}}
    april = setback(1, 2, 3, 4)
    assert rows_to_set_aside([february, march, april]) == {site: {"2": 2} for site in "abc"}


def test_without_unusual_rows_the_site_that_the_model_suits_is_suspected():
    assert setback(1, 2, b=verdict(held_back=False)).suspects == {"b": {"2": 2}}


def test_a_try_is_repeated_only_with_other_rows_or_settings_or_without_the_suspects():
    february = setback(1, 2, a=verdict(unlike=("2",)))
    march = setback(1, 2, 3)

    def repeats(setbacks, now, settings="settings"):
        return is_repeat(setbacks, now, agreement(1), settings)

    assert repeats([february], agreement(1, 2))
    assert not repeats([], agreement(1, 2))
    assert not repeats([february], agreement(1, 2, a2=99))
    assert not repeats([february], agreement(1, 2, 3))
    assert not repeats([february], agreement(1, 2), "a lower rate")
    assert not repeats([february, march], agreement(1, 2, 3))
    assert repeats([february, march, march], agreement(1, 2, 3))


def many(rows):
    """Ten months' worth of other patients, dated as `rows` are."""
    others = [row for n in range(10) for row in visits(f"{rows[0][0]}/{n}", 1)]
    return [[rows[0][0], *row[1:]] for row in others]


def spoil_february(months):
    months.export(2, "east", edit=lambda rows: swapped(many(rows)))
    months.export(2, "north", "south")


def until_held_back(months):
    months.until(lambda: Handover.read(months.out).setbacks and months.state == "waiting for rows")


def live_model(months, name):
    return (months.folder / f"site-{name}" / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_month_that_is_held_back_is_taken_back_and_tried_again_once_it_is_corrected(months):
    months.settings = EAGER
    months.begin()
    january = live_model(months, "north")
    spoil_february(months)
    until_held_back(months)
    assert months.periods == ["2026-01"]
    assert all(live_model(months, name) == january for name in NAMES)
    assert {event["client"] for event in months.events("held_back")} == {"", *NAMES}

    months.export(2, "east", edit=many)
    months.until_trained("2026-02")
    assert len(months.events("extended")) == 2
    assert not Handover.read(months.out).setbacks
    months.assert_same_weights(months.folder / "site-north")


@pytest.mark.slow
def test_the_next_month_starts_from_the_old_model_and_states_and_learns_both_months(months):
    def reverse(asked, answer):
        if round_of(asked) != 4 or months.events("held_back"):
            return answer
        weights = answer.weights(torch.device("cpu"))
        return replace(answer, parts=pack_weights({name: -4 * t for name, t in weights.items()}))

    months.settings = EAGER | {"training.momentum": 0.5, "training.optimizer_state": "run"}
    months.begin()
    tamper(months.sites["east"], reverse)
    months.export(2)
    until_held_back(months)
    months.export(3)
    months.until_trained("2026-03")
    months.assert_same_weights(months.simulate())


@pytest.mark.slow
def test_rows_that_stay_faulty_are_set_aside_and_the_next_month_passes(months):
    months.settings = EAGER | {"learner": "cumulative"}
    months.begin()
    spoil_february(months)
    until_held_back(months)
    months.export(3, "east", edit=lambda rows: many(rows)[:180])
    months.export(3, "north", "south")
    months.until_trained("2026-03")
    [aside] = [e["detail"] for e in months.events("data_changed") if "set aside" in e["detail"]]
    assert "east in 2026-02" in aside
    assert months.periods == ["2026-01", "2026-02", "2026-03"]
    for name in NAMES:
        assert not read_verdicts(months.folder / f"site-{name}")[-1].held_back
    assert len(months.events("rolled_back")) == 2


@pytest.mark.slow
def test_a_site_that_comes_with_a_spoiled_month_gets_no_model_until_one_passes(months):
    months.settings = EAGER
    months.begin()
    months.export(2, "west")
    months.join("west")
    months.until_said("west", "Described")
    spoil_february(months)
    until_held_back(months)
    assert not (months.folder / "site-west" / "model.safetensors").exists()
    months.export(2, "east", edit=many)
    months.until_trained("2026-02")
    months.assert_same_weights(months.folder / "site-west")


@pytest.mark.slow
def test_with_secure_sums_each_site_guards_its_model_and_no_round_is_played_twice(months):
    months.settings = EAGER | {"secure_aggregation": True}
    months.begin()
    january = live_model(months, "north")
    spoil_february(months)
    months.until_trained("2026-02")
    assert live_model(months, "north") == january
    assert "north" in {event["client"] for event in months.events("held_back")}
    assert not months.events("rolled_back")


@pytest.mark.slow
def test_coded_downloads_go_on_after_a_month_is_taken_back(months):
    months.settings = EAGER | {"compression": {"bits": 4}, "model": {"kind": "mlp", "hidden": [64]}}
    months.begin()
    spoil_february(months)
    until_held_back(months)
    months.export(3, "east", edit=many)
    months.export(3, "north", "south")
    months.until_trained("2026-03")
    assert months.periods == ["2026-01", "2026-02", "2026-03"]
    assert not months.events("stopped")
    for name in NAMES:
        months.assert_same_weights(months.folder / f"site-{name}")


@pytest.mark.slow
def test_flowers_runtime_waits_for_a_quorum_and_holds_a_spoiled_month_back(months, caplog):
    def play(**run):
        for name in (*NAMES, "nowhere"):
            (months.folder / f"{name}.yaml").write_text(dump_scenario(months.scenario(name)))
        files = {name: str(months.folder / f"{name}.yaml") for name in (*NAMES, "nowhere")}
        nodes = [
            {"client": name, "scenario": files[name], "state": str(months.folder / f"site-{name}")}
            for name in NAMES
        ]
        Nodes(months.folder, *nodes, scenario=files["nowhere"], set="", **run).play()

    months.settings = EAGER
    months.export(1)
    play()
    january = live_model(months, "north")
    months.export(2, "east", edit=lambda rows: swapped(many(rows)))
    play(extend=True)
    assert not months.events("extended")
    months.export(2, "north", "south")
    play(extend=True)
    assert "Most sites have held the new model back" in caplog.text
    assert months.periods == ["2026-01"]
    assert all(live_model(months, name) == january for name in NAMES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "step"),
    [
        (delivery, "count_verdicts"),
        (delivery, "record_verdicts"),
        (rollback, "take_back"),
        (rollback, "clear"),
    ],
)
def test_a_server_that_dies_over_the_verdicts_still_takes_the_month_back(
    module, step, months, monkeypatch
):
    def die(*_):
        raise Crash

    months.settings = EAGER
    months.begin()
    with monkeypatch.context() as patch:
        patch.setattr(module, step, die)
        spoil_february(months)
        assert isinstance(months.server.exception(LONG_S), Crash)
    months.serve()
    until_held_back(months)
    assert months.periods == ["2026-01"]
    assert len(Handover.read(months.out).setbacks) == 1
    months.assert_same_weights(months.folder / "site-north")


@pytest.mark.slow
def test_the_commands_exit_3_and_the_next_extension_tries_the_month_again(processes):
    study = Hospitals(processes, "bcd")
    study.export(1)
    study.run()
    january = study.model()

    def spoil(rows):
        return rows[:60] + swapped(many(rows[60:]))

    study.export(2)
    study.export(2, "b", spoil)
    parties = [study.serve(extend=True), *study.join_all()]
    assert [party.wait() for party in parties] == [3] * 4
    assert study.model() == study.model("site-c") == january

    study.export(3)
    assert study.run(extend=True).summary["rounds"] == 9
    assert study.model() == study.model("site-c") != january
    assert (study.folder / "site-c" / "report.html").is_file()
