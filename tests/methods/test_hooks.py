"""The hooks that run inside a step, on a network with dropout and BatchNorm and uneven clients."""

import pytest
import torch
from torch.nn import functional

import fedcl
from fedcl import Learner
from fedcl.core.tensors import nest, unnest
from fedcl.inference.predictor import Predictor
from fedcl.methods import Draws
from tests.training.rig import Federation, assert_agree, distance, play, scenario

MLP = {"kind": "mlp", "hidden": [12], "dropout": 0.2, "batch_norm": True}
CNN = {"kind": "cnn", "channels": [3], "kernel": 3, "hidden": [8], "batch_norm": True}
ADAM = {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.01, "optimizer_state": "run"}


class Busy(Learner):
    """Uses a teacher, further rows, random numbers, a second gradient and a running sum."""

    def step_inputs(self, client):
        rows = client.examples(6)
        path = {"path": client.state.get("path", torch.zeros_like(client.weights["head.bias"]))}
        return nest("teacher", client.weights) | {"x": rows.x, "y": rows.y} | path

    def loss(self, step):
        chosen = step.random.integers(6, 4)
        x = step.inputs["x"][chosen] + step.random.normal(4, *step.x.shape[1:]) / 10
        taught = step.net.eval()(unnest("teacher", step.inputs), x)
        _, features = step.net.features(step.weights, step.x)
        return step.loss + (step.run(x) - taught).square().mean() + step.mean(features.mean(1))

    def gradient(self, step, gradients):
        x, y = step.inputs["x"], step.inputs["y"]
        other = step.gradient_of(
            lambda w: functional.cross_entropy(step.run(x, w), y), [*gradients]
        )
        return {name: g + other[name] / (1 + step.number) for name, g in gradients.items()}

    def after_step(self, step, gradients, moved):
        change = moved["head.bias"] - step.weights["head.bias"]
        return {
            "path": step.inputs["path"] + change,
            "fc1.weight": moved["fc1.weight"].clamp(-0.1, 0.1),
        }

    def end_round(self, client, inputs):
        return client.remember(path=inputs["path"])


class Gated(Learner):
    """A trained gate on the first dense layer, and predictions turned upside down."""

    def start_task(self, client):
        return client.with_weights({"gate": torch.ones_like(client.weights["fc1.weight"][:, 0])})

    def forward(self, net, weights, x):
        return net(
            weights, x, lambda name, _, out: out * weights["gate"] if name == "fc1.weight" else out
        )

    def predict(self, net, weights, x):
        return -self.forward(net, weights, x)


class Held(Learner):
    def frozen(self, client):
        rows = torch.arange(12)[:, None] < 5
        return {"fc1.weight": rows, "head.bias": True, "fc1_norm.running_mean": True}


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
@pytest.mark.parametrize("learner", [Busy(), Gated(), [Gated(), Busy(), "ewc"]])
def test_batched_equals_one_at_a_time(learner, model):
    chosen = scenario(learner=learner, model=model, training=ADAM)
    together, apart = play(chosen), play(chosen, cohort=1)
    assert_agree(together, apart, 1e-8)
    assert together.scores() == apart.scores()


def test_what_after_step_gives_is_kept_for_clients_that_finish_early_too():
    run = play(scenario(learner=Busy(), strategy="local", model=MLP, training=ADAM))
    for client in range(3):
        state, start = run.state(client), run.resolved.layout.initial()["head.bias"]
        torch.testing.assert_close(state.methods[1]["path"], state.weights["head.bias"] - start)
        assert state.weights["fc1.weight"].abs().max() == 0.1


def test_frozen_weights_survive_steps_decay_and_downloads():
    run = Federation(scenario(learner=Held(), model=MLP, training=ADAM)).play()
    first, own = run.resolved.layout.initial(), run.state(0).weights
    assert torch.equal(own["fc1.weight"][:5], first["fc1.weight"][:5])
    assert (own["fc1.weight"][5:] != first["fc1.weight"][5:]).all()
    for name in ("head.bias", "fc1_norm.running_mean"):
        assert torch.equal(own[name], first[name])


def test_a_saved_model_predicts_as_it_was_scored():
    chosen = scenario(learner=Gated(), tasks={"order": [[0], [0], [0]]}, training={"epochs": 5})
    run = play(chosen)
    model = Predictor(run.resolved.layout, run.resolved.methods, run.models()["0"])
    x, y, closed = run.context.fetch(run.context.rows(0, [0], "test"))
    outputs = model(x) if closed is None else model(x) + closed
    assert (outputs.argmax(1) == y).double().mean() == pytest.approx(run.scores()[0])
    assert run.scores()[0] < 0.2


def test_a_list_of_learners_applies_each():
    half = {"kind": "ewc", "strength": 5, "labels": "true"}
    twice = play(scenario(learner=[half, half]))
    assert distance(twice, play(scenario(learner=half | {"strength": 10}))) < 1e-12
    assert distance(twice, play(scenario(learner=half))) > 1e-5


def test_two_learners_that_both_predict_are_refused():
    with pytest.raises(fedcl.InputError, match="both compute the outputs"):
        Federation(scenario(learner=[Gated(), Gated()]))


def test_draws_have_their_distributions_and_are_new_each_time():
    draws = Draws(torch.tensor(3, dtype=torch.int32), torch.float32)
    uniform, normal = draws.uniform(40_000), draws.normal(40_000)
    assert 0 < uniform.min() <= uniform.max() < 1
    assert (uniform.mean(), uniform.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.005)
    assert (normal.mean(), normal.var()) == pytest.approx((0, 1), abs=0.03)
    assert torch.corrcoef(torch.stack([uniform, normal]))[0, 1].abs() < 0.02
    assert (draws.integers(4, 40_000).bincount() - 10_000).abs().max() < 400


@pytest.mark.filterwarnings("ignore:Field name")
def test_an_option_cannot_hide_a_hook():
    with pytest.raises(TypeError, match="option 'loss' has the name of a hook"):

        class Hiding(Learner):
            loss: str = "hinge"
