"""The decomposition, and what FedWeIT sends."""

from collections import defaultdict
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from fedcl import InputError
from fedcl.client.round import ClientRound
from fedcl.core.tensors import Sparse
from fedcl.learners.isolation.apd import APD
from fedcl.methods import Server, Update, Visit
from fedcl.strategies import FedWeIT
from fedcl.training.trainer import Trainer
from tests.training.rig import Federation, counted, play, scenario

B, M, A, ALPHA = "fc1.weight", "fc1.weight:mask", "fc1.weight:adaptive", "fc1.weight:attention"


class Watched:
    def start_round(self, client):
        return client.remember(start=client.weights)


class WatchedFedWeIT(Watched, FedWeIT):
    pass


class WatchedAPD(Watched, APD):
    pass


@pytest.mark.parametrize("l1, l2", [(0, 0), (0.01, 3)], ids=["the task loss alone", "all terms"])
@pytest.mark.parametrize("kind", ["fedweit", "apd"])
def test_a_step_follows_the_papers_loss(kind, l1, l2):
    options, slot = {"l1": l1, "l2": l2}, int(kind == "apd")
    method = {"learner": WatchedAPD(**options)} if slot else {"strategy": WatchedFedWeIT(**options)}
    chosen = scenario(
        tasks={"order": [[0, 3, 1], [1, 2, 4], [2, 4, 0]]},
        training={"batch_size": "full", "lr": 0.1},
        schedule={"rounds_per_task": 2},
        **method,
    )
    run, masks = Federation(chosen), []
    for rounds in (2, 4):
        masks.append(run.play(rounds).state(0).weights[M])
    anchor = run.state(0).weights[B]
    after = run.play().state(0)
    state = after.methods[slot]
    theta = {n: t.clone().requires_grad_() for n, t in state["start"].items()}
    borrowed = [source[B].dense() for source in state["knowledge"].values()]
    assert len(borrowed) == (0 if slot else 2)

    kernel = theta[B] * theta[M].sigmoid()[:, None] + theta[A]
    kernel = kernel + sum(alpha * k for alpha, k in zip(theta[ALPHA], borrowed, strict=True))
    x, y = run.data(0, 2)
    hidden = linear(x.flatten(1), kernel, theta["fc1.bias"]).relu()
    loss = cross_entropy(linear(hidden, theta["head.weight"], theta["head.bias"])[:, 2:4], y - 2)
    drift = sum(((theta[B] - anchor) * m.sigmoid()[:, None]).square().sum() for m in masks)
    assert drift > 0
    (loss + l1 * theta[A].abs().sum() + l2 / 2 * drift).backward()

    for name in (B, M, A) if slot else (B, M, A, ALPHA):
        assert theta[name].grad.abs().max() > 1e-5
        expected = theta[name] - 0.1 * theta[name].grad
        torch.testing.assert_close(after.weights[name], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_attention_prefers_the_client_that_has_met_the_same_task(seed):
    training = {"optimizer": "adam", "lr": 0.01, "steps": 10, "dtype": "float32"}
    model = {"kind": "mlp", "hidden": [32]}
    run = play(scenario(strategy="fedweit", training=training, model=model, seed=seed))
    for _, own_models in run.coordinator.final_models():
        rows = own_models.tables["attention"]
        assert len(rows) == 2
        favourite = max(rows, key=lambda row: row["attention"])
        assert favourite["source_task"] == favourite["task"]


def rows(units, *values):
    return Sparse((3,), torch.tensor(units), torch.tensor(values))


@pytest.mark.parametrize(
    ("average", "staleness", "expected"),
    [("senders", 0, [6, 5, 1]), ("all", 0, [6, 2.5, 1]), ("senders", 3, [(3 + 5) / 2, 5, 1])],
)
def test_each_unit_is_averaged_over_its_senders(average, staleness, expected):
    updates = [
        Update(0, {"weights": {"w": rows([0, 1], 3.0, 5.0)}}, 99),
        Update(1, {"weights": {"w": rows([0], 9.0)}}, 1, staleness),
    ]
    server = FedWeIT(average=average).merge(Server({"w": torch.ones(3, 1)}, 2), updates)
    assert server.weights["w"].flatten().tolist() == expected


def test_a_unit_with_one_sender_is_that_senders_to_the_last_bit():
    update = Update(0, {"weights": {"w": rows([0], 1e-9)}}, 1)
    server = FedWeIT().merge(Server({"w": torch.ones(3, 1)}, 2), [update])
    assert server.weights["w"][0, 0] == torch.tensor(1e-9)


def test_a_client_downloads_the_units_merged_since_its_last_download():
    method, server = FedWeIT(), Server({"w": torch.ones(3, 1)}, 2)
    for round, unit in ((1, 0), (2, 2)):
        update = Update(0, {"weights": {"w": rows([unit], 7.0)}}, 1)
        server = method.merge(Server(server.weights, 2, server.state, round), [update])
    sent = [method.send(server, Visit(1, seen=seen))["weights"]["w"] for seen in (0, 1, 2)]
    assert [own.index.tolist() for own in sent] == [[0, 1, 2], [0, 2], [2]]


def test_a_client_uploads_the_units_with_the_largest_masks():
    run = Federation(scenario(strategy={"kind": "fedweit", "fraction": 0.25})).play(1)
    for job, reply in run.exchanges():
        weights, sent = run.state(job.client).weights, reply.payload["weights"].entries[B]
        assert sent.index.tolist() == sorted(weights[M].topk(3).indices.tolist())
        assert sent.values.equal(weights[B][sent.index].flatten())


def entry(name, rank, places, positions, values):
    """The bytes of one sparse float32 tensor: header, positions and values."""
    listed = positions * (1 if places <= 256 else 2)
    return 5 + len(name) + 4 * rank + 4 + min(-(-places // 8), listed) + 4 + 4 * values


@pytest.mark.parametrize(("fraction", "units"), [(0.25, 3), (1, 12)])
def test_the_ledger_is_the_published_cost(fraction, units):
    """Per task: up |C| (R |B^| + |A|), and down |C| (R |theta_G| + (|C| - 1) |A|)."""
    clients, rounds, strategy = 3, 2, {"kind": "fedweit", "fraction": fraction, "threshold": 0}
    run = play(scenario(strategy=strategy, training={"dtype": "float32"}))
    second_task = run.tables["rounds"][rounds:]
    up, down = (sum(row[way] for row in second_task) for way in ("up_bytes", "down_bytes"))

    def base(units):
        return 8 + entry(B, 1, 12, units, 64 * units)

    def adaptive(name):
        return entry(name, 2, 768, 768, 768)  # at a threshold of 0 nothing is pruned

    assert up == clients * (rounds * base(units) + 8 + adaptive(f"1/{B}"))
    merged = defaultdict(set)  # theta_G is the units that anyone sent in the round before
    for job, reply in run.exchanges():
        merged[job.round].update(reply.payload["weights"].entries[B].index.tolist())
    theta = base(len(merged[2])) + base(len(merged[3]))
    assert down == clients * (theta + 8 + (clients - 1) * adaptive(f"1/0/{B}"))


def test_only_entries_over_the_threshold_are_sent():
    run = Federation(scenario(strategy={"kind": "fedweit", "threshold": 0.02})).play(2)
    job, reply = run.exchanges()[-1]
    adaptive, sent = run.state(job.client).weights[A], reply.payload["knowledge"].entries[f"0/{B}"]
    assert 0 < len(sent.values) < adaptive.numel()
    assert sent.dense().equal(adaptive * (adaptive.abs() > 0.02))


@pytest.mark.parametrize(
    "sections",
    [
        {"clients": {"sampling": {"kind": "round-robin", "per_round": 1}}},
        {
            "schedule": {
                "boundaries": {"kind": "listed", "rounds": [[1, 1, 7], [3, 4, 2], [5, 1, 3]]}
            }
        },
        {"schedule": {"kind": "async", "buffer": 2}},
    ],
    ids=["not sampled at the start", "on other tasks", "asynchronous"],
)
def test_knowledge_is_delivered_once_per_task_and_client(sections):
    sections = sections | {"schedule": {"rounds_per_task": 4} | sections.get("schedule", {})}
    order = [[0, 1, 2], [1, 2, 0], [2, 0, 1]]
    run = play(counted([12] * 3, order, strategy="fedweit", **sections))
    uploads = [
        (number, job.client, name)
        for number, job, reply in merges(run)
        for name in (reply.payload["knowledge"].entries if "knowledge" in reply.payload else ())
    ]
    assert len({upload[1:] for upload in uploads}) == len(uploads)
    opened, delivered = set(), 0
    for job, _ in run.exchanges():
        latest = {c: f"{c}/{name}" for n, c, name in uploads if n < job.round and c != job.client}
        expected = set() if (job.client, job.position) in opened else set(latest.values())
        given = job.payload["knowledge"].entries if "knowledge" in job.payload else {}
        assert given.keys() == expected
        opened.add((job.client, job.position))
        delivered += bool(given)
    assert delivered >= 3


def merges(run):
    """Each exchange with the round that merged it."""
    numbers = [row["round"] for row in run.tables["rounds"] for _ in range(row["clients"])]
    return [(n, *exchange) for n, exchange in zip(numbers, run.exchanges(), strict=True)]


def test_no_more_knowledge_is_drawn_than_sources():
    def drawn(**options):
        strategy = {"kind": "fedweit", "knowledge": "all", **options}
        run = play(counted([12] * 3, [[0, 1, 2]] * 3, strategy=strategy))
        return len(run.state(0).methods[0]["knowledge"])

    assert (drawn(), drawn(sources=3)) == (4, 3)


@pytest.mark.parametrize("train_old", [False, True])
def test_a_steps_operations_grow_with_old_tasks_only_if_these_are_trained(train_old):
    steps, step = [], Trainer.step

    def profiled(trainer, batch):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            step(trainer, batch)
        steps.append([(event.name, event.input_shapes) for event in profile.function_events])

    strategy, schedule = (
        {"kind": "fedweit", "train_old": train_old, "l2": 1},
        {"rounds_per_task": 1},
    )
    run = Federation(counted([8] * 5, [[*range(5)]] * 2, strategy=strategy, schedule=schedule))
    with patch.object(Trainer, "step", profiled):
        run.play()
    assert len(steps) == 5
    assert (steps[4] == steps[2]) != train_old


def two_tasks(strategy, **sections):
    order = {"order": [[0, 3], [1, 2], [2, 4]]}
    return scenario(strategy=strategy, tasks=order, schedule={"rounds_per_task": 2}, **sections)


@pytest.mark.parametrize("snapshots", [True, False])
def test_with_snapshots_a_task_keeps_its_kernel_while_the_base_moves(snapshots):
    run = Federation(two_tasks(FedWeIT(snapshots=snapshots, l2=0, threshold=0)))
    ended = run.play(2).state(0).weights
    kernel = ended[B] * ended[M].sigmoid()[:, None] + ended[A]
    after = run.play().state(0)
    assert not torch.allclose(after.weights[B], ended[B])
    client = ClientRound(run.context, 0, after, 5).view(0)
    assert torch.allclose(run.resolved.strategy.task_weights(client, 0)[B], kernel) == snapshots


def test_snapshots_are_refused_beside_train_old():
    with pytest.raises(InputError, match="train_old has nothing to do"):
        Federation(two_tasks(FedWeIT(snapshots=True, train_old=True)))


def test_a_task_can_start_from_its_own_last_a_and_with_random_attention():
    method = WatchedFedWeIT(own_knowledge=True, attention_start=0.45, adaptive_start="previous")
    run = Federation(two_tasks(method))
    ended = run.play(2).state(0).weights[A]
    state = run.play(3).state(0).methods[0]
    assert list(state["knowledge"]) == ["1/0", "2/0", "0/0"]
    assert torch.equal(state["knowledge"]["0/0"][B].dense(), ended * (ended.abs() > 1e-3))
    assert torch.equal(state["start"][A], ended)
    assert 0.02 < state["start"][ALPHA].abs().mean() < 1.5
