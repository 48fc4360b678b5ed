import csv
import math

import pytest

from fedcl.results import RunFolder, summarise
from fedcl.results.tables import REFERENCE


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
    return list(summarise(folder, score, "global")["metrics"].values())[:4]


def known(values):
    return {name: value for name, value in values.items() if value is not None}


def test_three_tasks_with_evaluations_between_the_boundaries(folder):
    evaluate(folder, 0, 0, [0.1, 0.1, 0.2])
    evaluate(folder, 1, 0, [0.99], boundary=0)
    evaluate(folder, 2, 1, [0.6, 0.3])
    evaluate(folder, 3, 1, [0.99, 0.99], boundary=0)
    evaluate(folder, 4, 2, [0.8, 0.9, 0.3])
    evaluate(folder, 6, 3, [0.5, 0.7, 0.9])
    summary = summarise(folder, "accuracy", "global")
    assert known(summary["metrics"]) == pytest.approx(
        {
            "final": 0.7,
            "forgetting": 0.25,
            "backward_transfer": -0.15,
            "forward_transfer": ((0.3 - 0.1) + (0.3 - 0.2)) / 2,
            "omega_new": 0.9,
            "average_incremental": (0.6 + 0.85 + 0.7) / 3,
            "pooled_incremental": (0.6 + 0.85 + 0.7) / 3,
            "pooled": 0.7,
        }
    )
    assert summary["tasks"] == {"0": 0.5, "1": 0.7, "2": 0.9}


def test_a_larger_first_task_weighs_by_its_rows_in_the_pooled_figures(folder):
    for stage, scores in [(1, [0.8, 0.0]), (2, [0.5, 1.0])]:
        for j, (score, rows) in enumerate(zip(scores, (40, 10), strict=True)):
            row = stage, 0, stage, 1, j + 1, j, "global", "test", score, rows
            folder.append("evaluations", [row])
    found = summarise(folder, "accuracy", "global")["metrics"]
    assert (found["final"], found["pooled"]) == pytest.approx((0.75, 30 / 50))
    assert found["pooled_incremental"] == pytest.approx((0.8 + 30 / 50) / 2)


def test_the_headline_is_the_last_score_and_says_what_was_scored(folder):
    for number, score in enumerate([0.5, 0.9, 0.7], 1):
        evaluate(folder, number, 0, [score], boundary=0)
        evaluate(folder, number, 0, [None], boundary=0, client=1)
        evaluate(folder, number, 0, [score / 2], boundary=0, model="local")
    summary = summarise(folder, "accuracy", "global")
    assert summary["metrics"]["final"] == 0.7
    assert summary["scored"] == {
        "model": "global",
        "split": "test",
        "round": 3,
        "clients": 1,
        "clients_without_rows": 1,
        "missing": [],
    }
    assert {name: m["final"] for name, m in summary["other_models"].items()} == {"local": 0.35}


def test_only_a_last_evaluation_gives_only_the_final_scores(folder):
    evaluate(folder, 6, 3, [0.25, 0.5, 0.75])
    found = summarise(folder, "accuracy", "global")["metrics"]
    assert known(found) == {"final": 0.5, "pooled": 0.5}


def test_a_client_with_only_older_scores_is_in_no_figure(folder):
    for client in "ab":
        evaluate(folder, 1, 1, [1.0], client=client)
        evaluate(folder, 1, 1, [1.0], client=client, model="local")
    evaluate(folder, 2, 2, [0.5, 1.0], client="b")
    evaluate(folder, 3, 3, [0.25, 0.5, 0.75], client="a")
    evaluate(folder, 3, 3, [0.25, 0.25, 0.25], client="a", model="local")
    summary = summarise(folder, "accuracy", "global", clients="abc")
    assert (summary["scored"]["clients"], summary["scored"]["missing"]) == (1, ["b", "c"])
    found = summary["metrics"]
    assert (found["final"], found["pooled"], found["forgetting"]) == (0.5, 0.5, 0.75)
    assert summary["tasks"] == {"0": 0.25, "1": 0.5, "2": 0.75}
    assert summary["spread"]["final"]["best"] == 0.5
    assert summary["other_models"]["local"]["final"] == 0.25
    rows = csv.DictReader((folder.path / "metrics.csv").read_text().splitlines())
    assert [(row["client"], row["final"]) for row in rows][:2] == [("a", "0.5"), ("b", "")]


