"""A merge that is a sum takes updates in as they come, in client order, and keeps none."""

import itertools
import math
import weakref

import pytest
import torch

from fedcl.extend import FedAvg, Server, Update
from fedcl.methods.aggregation import Aggregator
from fedcl.strategies import FedProx
from tests.training.rig import Federation, scenario

SERVER = Server({"w": torch.tensor([10.0])}, 3)


def update(client, value, examples=1, staleness=0):
    return Update(client, {"weights": {"w": torch.as_tensor(value).view(-1)}}, examples, staleness)


class Listing(FedAvg):
    def merge(self, server, updates):
        return super().merge(server, updates).remember(clients=[u.client for u in updates])


@pytest.mark.parametrize("strategy", [FedAvg(), FedProx()])
def test_a_sum_is_the_weighted_mean_and_keeps_no_update(strategy):
    aggregator = Aggregator(strategy, SERVER)
    for client, (value, examples) in enumerate([(1.0, 1), (2.0, 3), (5.0, 4)]):
        sent = update(client, value, examples)
        alive = weakref.ref(sent.weights["w"])
        aggregator.add(sent, lowest_awaited=client + 1)
        del sent
        assert alive() is None
    assert aggregator.merged().weights["w"].item() == pytest.approx((1 + 6 + 20) / 8)


def test_a_stale_update_leaves_half_of_its_share_with_the_global_model():
    aggregator = Aggregator(FedAvg(), SERVER)
    aggregator.add(update(0, 2.0), math.inf)
    aggregator.add(update(1, 4.0, staleness=3), math.inf)
    assert aggregator.merged().weights["w"].item() == pytest.approx(2 / 2 + 4 / 4 + 10 / 4)


def test_the_order_of_arrival_changes_no_bit():
    values = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    server, results = Server({"w": torch.zeros(1000)}, 4), []
    for order in itertools.permutations(range(4)):
        aggregator = Aggregator(FedAvg(), server)
        for place, client in enumerate(order):
            awaited = min(order[place + 1 :], default=math.inf)
            aggregator.add(update(client, values[client], client + 1), awaited)
        results.append(aggregator.merged().weights["w"])
    assert all(result.equal(results[0]) for result in results)


def test_a_subclass_with_its_own_merge_gets_all_updates_in_client_order():
    aggregator = Aggregator(Listing(), SERVER)
    for client in (2, 0, 1):
        aggregator.add(update(client, 1.0), math.inf)
    assert aggregator.merged().state == {"clients": [0, 1, 2]}


def test_a_round_sums_in_client_order_when_clients_arrive_in_another():
    speeds = {"compute": {"examples_per_s": [1, 1000, 30]}}
    summed = Federation(scenario(clients=speeds)).play()
    listed = Federation(scenario(clients=speeds, strategy=Listing())).play()
    uploads = [row for row in summed.tables["messages"] if row["direction"] == "up"][:3]
    assert [row["client"] for row in sorted(uploads, key=lambda r: r["arrived_s"])] == [1, 2, 0]
    torch.testing.assert_close(summed.weights, listed.weights, rtol=0, atol=0)
