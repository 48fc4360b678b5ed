"""A node's rows are those that the user's own loop would see."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from torch import nn
from torch.utils import data

from fedcl import RunError
from fedcl.flower import client_app
from fedcl.strategies import FedAvg, FedWeIT
from tests.flower.rig import Grid

DRAW = torch.Generator().manual_seed(0)
X = torch.randn(30, 4, generator=DRAW)
Y = torch.randint(2, (30,), generator=DRAW)
ALL = data.TensorDataset(X, Y)
TRAIN = list(range(21))
TEST = list(range(21, 30))


def dense():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))


def play(tasks, model=dense, strategy=FedAvg, **options):
    torch.manual_seed(0)
    initial = ArrayRecord(model().state_dict())
    app = client_app(strategy(), model=model, tasks=lambda context: tasks, **options)
    config = ConfigRecord({"rounds-per-task": 1})
    return strategy().start(Grid(app), initial, len(tasks), train_config=config)


def assert_same(result, expected):
    weights = result.arrays.to_torch_state_dict()
    torch.testing.assert_close(weights, expected.arrays.to_torch_state_dict(), rtol=0, atol=0)
    assert result.evaluate_metrics_clientapp == expected.evaluate_metrics_clientapp


def doubled(items):
    x, y = data.default_collate(items)
    return 2 * x, y


LOADERS = {
    "sampler": lambda rows: data.DataLoader(ALL, 4, sampler=data.SubsetRandomSampler(rows)),
    "list, short batch dropped": lambda rows: data.DataLoader(ALL, 4, sampler=rows, drop_last=True),
    "batches": lambda rows: data.DataLoader(ALL, batch_sampler=[rows[5:], rows[:5]]),
    "shuffled": lambda rows: data.DataLoader(data.Subset(ALL, rows), 4, shuffle=True),
    "collated": lambda rows: data.DataLoader(
        data.TensorDataset(X[rows] / 2, Y[rows]), 4, collate_fn=doubled
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_stands_for_the_rows_that_it_gives(kind):
    expected = play([(data.Subset(ALL, TRAIN), data.Subset(ALL, TEST))])
    assert_same(play([(LOADERS[kind](TRAIN), LOADERS[kind](TEST))]), expected)


def test_a_sampler_that_draws_other_rows_in_each_pass_is_refused():
    weighted = data.DataLoader(ALL, sampler=data.WeightedRandomSampler([1] * 30, 30))
    with pytest.raises(RunError, match="other rows in each pass"):
        play([(weighted, ALL)])


def embedded():
    return nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), nn.Linear(12, 2))


@pytest.mark.parametrize("model", [embedded, dense])
def test_whole_numbers_reach_a_model_as_it_takes_them(model):
    tokens = torch.randint(9, (30, 4), generator=torch.Generator().manual_seed(1))
    rows = data.TensorDataset(tokens, Y)
    result = play([(rows, rows)], model, training={"lr": 0.1, "batch_size": "full"})

    torch.manual_seed(0)
    plain = model()
    logits = plain(tokens if model is embedded else tokens.float())
    nn.functional.cross_entropy(logits, Y).backward()
    expected = {name: (p - 0.1 * p.grad).detach() for name, p in plain.named_parameters()}
    torch.testing.assert_close(dict(result.arrays.to_torch_state_dict()), expected)


@pytest.mark.parametrize(("strategy", "setting"), [(FedWeIT, "task"), (FedAvg, "domain")])
def test_the_default_setting_follows_the_strategy(strategy, setting):
    def four_classes():
        return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))

    tasks = [(data.TensorDataset(X, Y + first),) * 2 for first in (0, 2)]
    results = {
        given: play(tasks, four_classes, strategy, setting=given)
        for given in (None, "task", "domain")
    }
    assert_same(results.pop(None), results[setting])
    losses = {result.train_metrics_clientapp[1]["train_loss"] for result in results.values()}
    assert len(losses) == 2
