"""A private site's exports, month after month. Each task has its own budget, so no row may be
trained in two of them, and no row may decide what becomes of another.

The tests know who is behind each row, and fedcl does not: `person` is no column of the scenario,
unless it is named as the id. Each version of a row has a `mark` that no other has.
"""

from collections import Counter
from datetime import date

import numpy as np
import pandas as pd
import pytest

from fedcl.data.own import sites
from fedcl.data.placements import Placements, beside
from fedcl.scenario.resolved import load_streams
from fedcl.sites.periods import agree

PUBLIC = {
    "rows": 10,
    "labels": ["ok", "worn"],
    "calendar": {"first": "2026-01"},
    "ranges": {"mark": [0, 1e4], "flow": [0, 1e4]},
}
PRIVATE = {"privacy": {"unit": "example", "epsilon": 3}}
by_id = pytest.mark.parametrize("id_column", [None, pytest.param("person", marks=pytest.mark.slow)])


def visits(month, people):
    people = np.array(people)
    return pd.DataFrame(
        {
            "site": "east",
            "date": f"2026-{month:02}",
            "person": people,
            "mark": people + 0.5,
            "flow": people * 3.0,
            "state": np.array(["ok", "worn"])[people % 2],
        }
    )


JANUARY = visits(1, range(100, 110))
FEBRUARY = visits(2, range(200, 210))
MARCH = visits(3, range(300, 310))
LATE = visits(1, range(150, 153))


def rewritten(rows):
    return rows.assign(mark=rows.mark + 1000, flow=rows.flow + 1)


def dated(rows, month):
    return rows.assign(date=f"2026-{month:02}")


HISTORIES = {
    "a date moves to the new month": [
        [JANUARY],
        [JANUARY[3:], dated(JANUARY[:3], 2), FEBRUARY],
    ],
    "a date moves to a month that is yet to open": [
        [JANUARY],
        [JANUARY[3:], dated(JANUARY[:3], 3), FEBRUARY],
        [JANUARY[3:], dated(JANUARY[:3], 3), FEBRUARY, MARCH],
    ],
    "a date moves back": [
        [JANUARY],
        [JANUARY, FEBRUARY],
        [JANUARY, dated(FEBRUARY[:4], 1), FEBRUARY[4:], MARCH],
    ],
    "rows are rewritten and added": [
        [JANUARY],
        [LATE, rewritten(JANUARY), FEBRUARY],
    ],
    "rows are rewritten, and later redated": [
        [JANUARY],
        [rewritten(JANUARY), FEBRUARY],
        [dated(rewritten(JANUARY), 3), FEBRUARY, MARCH],
    ],
    "rows go, others come, and the first return rewritten": [
        [JANUARY],
        [JANUARY[3:], LATE, FEBRUARY],
        [JANUARY[3:], LATE, rewritten(JANUARY[:3]), FEBRUARY, MARCH],
    ],
    "a missed month is learned with the next, and then rewritten": [
        None,
        [JANUARY, FEBRUARY],
        [LATE, rewritten(JANUARY), FEBRUARY, MARCH],
    ],
}


@pytest.fixture
def live(scenario_of):
    """For each month, the people in its task when it is paid for, and those who are held out.

    An export of None stands for a month that the site misses.
    """

    def live(exports, id_column=None, without=()):
        public = PUBLIC | ({"id": id_column} if id_column else {})
        memory = Placements()
        agreed = None
        months = []
        for task, frames in enumerate(exports):
            rows = pd.concat(frames or [JANUARY])
            rows = rows[~rows.person.isin(without)]
            scenario = scenario_of(rows, sections=PRIVATE, public=public)
            summary = {"east": sites.summarise(scenario.data, 0, "east")}
            agreed = agree(scenario, summary, agreed, now=date(2026, task + 2, 20)).agreement
            if frames is None:
                continue
            streams = load_streams(scenario, beside(agreed, {"east": memory}), "east")
            memory = streams.placements["east"].with_trained([f"2026-{task + 1:02}"])
            people = dict(zip(rows.mark, rows.person, strict=True))
            sides = [streams.shares(task, side).rows for side in ("train", "test")]
            months.append([sorted(map(people.get, streams.stored(side)[:, 0])) for side in sides])
        return months

    return live


def payments(months):
    return Counter(person for train, _ in months for person in train)


def seen(months):
    return {person for month in months for side in month for person in side}


@by_id
@pytest.mark.parametrize("history", HISTORIES)
def test_no_row_is_paid_for_twice_and_each_month_is_learned(history, id_column, live):
    exports = HISTORIES[history]
    months = live(exports, id_column)
    assert max(payments(months).values()) == 1
    everyone = set(pd.concat(exports[-1]).person)
    assert everyone - seen(months) == (set() if id_column else everyone & set(LATE.person))


@pytest.mark.slow
@by_id
@pytest.mark.parametrize("history", HISTORIES)
def test_no_row_decides_what_becomes_of_another(history, id_column, live):
    whole = live(HISTORIES[history], id_column)
    for person in (100, 105, 150):
        others = [[[p for p in side if p != person] for side in month] for month in whole]
        assert live(HISTORIES[history], id_column, without=[person]) == others


@pytest.mark.parametrize("first", [[JANUARY[:1]], None], ids=["paid", "missed"])
def test_one_punctual_row_does_not_decide_whether_the_late_ones_are_learned(first, live):
    exports = [first, [JANUARY[:1]], [JANUARY, MARCH]]
    assert seen(live(exports)) - {100} == seen(live(exports, without=[100])) == set(MARCH.person)


def test_the_log_names_the_rows_that_are_left_unlearned(live, caplog):
    live([[JANUARY], [JANUARY[2:], LATE, dated(JANUARY[:2], 2), FEBRUARY]])
    assert "row 10 is new or changed in period 2026-01" in caplog.text
    assert "(3 such rows). Name data.public.id" in caplog.text
    assert "row 13 is taken for a row that was paid for" in caplog.text


def test_an_id_settles_a_row_whose_date_and_values_all_change_and_one_that_is_repeated(live):
    moved = dated(rewritten(JANUARY[:5]), 2)
    exports = [[JANUARY], [JANUARY[5:], JANUARY[5:], moved, FEBRUARY]]
    assert max(payments(live(exports, "person")).values()) == 1
    assert max(payments(live(exports)).values()) == 2, "the limit that the manual states"


def test_rows_that_equal_those_of_an_earlier_month_are_learned(live):
    twins = dated(JANUARY, 2)
    assert seen(live([[JANUARY], [JANUARY, twins]])[1:]) == set(JANUARY.person)
