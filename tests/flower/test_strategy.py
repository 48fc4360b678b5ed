"""Our strategies driven by Flower's messages, and Flower's strategies driven by us."""

import math

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedcl import InputError
from fedcl.strategies import STRATEGIES
from tests.training.rig import Federation, assert_agree, counted, play, scenario


def record(**tensors):
    return ArrayRecord({name: torch.as_tensor(value) for name, value in tensors.items()})


def values(arrays):
    return {name: array.numpy().tolist() for name, array in arrays.items()}


class Grid:
    """Node 1 has 10 examples and node 2 has 30. `answer(node)` gives the arrays of a reply."""

    def __init__(self, answer):
        self.answer, self.sent = answer, []

    def get_node_ids(self):
        return [2, 1]

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in messages:
            node = message.metadata.dst_node_id
            metrics = MetricRecord({"num-examples": 20 * node - 10, "loss": 4.0 * node})
            training = message.metadata.message_type == "train"
            self.sent += [message.content] * training
            content = (self.answer(node) if training else {}) | {"metrics": metrics}
            replies.append(Message(RecordDict(content), reply_to=message))
        return replies


def dense(*parts):
    return Grid(lambda node: {part: record(w=[4.0 * node]) for part in ("arrays", *parts)})


@pytest.mark.parametrize("kind", STRATEGIES.kinds)
def test_every_strategy_is_one_of_flowers(kind):
    assert issubclass(STRATEGIES.kinds[kind], FlowerStrategy)


@pytest.mark.parametrize(
    ("kind", "parts", "expected"),
    [
        ("fedavg", [], 7),
        ("fedprox", [], 7),
        ("fedcurv", ["fisher"], 6),
        ("scaffold", ["control"], 6),
        ("fedbuff", [], 6),
        ("fedasync", [], 0.4 * (0.4 * 1 + 0.6 * 4) + 0.6 * 8),
        ("gossip", [], 6),
        ("local", [], 1),
    ],
)
def test_flowers_own_loop_runs_it(kind, parts, expected):
    result = STRATEGIES.build(kind).start(dense(*parts), record(w=[1.0]), num_rounds=1)
    assert values(result.arrays)["w"] == pytest.approx([expected])
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(7)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("kind", "parts", "expected"),
    [
        # Node 1 is told of node 2 alone: F = 8, and F (theta - x) = 8 (8 - 6).
        ("fedcurv", ["fisher"], {"arrays": [6], "fisher": [8], "pull": [16]}),
        ("scaffold", ["control"], {"arrays": [6], "control": [(4 + 8) / 2]}),
    ],
)
def test_the_second_round_carries_the_servers_state(kind, parts, expected):
    grid = dense(*parts)
    STRATEGIES.build(kind).start(grid, record(w=[1.0]), num_rounds=2)
    assert {n: values(r)["w"] for n, r in grid.sent[2].array_records.items()} == expected


def test_fedprox_tells_plain_clients_its_mu():
    grid = dense()
    STRATEGIES.build({"kind": "fedprox", "mu": 0.3}).start(grid, record(w=[1.0]), num_rounds=1)
    assert grid.sent[0]["config"]["proximal-mu"] == 0.3


@pytest.mark.parametrize("bad", [[math.nan], [1.0, 2.0]])
def test_a_bad_reply_is_left_out(bad):
    grid = Grid(lambda node: {"arrays": record(w=bad if node == 2 else [4.0])})
    result = STRATEGIES.build("fedavg").start(grid, record(w=[1.0]), num_rounds=1)
    assert values(result.arrays) == {"w": [4]}


def sparse(name, shape, index, given):
    return {f"{name}#shape": shape, f"{name}#index": index, f"{name}#values": given}


@pytest.mark.parametrize("kind", ["fedweit", "fedweit-made", "fedweit-made-star", "confedmade"])
def test_sparse_rows_and_knowledge_travel_as_records(kind):
    def answer(node):
        return {
            "arrays": record(**sparse("w", [4], [0, node], [4.0 * node, 10.0 * node])),
            "knowledge": record(**sparse("0/w", [4, 1], [3], [float(node)])),
        }

    method, grid = STRATEGIES.build(kind), Grid(answer)
    sent = method.configure_train(1, record(w=torch.ones(4, 1)), ConfigRecord(), grid)
    arrays, _ = method.aggregate_train(1, grid.send_and_receive(sent))
    assert values(arrays) == {"w": [[6], [10], [20], [1]]}
    first, _ = method.configure_train(2, arrays, ConfigRecord({"position": 1}), grid)
    assert values(first.content["arrays"]) == sparse("w", [4], [0, 1, 2], [6, 10, 20])
    assert values(first.content["knowledge"]) == sparse("1/0/w", [4, 1], [3], [2])


def adding(kind, amounts):
    """Weights start at 0, and in each round every client adds its amount to all of them."""
    learner = {"kind": "methods:Adds", "amounts": amounts}
    order = [[0]] * len(amounts)
    return Federation(counted([20], order, model="nets:zeros", learner=learner, strategy=kind))


def test_stock_fedadam_keeps_its_moments_between_rounds():
    eta, b1, b2, tau = 0.1, 0.9, 0.99, 0.001
    options = {"eta": eta, "beta_1": b1, "beta_2": b2, "tau": tau}
    run, x, m, v = adding({"kind": "flower:FedAdam", **options}, [2, 4]), 0, 0, 0
    for t in (1, 2):
        m, v = b1 * m + (1 - b1) * 3, b2 * v + (1 - b2) * 3**2
        # Flower corrects the bias as for step t + 1.
        x += eta * math.sqrt(1 - b2 ** (t + 1)) / (1 - b1 ** (t + 1)) * m / (math.sqrt(v) + tau)
        assert run.play(t).weights["weight"].unique().tolist() == pytest.approx([x])


def test_stock_krum_takes_the_update_nearest_to_its_neighbours():
    run = adding({"kind": "flower:Krum", "num_malicious_nodes": 1}, [1, 2, 3, 7, 1000])
    assert run.play(1).weights["weight"].unique().tolist() == pytest.approx([2])


def test_stock_fedavg_is_ours():
    model = {"kind": "mlp", "hidden": [4], "batch_norm": True}
    ours, stock = (play(scenario(strategy=k, model=model)) for k in ("fedavg", "flower:FedAvg"))
    assert_agree(ours, stock, 1e-12)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"strategy": "flower:FedAdem"}, "flower:FedAdam"),
        ({"strategy": {"kind": "flower:FedAdam", "beta1": 0.5}}, "beta_1"),
        ({"strategy": "flower:Krum", "schedule": {"kind": "async"}}, "only works under sync"),
    ],
)
def test_a_mistake_with_a_stock_strategy_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        Federation(scenario(**sections))
