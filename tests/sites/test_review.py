"""A site's folder answers what its committee asks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.metrics.drift import Profile, drift
from fedcl.results.site import read_review, read_site_status
from fedcl.sites.client import alone
from fedcl.sites.client.drift import find_drifts
from fedcl.sites.client.review import review
from tests.report.chromium import browser, needs_chromium, smallest_text
from tests.sites.clinics import EPSILON, LoneSite
from tests.sites.ward import Ward, month_of, rule

HOSTILE = "<script>alert(1)</script>"
STORED = Path(__file__).parents[1] / "promises"


def reviewed(ward, weights):
    ward.offer(weights)
    review(ward.state, ward.context, 0, ward.notes.append)
    return read_review(ward.state)


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """A guess, a sound model, a reversed one, and then three months with a faulty column."""
    ward = Ward(tmp_path_factory.mktemp("year"), {"label": "state", "features": ["pulse", HOSTILE]})
    ward.settings["data"]["scale"] = "accept"
    ward.settings["training"] = {"lr": 1.0}
    ward.reviews = []
    for number, factor, slope in [(1, 1, 0), (2, 1, 1), (3, 15, -1), (4, 1e-3, 2), (5, np.nan, 3)]:
        month = month_of(number)
        ward.add(month.assign(**{HOSTILE: month["weight"] * factor}))
        ward.reviews.append(reviewed(ward, rule(slope)))
    return ward


def test_the_model_is_compared_with_one_from_the_sites_rows_alone(year):
    guess, sound = (made.alone for made in year.reviews[:2])
    assert (guess.finding, guess.alone) == ("worse", 1)
    assert guess.in_use == pytest.approx(0.5, abs=0.1)
    assert (sound.finding, sound.in_use, sound.rows) == ("alike", 1, 80)


def test_each_drift_is_named_once_in_the_log(year):
    changes = {drift.period: drift.change for drift in year.reviews[-1].drifts}
    assert changes == {
        "m003": "is about 15 times larger than usual",
        "m004": "is about 1,000 times smaller than usual",
        "m005": "is empty",
    }
    assert sum(f"the column '{HOSTILE}'" in note for note in year.notes) == 3


@pytest.mark.parametrize(
    "values",
    [
        lambda draw: draw.normal(size=30),
        lambda draw: draw.lognormal(0, 1, 60),
        lambda draw: 1.0 * (draw.random(60) < 0.1),
        lambda draw: np.where(draw.random(60) < 0.3, np.nan, draw.poisson(2, 60)),
    ],
)
def test_a_column_that_stays_as_it_is_has_not_drifted(values):
    draw = np.random.default_rng(0)
    profiles = [Profile.of(values(draw)) for _ in range(48)]
    assert {drift(now, profiles[:at]) for at, now in enumerate(profiles)} == {None}


def test_late_rows_do_not_hide_a_drift(tmp_path):
    ward = Ward(tmp_path).add(month_of(1))
    late = month_of(7, rows=600).assign(month="m001")
    ward.add(pd.concat([late, month_of(2).assign(weight=np.nan)]))
    [found] = find_drifts(ward.context.streams, ward.context.resolved.scenario.data, 0, 2)
    assert (found.period, found.column, found.change) == ("m002", "weight", "is empty")


def test_a_shift_is_a_drift():
    draw = np.random.default_rng(0)
    celsius, fahrenheit = draw.normal(37, 0.5, 99), draw.normal(98.6, 0.9, 99)
    assert drift(Profile.of(fahrenheit), [Profile.of(celsius)]).startswith("lies around 98.")


@pytest.mark.slow
def test_a_later_period_takes_no_more_steps(tmp_path, monkeypatch):
    trained = []
    train = alone.ClientExecutor.train

    def counted(executor, jobs):
        done = train(executor, jobs)
        trained[-1] += done[0][0].trained
        return done

    monkeypatch.setattr(alone.ClientExecutor, "train", counted)
    ward = Ward(tmp_path)
    for months in ([1], range(2, 20), [20], []):
        trained.append(0)
        reviewed(ward.add(*map(month_of, months)), rule())
    one_period = 2 * 160
    assert trained == [one_period, alone.MOST_PERIODS * one_period, one_period, 0]


@pytest.mark.slow
def test_the_folder_opens_as_a_run_does(year, capsys):
    result = fedcl.load_run(year.state)
    assert result.model().version == result.summary["version"]
    assert result.metrics["pooled"] == 1
    torch.testing.assert_close(result.weights(), rule(3))
    assert main(["status", str(year.state)]) == 0
    printed = capsys.readouterr().out
    assert f"Model in use: {result.model().version}" in printed
    assert "is empty" in printed


def test_the_page_keeps_text_as_text(year):
    page = (year.state / "report.html").read_text()
    assert "Held back" in page
    assert "&lt;script&gt;alert(1)" in page
    assert HOSTILE not in page


@pytest.mark.slow
def test_a_private_site_sees_what_it_has_sent_and_spent(tmp_path):
    site = LoneSite(tmp_path)
    site.greet()
    uploads = site.train(round=1)
    status = read_site_status(site.state)
    assert status["messages"] == 2
    assert status["up_bytes"] > len(uploads)
    assert f"epsilon {status['privacy']['epsilon']:.3g} of" in site.notes[-1]
    assert status["privacy"]["left"] == pytest.approx(EPSILON - status["privacy"]["epsilon"])


@pytest.mark.slow
def test_a_site_that_holds_no_rows_out_is_guarded_and_reviewed(tmp_path):
    ward = Ward(tmp_path).add(month_of(1))
    nothing = np.empty(0, np.int64)
    ward.context.streams = ward.context.streams.with_rows(0, 0, "test", nothing)
    made = reviewed(ward, rule())
    assert (made.alone.rows, made.alone.held_out) == (160 // 5, False)
    assert ward.offer(rule(-1)).held_back
    assert "160 training rows" in ward.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder",
    ["stored-1b508e7/finished-site", "stored-6aaa6ce/private/north", "format-2/private/east"],
)
def test_a_stored_folder_opens_and_is_left_as_it_is(folder, capsys):
    def contents():
        return {path: path.read_bytes() for path in (STORED / folder).rglob("*") if path.is_file()}

    before = contents()
    assert main(["status", str(STORED / folder), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert bool(status["version"]) == ("finished" in folder)
    assert bool(status["privacy"]) == ("private" in folder)
    assert fedcl.report.read_page(STORED / folder).title == status["site"]
    assert contents() == before


@pytest.mark.slow
@needs_chromium
def test_the_page_is_drawn_on_a_phone(year):
    with browser() as show:
        page = show(year.state, width=390)
        assert page.locator("svg.marks").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert smallest_text(page) >= 8
