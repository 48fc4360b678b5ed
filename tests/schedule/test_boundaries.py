from types import SimpleNamespace

import numpy as np
import pytest

from fedcl.core.errors import InputError
from fedcl.schedule import Timeline
from fedcl.schedule.boundaries import Boundaries, Drawn, Listed


def roster(*tasks):
    sizes = np.ones((len(tasks), max(tasks)), dtype=np.int64)
    return SimpleNamespace(names=range(len(tasks)), orders=[range(n) for n in tasks], sizes=sizes)


def test_tasks_begun_and_finished_by_clients_with_two_tasks_and_one():
    timeline = Timeline(Boundaries(), (2, 1), roster(2, 1), 0)
    clocks = [np.array([clock, clock]) for clock in range(5)]
    assert [timeline.finished(c).tolist() for c in clocks] == [
        [0, 0],
        [0, 0],
        [1, 1],
        [2, 1],
        [2, 1],
    ]
    assert [timeline.begun(c).tolist() for c in clocks] == [[0, 0], [1, 1], [1, 1], [2, 1], [2, 1]]


def drawn(rounds, seed=0, tasks=3, **options):
    timeline = Timeline(Drawn(**options), rounds, roster(*[tasks] * 500), seed)
    return np.diff(timeline.ends, prepend=0)


def test_drawn_tasks_last_from_seven_to_thirteen_tenths():
    lengths = drawn(10)
    assert set(lengths.flat) == set(range(7, 14))
    assert lengths.mean() == pytest.approx(10, abs=0.2)
    assert (lengths != drawn(10, seed=1)).any()
    assert (lengths[:, :2] == drawn(10, tasks=2)).all()


def test_a_drawn_task_lasts_a_round_at_least():
    assert drawn(1, spread=0.9).min() == 1


@pytest.mark.parametrize(
    ("boundaries", "rounds", "message"),
    [
        (Boundaries(), (1, 2, 3), "lists 3 numbers for 2 tasks"),
        (Listed(rounds=[[1, 1]]), 1, "has 1 lists for 2 clients"),
        (Listed(rounds=[[1, 1], [1, 1]]), 1, "client 1 has 1 tasks, not 2"),
    ],
)
def test_lists_of_the_wrong_length_are_refused(boundaries, rounds, message):
    with pytest.raises(InputError, match=message):
        Timeline(boundaries, rounds, roster(2, 1), 0)
