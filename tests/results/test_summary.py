import math

import pytest

from fedcl.results import RunFolder, summarise


@pytest.fixture
def folder(tmp_path):
    with RunFolder(tmp_path).claim() as claimed:
        yield claimed


def evaluate(folder, number, stage, scores, *, boundary=1, client=0, model="global", tasks="012"):
    rows = [
        (number, client, stage, boundary, j + 1, tasks[j], model, "test", s, 0 if s is None else 9)
        for j, s in enumerate(scores)
    ]
    folder.append("evaluations", rows)


def metrics(folder, score="accuracy"):
    return list(summarise(folder, score, "global")["metrics"].values())


def test_three_tasks_with_evaluations_between_the_boundaries(folder):
    evaluate(folder, 0, 0, [0.1, 0.1, 0.2])
    evaluate(folder, 1, 0, [0.99], boundary=0)
    evaluate(folder, 2, 1, [0.6, 0.3])
    evaluate(folder, 3, 1, [0.99, 0.99], boundary=0)
    evaluate(folder, 4, 2, [0.8, 0.9, 0.3])
    evaluate(folder, 6, 3, [0.5, 0.7, 0.9])
    summary = summarise(folder, "accuracy", "global")
    assert summary["metrics"] == pytest.approx(
        {
            "final": 0.7,
            "forgetting": 0.25,
            "backward_transfer": -0.15,
            "forward_transfer": ((0.3 - 0.1) + (0.3 - 0.2)) / 2,
        }
    )
    assert summary["tasks"] == {"0": 0.5, "1": 0.7, "2": 0.9}


def test_the_headline_is_the_last_score_and_says_what_was_scored(folder):
    for number, score in enumerate([0.5, 0.9, 0.7], 1):
        evaluate(folder, number, 0, [score], boundary=0)
        evaluate(folder, number, 0, [None], boundary=0, client=1)
        evaluate(folder, number, 0, [score / 2], boundary=0, model="local")
    summary = summarise(folder, "accuracy", "global")
    assert list(summary["metrics"].values()) == [0.7, None, None, None]
    assert summary["scored"] == {
        "model": "global",
        "split": "test",
        "clients": 1,
        "clients_without_rows": 1,
    }
    assert {name: m["final"] for name, m in summary["other_models"].items()} == {"local": 0.35}


def test_only_a_last_evaluation_gives_only_final(folder):
    evaluate(folder, 6, 3, [0.25, 0.5, 0.75])
    assert metrics(folder) == [0.5, None, None, None]


def test_the_next_task_is_not_begun(folder):
    evaluate(folder, 0, 0, [0.1, 0.1])
    assert metrics(folder) == [None] * 4
    evaluate(folder, 1, 1, [0.75, 0.25])
    assert metrics(folder) == [0.75, None, None, None]
    assert summarise(folder, "accuracy", "global")["tasks"] == {"0": 0.75}


def test_a_task_left_unfinished_counts_as_the_last(folder):
    evaluate(folder, 1, 1, [1.0])
    evaluate(folder, 2, 1, [0.75, 0.25], boundary=0)
    assert metrics(folder) == [0.5, 0.25, -0.25, None]


def test_clients_with_their_own_orders_lengths_and_finishing_rounds(folder):
    evaluate(folder, 1, 1, [1.0], tasks="21")
    evaluate(folder, 2, 2, [0.75, 1.0], tasks="21")
    # Client 1 crosses two boundaries in round 2, and is scored only after the second.
    evaluate(folder, 2, 2, [0.5, 0.5], client=1)
    evaluate(folder, 3, 3, [0.25, 0.5, 0.75], client=1)
    evaluate(folder, 3, 2, [0.5, 0.0], boundary=0, tasks="21")
    final = (0.25 + 0.5) / 2
    forgetting = (0.5 + (0.25 + 0) / 2) / 2
    backward = (-0.5 + 0) / 2
    assert metrics(folder) == [final, forgetting, backward, None]
    tasks = summarise(folder, "accuracy", "global")["tasks"]
    assert list(tasks.items()) == [("0", 0.25), ("1", (0 + 0.5) / 2), ("2", (0.5 + 0.75) / 2)]


def test_nll_turns_the_signs(folder):
    evaluate(folder, 0, 0, [40, 40])
    evaluate(folder, 1, 1, [10, 35])
    evaluate(folder, 2, 2, [14, 20])
    assert metrics(folder, "nll") == [17, 4, -4, 5]


def test_a_diverged_client_is_not_averaged_away(folder):
    evaluate(folder, 1, 1, [10.0])
    evaluate(folder, 1, 1, [math.nan], client=1)
    assert metrics(folder, "nll")[0] is None


def test_bytes_and_time(folder):
    folder.append("rounds", [(1, 2, 30, 100, 0.1, 1.5, 2.0, None, 0, 10, "merged")])
    folder.append("rounds", [(2, 0, 5, 100, 0.1, 4.0, None, None, 7, 0, "skipped")])
    sent = [("up", "weights", 20), ("up", "fisher", 10), ("up", "weights", 5), ("down", "w", 200)]
    folder.append("messages", [(1, 0, *row, 0.0, 1.0, None, "merged") for row in sent])
    summary = summarise(folder, "accuracy", "global")
    assert (summary["rounds"], summary["time"]) == (2, {"simulated_s": 4.0})
    assert summary["communication"] == {
        "up_bytes": 35,
        "down_bytes": 200,
        "peer_bytes": 7,
        "wasted_bytes": 10,
        "parts": {"up": {"weights": 25, "fisher": 10}, "down": {"w": 200}},
    }
