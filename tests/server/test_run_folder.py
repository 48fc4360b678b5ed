"""The run folder, end to end."""

import csv
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.core.errors import InputError
from fedcl.inference.trained import file_name
from tests.server.federation import column, holdings, records, scenario, taking

THREE_TASKS = {"kind": "split", "count": 3}
TWO_ROUNDS = {"rounds_per_task": 2}


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    eventful = scenario(
        tasks=THREE_TASKS | {"order": "per-client"},
        clients=taking(1, 2, 4) | {"dropout": 0.2},
        strategy="fedcurv",
        network={"profile": "3g"},
        compression={"up": "int8"},
        schedule=TWO_ROUNDS | {"deadline": "3 s"},
    )
    return fedcl.run(eventful, tmp_path_factory.mktemp("eventful"), device="cpu")


def header(path):
    with path.open() as file:
        return " ".join(next(csv.reader(file)))


def test_the_columns(eventful):
    assert header(eventful.path / "rounds.csv").startswith(
        "round clients up_bytes down_bytes wall_s simulated_s train_loss score"
    )
    assert header(eventful.path / "evaluations.csv") == (
        "round client stage boundary position task model split score examples"
    )
    assert header(eventful.path / "messages.csv") == (
        "round client direction part bytes sent_s arrived_s staleness outcome"
    )


def test_the_tables_and_the_summary_agree(eventful):
    summary, messages = eventful.summary, eventful.messages
    assert [summary[key] for key in ("format", "status", "rounds")] == [2, "finished", 6]
    assert {"late", "dropped", "merged"} == set(column(messages, "outcome"))
    for direction in ("up", "down"):
        each = [sum(column(messages, "bytes", round=r, direction=direction)) for r in range(1, 7)]
        assert column(eventful.rounds, f"{direction}_bytes") == each
        assert summary["communication"][f"{direction}_bytes"] == sum(each)
        assert sum(summary["communication"]["parts"][direction].values()) == sum(each)
    assert summary["time"]["simulated_s"] == eventful.rounds.iloc[-1]["simulated_s"]


def test_the_saved_scenario_repeats_the_run(eventful, tmp_path):
    again = fedcl.run(eventful.path / "scenario.yaml", tmp_path, device="cpu")
    for name in ("scenario.yaml", "model.safetensors", "evaluations.csv", "messages.csv"):
        assert (again.path / name).read_bytes() == (eventful.path / name).read_bytes()


def test_a_dense_model_costs_four_bytes_a_value(run):
    result = run(model={"hidden": [1334]}, schedule={"rounds_per_task": 1})
    values = 64 * 1334 + 1334 + 1334 * 10 + 10
    assert sum(tensor.numel() for tensor in result.weights().values()) == values == 100_060
    assert [4 * values < size < 4.04 * values for size in column(result.messages, "bytes")] == [
        1
    ] * 6


