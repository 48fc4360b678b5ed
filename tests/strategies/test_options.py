"""What the strategies' less common options change."""

from contextlib import contextmanager
from dataclasses import replace
from math import log, sqrt
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from fedcl.methods import Server, Update
from fedcl.methods.eager import Adam
from fedcl.strategies.shared.inversion import Inversion
from tests.learners.test_regularization import alone, view
from tests.strategies import test_distilling as distilling
from tests.strategies import test_prompts_and_adapters as adapters
from tests.strategies.test_steps import merged, strategy, update
from tests.training.rig import Federation


@pytest.fixture(scope="module")
def linear():
    return distilling.federation("feddf", {"model.hidden": [], "data.server_fraction": 0.1})


@contextmanager
def optimiser_steps():
    """A list that gains the optimiser for each of Adam's steps."""
    steps = []
    step = Adam.step

    def counted(optimiser):
        steps.append(optimiser)
        step(optimiser)

    with patch.object(Adam, "step", counted):
        yield steps


@pytest.mark.parametrize(("weighting", "mean"), [("examples", 7), ("uniform", 6)])
def test_fedprox_weighs_clients_as_chosen(weighting, mean):
    updates = update(0, 4, examples=10), update(1, 8, examples=30)
    assert merged(strategy("fedprox", weighting=weighting), 100, *updates) == pytest.approx(mean)


@pytest.mark.parametrize("clients", [30, 31])
@pytest.mark.parametrize(("degree", "most"), [(1, 2), (2, 2), (3, 4), (4, 4)])
def test_a_random_graph_is_connected_and_keeps_to_its_degree(clients, degree, most):
    method = strategy("gossip", graph="random", degree=degree)
    graph = [method.peers(Server({}, clients), client) for client in range(clients)]
    reached = {0}
    for _ in range(clients):
        reached |= {peer for client in reached for peer in graph[client]}
    assert len(reached) == clients
    assert all(client in graph[peer] for client in range(clients) for peer in graph[client])
    assert max(map(len, graph)) == most


@pytest.mark.parametrize("patience", [1, 3])
def test_feddf_stops_after_patience_validations_without_a_better_student(linear, patience):
    # At this rate no prediction changes.
    method = strategy("feddf", patience=patience, every=2, lr=1e-12)
    with optimiser_steps() as steps:
        method.merge(distilling.server_of(linear), [Update(0, {"weights": linear.weights}, 1)])
    assert len(steps) == 2 * patience


def test_target_distils_at_its_temperature(linear):
    inputs = {
        "x": distilling.rows([5 * log(3), 0]),
        "answers": torch.zeros(1, 10, dtype=torch.float64),
        "old": distilling.mask(0, 1),
        "new": distilling.mask(2, 3),
        "batch": torch.zeros(1),
    }
    step = distilling.step(linear, distilling.rows([0]), [2], inputs)
    expected = log(2) + distilling.kl([0.5, 0.5], [0.75, 0.25])
    assert strategy("target", temperature=5).loss(step).item() == pytest.approx(expected)


def test_each_term_of_the_generators_loss_has_its_weight():
    synthesis = Inversion(label=2, statistics=3, boundary=5)
    loss = synthesis.loss(
        teacher=torch.tensor([[log(3), 0]]),
        mismatch=torch.tensor(0.3),
        student=torch.tensor([[log(9), 0]]),
        y=torch.tensor([0]),
        known=torch.tensor([True, True]),
    )
    disagreement = distilling.kl([0.75, 0.25], [0.9, 0.1])
    assert loss.item() == pytest.approx(-2 * log(0.75) + 3 * 0.3 - 5 * disagreement, rel=1e-5)


def test_the_generator_and_the_student_take_their_numbers_of_steps(linear):
    synthesis = Inversion(rounds=4, batch_size=2, steps=2, warmup=1, student_steps=5)
    with optimiser_steps() as steps:
        synthesis.synthesize(replace(distilling.server_of(linear), met=(0,)))
    # The student is trained after the second and third batches. Nothing follows the fourth.
    # The generator and its noise each have an optimiser.
    assert len(steps) == 2 * 4 * 2 + 2 * 5


def test_a_dense_model_gets_the_dense_generator_unless_another_is_chosen(linear):
    server = replace(distilling.server_of(linear), met=(0,))
    made = {
        choice: Inversion(rounds=1, batch_size=2, steps=1, generator=choice).synthesize(server)
        for choice in ("auto", "dense", "convolutional")
    }
    assert torch.equal(made["auto"], made["dense"])
    assert not torch.allclose(made["convolutional"], made["dense"])


