"""CURL and VASE."""

from statistics import fmean

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn.functional import linear

from fedcl import InputError, load_scenario
from fedcl.core.tensors import nest
from fedcl.learners.unsupervised.curl import CURL
from fedcl.learners.unsupervised.vase import VASE
from fedcl.methods import Draws, Passes, Step
from fedcl.methods.draws import normal, row_keys
from fedcl.testing import Contract
from fedcl.testing.federation import Federation

# With no hidden layer the references below are a few lines.
LINEAR = {"data.binarize": True, "model": {"kind": "vae", "hidden": [], "latents": 2}}


def drawn(learner, seed=0):
    """The bare model, random weights for it and its learner, and some rows."""
    run = Federation(Contract(learner=learner, overrides=LINEAR).scenario())
    site, draw = run.runtime.executor.context, torch.Generator().manual_seed(seed)
    weights = site.layout.initial() | {
        name: 0.2 * torch.randn(site.layout.initial()[name].shape, generator=draw).double()
        for name in site.layout.trainable
    }
    x = site.fetch(site.rows(0, [0], "train"))[0].flatten(1)
    return site.passes(), weights, x


def gaussian(outputs):
    mean, raw = outputs.chunk(2, -1)
    return Normal(mean, raw.exp().log1p() + 1e-4)


def layer(weights, name, x):
    return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def test_curls_loss_is_the_mixtures_bound_over_the_active_components():
    net, w, x = drawn({"kind": "curl", "components": 3})
    w["component.active"] = torch.tensor([True, True, False])
    q_y = Categorical(logits=layer(w, "cluster", x)[:, :2])
    expected = kl_divergence(q_y, Categorical(torch.ones(2).double()))
    for k in range(2):
        q = gaussian(linear(x, w["component.weight"][k], w["component.bias"][k]))
        z = q.mean + q.scale * normal(row_keys(x), 2, x.dtype)
        error = -Bernoulli(logits=layer(w, "decoder.fc1", z)).log_prob(x).sum(1)
        kl = kl_divergence(q, gaussian(w["component.prior"][k])).sum(1)
        expected += q_y.probs[:, k] * (error + kl)
    outputs = CURL().forward(net, w, x)
    torch.testing.assert_close(outputs[:, 0], expected)
    assert outputs[:, 1].tolist() == q_y.probs.argmax(1).tolist()


def test_curl_generates_from_components_in_proportion_to_their_use():
    weights = {
        "component.usage": torch.tensor([30.0, 10.0, 0.0]),
        "component.prior": torch.tensor([[0.0, -20], [1, -20], [2, -20]]),
        "decoder.fc1.weight": torch.ones(1, 1),
        "decoder.fc1.bias": torch.zeros(1),
    }
    made = CURL().sample_prior(weights, Draws(torch.tensor(1).int(), torch.float32), 4000).round()
    assert made.max() == 1
    assert float(made.mean()) == pytest.approx(0.25, abs=0.03)


def test_vases_loss_is_the_papers():
    options = {"gamma": 3, "capacity": 4, "ramp": 10, "environments": 2}
    vase = VASE(**options, encoder_proximity=5, decoder_proximity=7)
    (net, new, x), old = (
        drawn({"kind": "vase", **options}),
        drawn({"kind": "vase", **options}, 1)[1],
    )
    new["environment.mask"] = old["environment.mask"] = torch.tensor([[1.0, 0], [1, 1]]).double()

    def first_latent(weights, rows):
        q = gaussian(layer(weights, "posterior", rows))
        return Normal(q.mean[:, 0], q.scale[:, 0])

    def decoder(weights, z):
        return Bernoulli(logits=layer(weights, "decoder.fc1", z) + weights["environment.shift"][0])

    twin = Passes.of(net._single).random  # the draws that the step is about to make
    twin.key()
    z = twin.normal(6, 2)
    dreams = (twin.uniform(6, 64) < decoder(old, z).probs).double()
    now, then = first_latent(new, dreams), first_latent(old, dreams)
    kl = kl_divergence(first_latent(new, x), Normal(0.0, 1.0)).mean()
    expected = 100 - kl + 3 * (kl - 4 * (2 + 3) / 10) ** 2
    expected += 5 * ((now.mean - then.mean) ** 2 + (now.scale - then.scale) ** 2).mean()
    expected += 7 * kl_divergence(decoder(old, z), decoder(new, z)).sum(1).mean()

    inputs = nest("snapshot", old) | {"batch": torch.zeros(6), "steps": x.new_tensor(2)}
    share, loss = x.new_ones(len(x)) / len(x), x.new_tensor(100)
    step = Step(new, inputs, x, None, None, share, loss, torch.tensor(3), net, None)
    torch.testing.assert_close(vase.loss(step), expected)


def digits(learner, order, **keys):
    overrides = {"learner": learner, "tasks.order": [order], "evaluation.every": "end"}
    overrides |= {"model.hidden": [32], "model.latents": 8, "training.lr": 0.01}
    overrides |= {"training.steps": 30, "schedule.rounds_per_task": 2}
    return Federation(load_scenario("unsupervised-digits", overrides=overrides | keys)).play()


@pytest.fixture(scope="module")
def plain():
    return digits("finetune", [0, 1, 2])


def events(run, table):
    return dict(run.coordinator.final_models())[0].tables.get(table, [])


def test_curl_grows_with_each_new_digit_and_keeps_the_old_ones(plain):
    run = digits({"kind": "curl", "components": 5}, [0, 1, 2])
    assert [tuple(row.values()) for row in events(run, "components")] == [(3, 2), (5, 3)]
    assert fmean(run.scores()[:2]) < 0.85 * fmean(plain.scores()[:2])


def test_vase_finds_an_environment_for_each_new_digit_and_keeps_the_old_ones(plain):
    run = digits("vase", [0, 1, 2])
    moves = [(row["round"], row["environment"]) for row in events(run, "environments")]
    assert moves == [(3, 1), (5, 2)]
    assert fmean(run.scores()[:2]) < 0.85 * fmean(plain.scores()[:2])


@pytest.mark.parametrize(("kind", "table"), [("curl", "components"), ("vase", "environments")])
def test_a_new_task_with_the_same_digits_changes_nothing(kind, table):
    tasks = {"kind": "rotated", "count": 2, "degrees": 0}
    run = digits(kind, [0, 1], tasks=tasks, **{"training.steps": 3})
    assert run.coordinator.state.round == 4
    assert not events(run, table)


@pytest.mark.parametrize(
    ("learner", "own"),
    [
        ({"kind": "curl", "components": 2, "threshold": 1}, "component.active"),
        ({"kind": "vase", "environments": 2, "tolerance": 0.1}, "environment.active"),
    ],
)
def test_what_a_client_grows_stops_at_its_limit_and_is_never_sent(learner, own):
    model = {"model": {"kind": "vae", "hidden": [8], "latents": 2, "score": "cluster"}}
    run = Federation(Contract(learner=learner, overrides=LINEAR | model).scenario()).play()
    assert all(run.models()[str(client)][own].tolist() == [True, True] for client in range(3))
    sent = {name.partition(".")[0] for name in run.resolved.shared}
    assert sent - {"posterior"} == {"encoder", "decoder"}


@pytest.mark.parametrize("kind", ["curl", "vase"])
@pytest.mark.parametrize("keys", [{"model": "mlp"}, {"strategy": "fedweit"}])
def test_what_would_run_without_its_parts_is_refused(kind, keys):
    with pytest.raises(InputError, match="Use "):
        Federation(Contract(learner=kind, overrides=LINEAR).scenario(None, keys))