UNTRAINED = {(0, 0, 1): [1, 2, 3]}
BOUNDARIES = UNTRAINED | {(2, 1, 1): [1, 2], (4, 2, 1): [1, 2, 3], (6, 3, 1): [1, 2, 3]}


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        ("task", BOUNDARIES),
        ("round", BOUNDARIES | {(1, 0, 0): [1], (3, 1, 0): [1, 2], (5, 2, 0): [1, 2, 3]}),
        (3, BOUNDARIES | {(3, 1, 0): [1, 2]}),
        ("end", {(6, 3, 1): [1, 2, 3]}),
    ],
)
def test_the_positions_scored_by_round_stage_and_boundary(run, every, expected):
    tasks = THREE_TASKS | {"order": [[2, 0, 1], [0, 1, 2]], "setting": "task"}
    result = run(
        tasks=tasks, clients={"count": 2}, schedule=TWO_ROUNDS, evaluation={"every": every}
    )
    found = {}
    for row in records(result.evaluations):
        if row["client"] == "0":
            found.setdefault((row["round"], row["stage"], row["boundary"]), []).append(
                row["position"]
            )
            assert row["task"] == "201"[row["position"] - 1]
    assert found == expected
    scored = {
        row["round"]: row["score"] for row in records(result.rounds) if row["score"] is not None
    }
    assert sorted(scored) == sorted(round for round, *_ in expected if round)
    for round, score in scored.items():
        rows = [row for row in records(result.evaluations) if row["round"] == round]
        begun = [row["score"] for row in rows if row["position"] <= (round + 1) // 2]
        assert score == pytest.approx(mean(begun))
    assert (result.metrics["forgetting"] is None) == (every == "end")


def test_the_headline_is_the_last_score_and_not_the_best(run):
    result = run(tasks=THREE_TASKS, training={"steps": 20, "lr": 0.5})
    scores = [score for score in column(result.rounds, "score") if score is not None]
    assert result.metrics["final"] == pytest.approx(scores[-1])
    assert scores[-1] < max(scores) - 0.2
    assert result.summary["scored"] == {
        "model": "global",
        "split": "test",
        "round": 9,
        "clients": 3,
        "clients_without_rows": 0,
        "missing": [],
    }


def test_the_validation_split_is_scored_on_request(run):
    data = {"validation_fraction": 0.1}
    result = run(data=data, evaluation={"split": "validation", "every": "end"})
    sizes = [tasks[0]["validation"] for tasks in holdings(data=data)]
    assert column(result.evaluations, "examples", split="validation") == sizes
    assert sum(sizes) == pytest.approx(0.1 * 0.8 * 1797, abs=3)
    with pytest.raises(InputError, match="validation_fraction"):
        run(evaluation={"split": "validation"})


def test_clients_without_rows_are_left_out_and_counted(run):
    clients = {"count": 12, "partition": {"kind": "dirichlet", "alpha": 0.001}}
    sizes = [tasks[0]["test"] for tasks in holdings(clients=clients)]
    result = run(clients=clients, evaluation={"every": "end"})
    scores = column(result.evaluations, "score")
    assert [score is None for score in scores] == [size == 0 for size in sizes]
    assert result.summary["scored"]["clients_without_rows"] == sizes.count(0) > 0
    assert result.metrics["final"] == pytest.approx(mean(s for s in scores if s is not None))


def last(result, model, client=0):
    round = result.summary["rounds"]
    return column(result.evaluations, "score", round=round, model=model, client=str(client))


def test_the_global_model_is_scored_among_the_classes_of_all_merged_clients(run):
    # The model answers with the highest open class. Client 0 holds 0 and 1, so it is right on its
    # ones while only those two are open, and never once client 1 has brought in 8 and 9.
    def scores(join):
        return run(
            tasks={"kind": "split", "count": 5, "order": [[0], [4]]},
            clients={"count": 2, "join": join},
            learner="probes:Favouring",
            evaluation={"also": ["local"]},
        )

    both, alone = scores([1, 1]), scores([1, 9])
    assert last(both, "global") == [0]
    assert last(both, "local") == last(alone, "global") == [pytest.approx(0.5, abs=0.02)]


def test_a_merged_client_brings_the_classes_of_tasks_that_it_missed(run):
    result = run(
        tasks={"kind": "split", "count": 5, "order": [[0, 1], [4, 0]]},
        clients={"count": 2, "join": [1, 2]},
        learner="probes:Favouring",
        schedule={"rounds_per_task": 1},
        evaluation={"also": ["local"]},
    )
    assert last(result, "local") == [0, pytest.approx(0.5, abs=0.02)]
    assert last(result, "global") == [0, 0]


def files(result):
    return sorted(str(f.relative_to(result.path)) for f in result.path.glob("clients/**/*.*"))


def test_local_models_are_those_that_the_clients_sent(run):
    result = run(strategy={"kind": "fedavg", "weighting": "uniform"}, evaluation={"model": "local"})
    assert files(result) == [f"clients/{client}.safetensors" for client in range(3)]
    own = torch.stack([load_file(result.path / name)["head.weight"] for name in files(result)])
    torch.testing.assert_close(own.mean(0), result.weights()["head.weight"])
    assert not torch.equal(own[0], own[1])
    assert files(run()) == []


def test_a_method_with_weights_for_each_task(run):
    sections = {
        "method": "fedweit",
        "model": {"hidden": [8]},
        "clients": {"count": 2},
        "tasks": {"kind": "split", "count": 2, "setting": "task"},
        "training": {"optimizer": "adam", "lr": 0.05, "steps": 5},
    }
    result = run(**sections, evaluation={"also": ["latest"]})
    assert result.summary["scored"]["model"] == "local"
    assert last(result, "local")[1] == last(result, "latest")[1]
    assert last(result, "local")[0] > last(result, "latest")[0]
    assert not (result.path / "model.safetensors").exists()
    stems = ["0", "0/0", "0/1", "1", "1/0", "1/1"]
    assert files(result) == [f"clients/{stem}.safetensors" for stem in stems]
    assert header(result.path / "attention.csv") == (
        "client position task source_client source_task layer attention"
    )
    with pytest.raises(InputError, match="no usable global model"):
        run(**sections, evaluation={"model": "global"})


def test_a_name_cannot_be_a_path():
    assert file_name("../St. Mary") == "%2E%2E%2FSt%2E%20Mary"