def test_fedspace_moves_a_prototype_by_the_prototype_rate():
    head = {"w": torch.zeros(1, 1)}
    layout = SimpleNamespace(head="w", dtype=torch.float32)
    server = Server(head, 1, {"prototypes": {"mean/0": torch.tensor([10.0])}}, layout=layout)
    sent = {"mean/0": torch.tensor([2.0]), "rows/0": torch.tensor([4])}
    updates = [Update(0, {"weights": head, "prototypes": sent}, 4)]
    server = strategy("fedspace", prototype_rate=0.25).merge(server, updates)
    assert server.state["prototypes"]["mean/0"].item() == pytest.approx(0.75 * 10 + 0.25 * 2)


@pytest.mark.parametrize(("ended", "directions"), [(0, 1), (1, 2), (2, 3)])
def test_fots_protected_share_grows_by_the_increment_with_each_task(ended, directions):
    # The leading directions hold 53%, 83% and 97% of the energy.
    sketch = {"w": torch.tensor([4.0, 3, 2, 1]).diag()}
    server = Server({}, 1, {"sketch": sketch, "position": ended}, position=ended + 1)
    server = strategy("fot", threshold=0.5, increment=0.2).prepare(server)
    assert server.state["bases"]["w"].shape[1] == directions


def test_fots_sketch_spans_as_many_rows_as_it_samples():
    run = Federation(alone("finetune", strategy={"kind": "fot", "samples": 5}))
    sketch = run.resolved.strategy.end_task(view(run)).state["sketch"]["fc1.weight"]
    assert torch.linalg.matrix_rank(sketch) == 5


def test_ranpac_solves_with_the_given_ridge():
    method = {"kind": "ranpac", "projection": 0, "ridge": 7}
    run = Federation(alone("finetune", strategy=method, model={"kind": "mlp", "hidden": []}))
    x, y = run.data(0, 0)
    x = x.flatten(1)
    expected = torch.linalg.solve(x.T @ x + 7 * torch.eye(64), x.T @ one_hot(y, 10).double())
    assert_close(run.play(1).weights["ranpac.head"], expected.T)


def test_ccvr_draws_so_many_features_of_each_class_in_each_step():
    run = Federation(alone("finetune", strategy={"kind": "ccvr", "steps": 2, "draws": 5}))
    with patch("fedcl.strategies.ccvr.cross_entropy", wraps=cross_entropy) as loss:
        run.play(1)
    assert [call.args[1].bincount().tolist() for call in loss.call_args_list] == [[5, 5]] * 2


def test_pilora_adapts_the_chosen_block_and_weighs_each_term_of_its_loss():
    def loss(weights, x, y):
        a = weights["task0/a"][0] + weights["task1/a"][0]
        b = weights["task0/b"][0] + weights["task1/b"][0]
        change = torch.cat([b[0] @ a[0], torch.zeros(8, 8), b[1] @ a[1]])
        kernel = "blocks.1.attn.qkv.weight"
        features = adapters.transformer(weights | {kernel: weights[kernel] + change}, x)[:, 0]
        distances = torch.cdist(features, weights["head.weight"][2:4]) / sqrt(8)
        pull = distances[torch.arange(len(y)), y].mean()
        size = weights["task1/a"].abs().sum()
        overlap = (weights["task0/a"] @ weights["task1/a"].mT).abs().sum()
        return cross_entropy(-distances, y) + 0.3 * pull + 0.07 * size + 0.02 * overlap

    method = {
        "kind": "pilora",
        "blocks": [1],
        "pull": 0.3,
        "sparsity": 0.07,
        "orthogonality": 0.02,
        "adapter_rate": 1,
    }
    run = adapters.federation(strategy=method)
    adapters.assert_last_step(run, loss, ["head.weight", "task1/a", "task1/b"])


def test_piloras_temperature_sets_the_lead_of_the_nearest_prototype():
    def sent(client, prototype):
        payload = {"weights": {"w": torch.tensor([[prototype]])}, "means": {"0": torch.zeros(1)}}
        return Update(client, payload, 1)

    layout = SimpleNamespace(head="w")
    server = Server({"w": torch.zeros(1, 1)}, 2, layout=layout)
    # The closenesses are 1 and 0, so at this temperature the shares are 3 to 1.
    server = strategy("pilora", temperature=1 / log(3)).merge(server, [sent(0, 1.0), sent(1, 5.0)])
    assert server.weights["w"].item() == pytest.approx(0.75 * 1 + 0.25 * 5)


def test_lorm_scales_the_off_diagonal_of_the_heads_gram_matrix():
    run = adapters.federation(2, strategy={"kind": "lorm", "rank": 1, "off_diagonal": 0.2})
    start = adapters.whole(run)
    products = 0
    grams = 0
    for client, upload in enumerate(adapters.uploads(run.play(1), 1)):
        weights = start | upload["weights"]
        features = adapters.transformer(adapters.adapted(weights), run.data(client, 0)[0])[:, 0]
        gram = features.T @ features
        gram = 0.2 * gram + 0.8 * gram.diag().diag()
        products = products + weights["head.weight"] @ gram
        grams = grams + gram
    assert_close(run.weights["head.weight"], products @ grams.inverse())
