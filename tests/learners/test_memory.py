"""What a client keeps of its tasks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from fedcl.learners.shared.memory import Memory, herd, reservoir
from tests.training.rig import Federation, counted, play


def kept(rows, learner, **sections):
    chosen = counted(rows, [list(range(len(rows)))], learner=learner, **sections)
    chosen["tasks"]["setting"], chosen["schedule"]["rounds_per_task"] = "class", 1
    run = play(chosen)
    return run, run.state(0).methods[1]["memory"]


def test_herding_follows_the_mean_and_takes_no_row_twice():
    # The mean is 4. The nearest is 3; then (3 + 6) / 2, (9 + 1) / 3, (10 + 10) / 4, and 0 is left.
    points = torch.tensor([[0.0], [1.0], [3.0], [6.0], [10.0]])
    assert herd(points, 5).tolist() == [2, 3, 1, 4, 0]


@pytest.mark.parametrize("kind", ["replay", "icarl"])
def test_classes_share_the_room_and_a_small_one_leaves_its_share_to_the_others(kind):
    _, memory = kept([40, 4, 40], {"kind": kind, "size": 24})
    assert memory["y"].bincount().tolist() == [5, 5, 2, 2, 5, 5]
    assert memory["position"].tolist() == (memory["y"] // 2).tolist()


def test_a_reservoir_holds_each_row_equally_often():
    run = Federation(counted([30, 10, 20], [[0, 1, 2]]))
    client = ClientRound(run.context, 0, ClientState()).view(1)
    everything = torch.cat([run.data(0, position)[0] for position in range(3)])[:, 0]
    times = np.zeros(60)
    for trial in range(300):
        own = client
        for position in range(3):
            own = replace(own, position=position, round=trial)
            own = reservoir(own, 15).store(own)
        held = torch.isin(everything, Memory.kept(own).x[:, 0])
        assert held.sum() == 15
        times += held.numpy()
    # Each is Binomial(300, 1/4): 75, with a standard deviation of 7.5.
    assert abs(times - 75).max() < 30
    assert [part.mean() for part in np.split(times, [30, 40])] == pytest.approx([75] * 3, abs=6)


@pytest.mark.parametrize("kind", ["replay", "icarl", "gem"])
def test_with_room_for_all_it_holds_the_training_rows_and_no_test_row(kind):
    run, memory = kept([12, 8], kind)
    trained = torch.cat([run.data(0, position)[0] for position in range(2)])
    assert len(trained) == 20
    assert sorted(memory["x"].tolist()) == sorted(trained.tolist())
