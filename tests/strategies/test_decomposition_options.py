"""What the decomposition's options change, in each of the methods that have them."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from fedcl.core.tensors import Sparse
from fedcl.learners import LEARNERS
from fedcl.methods import Server, Update, Visit
from fedcl.strategies import STRATEGIES
from tests.learners.test_regularization import view
from tests.training.rig import Federation, scenario

STRATEGY_KINDS = ["fedweit", "fedweit-made", "fedweit-made-star", "confedmade"]
KINDS = ["apd", *STRATEGY_KINDS]


def scenario_of(kind, **options):
    method = {"kind": kind, **options}
    if kind == "apd":
        return scenario(learner=method)
    if kind == "fedweit":
        return scenario(strategy=method)
    masks = "per-client" if kind == "fedweit-made" else "shared"
    model = {"kind": "made", "hidden": 12, "masks": masks}
    return scenario(strategy=method, data={"binarize": True}, model=model)


@cache
def untrained_client(kind):
    return view(Federation(scenario_of(kind)))


def started(kind, **options):
    """The method, a client at the start of its first task, and the name of its first kernel."""
    registry = LEARNERS if kind == "apd" else STRATEGIES
    method = registry.build({"kind": kind, **options})
    client = method.start_task(untrained_client(kind))
    return method, client, client.layout.kernels[0]


def next_task(method, client):
    return method.start_task(replace(method.end_task(client), position=1))


def alive(kind, client, kernel):
    """The entries that count. Only ConFedMADE leaves some out."""
    if kind == "confedmade":
        return client.layout.alive[kernel].bool()
    return torch.ones_like(client.weights[kernel], dtype=torch.bool)


def pull(penalty, name, at):
    return penalty.add_gradient(name, at, torch.zeros_like(at))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("start", "factor"), [("initial", 0.2), ("current", 0.6), ("previous", 7)])
def test_a_new_adaptive_part_starts_from_the_chosen_tensor_and_scale(kind, start, factor):
    method, client, kernel = started(kind, adaptive_start=start, adaptive_scale=0.2)
    first = client.weights[kernel]
    trained = client.with_weights({kernel: 3 * first, f"{kernel}:adaptive": 7 * first})
    adaptive = next_task(method, trained).weights[f"{kernel}:adaptive"]
    assert_close(adaptive, factor * first * alive(kind, client, kernel))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparse_mask", [False, True])
def test_l1_pulls_the_adaptive_part_and_a_sparse_mask_towards_zero(kind, sparse_mask):
    method, client, kernel = started(kind, l1=0.3, sparse_mask=sparse_mask)
    for part, strength in {"adaptive": 0.3, "mask": 0.3 if sparse_mask else 0}.items():
        name = f"{kernel}:{part}"
        at = client.weights[name]
        assert_close(pull(method.penalty(client), name, at), strength * at.sign())


@pytest.mark.parametrize("kind", KINDS)
def test_l2_holds_the_base_as_firmly_as_the_old_task_uses_it(kind):
    method, client, kernel = started(kind, l2=7)
    gate = client.weights[f"{kernel}:mask"].sigmoid()[:, None]
    found = pull(method.penalty(next_task(method, client)), kernel, client.weights[kernel] + 1)
    assert_close(found, 7 * gate.square().expand_as(found))


@pytest.mark.parametrize("kind", KINDS)
def test_with_train_old_an_old_adaptive_part_can_make_up_for_the_bases_drift(kind):
    method, client, kernel = started(kind, train_old=True, l2=7)
    gate = client.weights[f"{kernel}:mask"].sigmoid()[:, None]
    client = next_task(method, client)
    inputs = method.step_inputs(client)

    def drift_term(weights):
        return method.loss(SimpleNamespace(weights=weights, inputs=inputs, loss=0)).item()

    drifted = client.weights | {kernel: client.weights[kernel] + 1}
    mended = drifted | {f"{kernel}:old": client.weights[f"{kernel}:old"] - gate}
    squares = gate.square().expand_as(drifted[kernel]).sum().item()
    assert drift_term(drifted) == pytest.approx(7 / 2 * squares)
    assert drift_term(mended) == pytest.approx(0)


@pytest.mark.parametrize("kind", KINDS)
def test_entries_up_to_the_threshold_are_dropped_when_the_task_ends(kind):
    method, client, kernel = started(kind, threshold=0.02)
    adaptive = client.weights[f"{kernel}:adaptive"]
    kept = method.end_task(client).state["tasks"][0]["adaptive"][kernel].dense()
    assert 0 < kept.count_nonzero() < adaptive.count_nonzero()
    assert torch.equal(kept, adaptive * (adaptive.abs() > 0.02))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("snapshots", [False, True])
def test_only_a_snapshot_keeps_an_old_task_from_following_the_base(kind, snapshots):
    method, client, kernel = started(kind, snapshots=snapshots)
    client = next_task(method, client)
    moved = client.with_weights({kernel: client.weights[kernel] + 1})
    before, after = (method.task_weights(one, 0)[kernel] for one in (client, moved))
    assert torch.equal(before, after) == snapshots


def server_of(client):
    base = {kernel: torch.zeros_like(client.weights[kernel]) for kernel in client.layout.kernels}
    return Server(base, clients=3, layout=client.layout)


@pytest.mark.parametrize("kind", STRATEGY_KINDS)
@pytest.mark.parametrize("average", ["senders", "all"])
def test_a_fraction_of_the_units_is_uploaded_and_averaged_as_chosen(kind, average):
    method, client, kernel = started(kind, fraction=0.25, average=average)
    mask = client.weights[f"{kernel}:mask"]
    # The second client ranks the units the other way round, so it sends none of the first's.
    other = client.with_weights({f"{kernel}:mask": -mask})
    updates = [Update(n, method.reply(one)[1], 1) for n, one in enumerate([client, other])]
    merged = method.merge(server_of(client), updates).weights[kernel]

    units = mask.topk(3).indices
    expected = client.weights[kernel] * alive(kind, client, kernel)
    if average == "all":
        expected = expected * mask.sigmoid()[:, None] / 2
    assert sorted(updates[0].payload["weights"][kernel].index) == sorted(units)
    assert_close(merged[units], expected[units])


def some_knowledge(client):
    kernels = client.layout.kernels
    return {name: Sparse.of(client.weights[name], client.weights[name] > 0) for name in kernels}


@pytest.mark.parametrize("kind", STRATEGY_KINDS)
@pytest.mark.parametrize(
    ("knowledge", "sources", "count", "offered"),
    [
        ("latest", 10, 2, {"1/1", "2/1"}),
        ("all", 10, 4, {"1/0", "1/1", "2/0", "2/1"}),
        ("all", 3, 3, {"1/0", "1/1", "2/0", "2/1"}),
    ],
)
def test_a_task_is_sent_up_to_sources_of_the_chosen_knowledge(
    kind, knowledge, sources, count, offered
):
    method, client, _ = started(kind, knowledge=knowledge, sources=sources)
    two_tasks = dict.fromkeys(["0", "1"], some_knowledge(client))
    server = server_of(client).remember(knowledge=dict.fromkeys(["0", "1", "2"], two_tasks))
    sent = method.send(server, Visit(0, position=2))["knowledge"]
    drawn = {name.rpartition("/")[0] for name in sent}
    assert len(drawn) == count
    assert drawn <= offered


@pytest.mark.parametrize("kind", STRATEGY_KINDS)
def test_attention_starts_with_the_given_deviation(kind):
    method, client, kernel = started(kind, attention_start=0.45)
    inbox = dict.fromkeys(map(str, range(2000)), some_knowledge(client))
    attention = next_task(method, client.remember(inbox=inbox)).weights[f"{kernel}:attention"]
    assert attention.std().item() == pytest.approx(0.45, rel=0.05)


@pytest.mark.parametrize("kind", STRATEGY_KINDS)
@pytest.mark.parametrize(("attends", "sources"), [(False, []), (True, ["0/0"])])
def test_own_knowledge_adds_the_clients_last_task_to_the_sources(kind, attends, sources):
    method, client, _ = started(kind, own_knowledge=attends)
    assert list(next_task(method, client).state["knowledge"]) == sources