def test_a_final_model_that_no_one_scored_has_no_figures(folder):
    evaluate(folder, 1, 1, [1.0])
    folder.append("rounds", [(2, 1, 5, 5, 0.1, 0.0, 1.0, None, 0, 0, "merged")])
    stopped = summarise(folder, "accuracy", "global")
    assert (stopped["metrics"]["final"], stopped["scored"]["round"]) == (1.0, 1)
    ended = summarise(folder, "accuracy", "global", finished=True)
    assert (known(ended["metrics"]), ended["tasks"], ended["scored"]["missing"]) == ({}, {}, ["0"])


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
    found = summarise(folder, "nll", "global")["spread"]["final"]
    assert (found["worst_client"], found["worst"], found["best"]) == ("1", None, 10)


@pytest.mark.parametrize(
    ("score", "worst", "forgetful"),
    [("accuracy", "b", "b"), ("nll", "c", "c"), ("negative_elbo", "c", "c")],
)
def test_each_client_has_a_row_and_the_worst_is_named(folder, score, worst, forgetful):
    for client, last in {"a": 0.5, "b": 0.25, "c": 0.75}.items():
        evaluate(folder, 1, 1, [0.5], client=client)
        evaluate(folder, 2, 2, [last, last], client=client)
    spread = summarise(folder, score, "global")["spread"]
    assert (spread["final"]["worst_client"], spread["final"]["median"]) == (worst, 0.5)
    assert spread["final"]["std"] == pytest.approx(math.sqrt(2 * 0.25**2 / 3))
    drops = spread["forgetting"]
    assert (drops["worst_client"], drops["worst"], drops["best"]) == (forgetful, 0.25, -0.25)
    assert "intransigence" not in spread
    rows = csv.DictReader((folder.path / "metrics.csv").read_text().splitlines())
    cells = [(row["client"], row["final"], row["intransigence"]) for row in rows]
    assert cells == [("a", "0.5", ""), ("b", "0.25", ""), ("c", "0.75", "")]


@pytest.mark.parametrize(
    ("score", "matrix", "random", "joint", "expected"),
    [
        ("accuracy", [[0.9], [0.6, 0.5]], [0.2, 0.1], [1.0, 0.6], [0.6, 0.55 / 0.8, 0.1, -0.35]),
        ("nll", [[12], [20, 30]], [50, 40], [10, 20], [10 / 20, 15 / 25, 6, -0.375]),
    ],
)
def test_the_reference_gives_four_more(folder, score, matrix, random, joint, expected):
    for stage, scores in enumerate(matrix, 1):
        evaluate(folder, stage, stage, scores)
    rows = [(0, j + 1, j, random[j], joint[j]) for j in range(2)]
    folder.write_table("reference.csv", list(REFERENCE), rows)
    found = summarise(folder, score, "global")["metrics"]
    names = "omega_base", "omega_all", "intransigence", "forgetting_ratio"
    assert [found[name] for name in names] == pytest.approx(expected)


def test_resources_give_five_more_and_a_task_that_ends_again_counts_once(folder):
    evaluate(folder, 3, 2, [0.5, 0.5])
    rows = [
        (1, 0, 1, "0", 10, 40, 0, 100, 1000, 400, 100, "0.0 0.5", None),
        (2, 0, 2, "1", 99, 99, 9, 999, 1000, 999, 100, "0.9", 0.9),
        (3, 0, 2, "1", 20, 80, 8, 300, 1000, 200, 100, "0.5 1.0", 0.3),
    ]
    folder.append("resources", rows)
    summary = summarise(folder, "accuracy", "global")
    assert list(summary["metrics"].values())[9:14] == [0.5, 0.75, 0.8, 0.375, 0.3]
    assert summary["resources"] == {
        "after_each_task": {
            "parameters": [10, 20],
            "model_bytes": [40, 80],
            "state_bytes": [0, 8],
            "stored_bytes": [100, 300],
        },
        "operations": 600,
    }


def test_bytes_and_time(folder):
    folder.append("rounds", [(1, 2, 30, 100, 0.1, 1.5, 2.0, None, 0, 10, "merged")])
    folder.append("rounds", [(2, 0, 5, 100, 0.1, 4.0, None, None, 7, 0, "skipped")])
    sent = [("up", "weights", 20), ("up", "fisher", 10), ("up", "weights", 5), ("down", "w", 200)]
    folder.append("messages", [(1, 0, *row, 0.0, 1.0, None, "merged") for row in sent])
    summary = summarise(folder, "accuracy", "global", wall_s=1.5)
    assert (summary["rounds"], summary["time"]) == (2, {"simulated_s": 4.0, "wall_s": 1.5})
    assert summary["communication"] == {
        "up_bytes": 35,
        "down_bytes": 200,
        "peer_bytes": 7,
        "wasted_bytes": 10,
        "parts": {"up": {"weights": 25, "fisher": 10}, "down": {"w": 200}},
    }
