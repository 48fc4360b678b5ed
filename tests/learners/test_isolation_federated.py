"""What isolating learners freeze, share and refuse when there are several clients."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedcl import InputError
from fedcl.client.round import ClientRound
from fedcl.inference.predictor import Predictor
from fedcl.methods import Learner
from tests.training.rig import Federation, play, scenario

LEARNERS = {
    "hat": {"kind": "hat"},
    "packnet": {"kind": "packnet", "retraining_steps": 2},
    "pathnet": {"kind": "pathnet", "modules": 4, "active": 2},
    "lora": {"kind": "lora", "rank": 2},
}
MLP = {"kind": "mlp", "hidden": [12, 12], "batch_norm": True}
CNN = {"kind": "cnn", "channels": [4], "kernel": 3, "hidden": [8], "batch_norm": True}
SHARED = {"order": [[0, 1, 2]] * 3}
BASE = {"fc1.weight", "fc1.bias"}


def outputs(run, model):
    x = run.data(0, 0)[0]
    return Predictor(run.resolved.layout, run.resolved.methods, run.models()[model])(x)


def sent(run, round_):
    """The names in each client's download and upload."""
    return {
        job.client: (set(job.payload["weights"].entries), set(reply.payload["weights"].entries))
        for job, reply in run.exchanges()
        if job.round == round_
    }


@pytest.mark.parametrize(
    ("kind", "model"),
    [(kind, MLP) for kind in LEARNERS] + [(kind, CNN) for kind in ("hat", "packnet", "lora")],
)
def test_an_old_tasks_outputs_stay_exactly_as_they_were_under_fedavg(kind, model):
    training = {"momentum": 0.9, "weight_decay": 0.01, "optimizer_state": "run"}
    orders = {"order": [[0, 1, 2], [0, 2, 1], [1, 0, 2]]}
    run = Federation(scenario(learner=LEARNERS[kind], model=model, training=training, tasks=orders))
    ended = {}
    for position in (0, 1):
        run.play(2 * position + 2)
        ended |= {f"{c}/{position}": outputs(run, f"{c}/{position}") for c in range(3)}
    latest = outputs(run, "0")
    run.play()
    assert not torch.equal(outputs(run, "0"), latest)
    assert all(torch.equal(outputs(run, name), before) for name, before in ended.items())


@pytest.mark.parametrize("kind", LEARNERS)
def test_so_they_do_when_clients_miss_rounds(kind):
    clients = {"sampling": {"per_round": 2}}
    run = Federation(scenario(learner=LEARNERS[kind], tasks=SHARED, clients=clients)).play(4)
    moved_on = [c for c in range(3) if run.state(c).position == 1]
    before = {c: outputs(run, f"{c}/0") for c in moved_on}
    run.play()
    assert len(before) >= 2
    assert all(torch.equal(outputs(run, f"{c}/0"), own) for c, own in before.items())


@pytest.mark.parametrize("kind", ["hat", "packnet", "pathnet"])
def test_a_client_that_joins_late_leaves_the_earlier_tasks_places_alone(kind):
    clients = {"join": [1, 1, 4]}
    run = Federation(scenario(learner=LEARNERS[kind], tasks=SHARED, clients=clients)).play(3)
    taken, merged = run.weights["fc1.weight:owner"] == 1, run.weights["fc1.weight"]
    late = run.play(5).state(2).weights["fc1.weight"]
    assert 0 < taken.sum() < taken.numel()
    assert torch.equal(late[taken], merged[taken])
    assert not torch.equal(late[~taken], merged[~taken])


@pytest.mark.parametrize("kind", ["packnet", "pathnet"])
def test_clients_claim_the_same_places(kind):
    run = play(scenario(learner=LEARNERS[kind]))
    owners = [run.state(client).weights["fc1.weight:owner"] for client in range(3)]
    assert owners[0].unique().numel() > 1
    assert all(torch.equal(own, owners[0]) for own in owners)


def test_a_learned_base_travels_in_its_task_and_once_more_to_each_client():
    run = play(scenario(learner=LEARNERS["lora"], tasks=SHARED, clients={"join": [1, 1, 4]}))
    rest = set(run.weights) - BASE
    whole, last, without = (rest | BASE, rest | BASE), (rest | BASE, rest), (rest, rest)
    assert sent(run, 2) == {0: whole, 1: whole}
    assert sent(run, 3) == {0: last, 1: last}
    assert sent(run, 4) == {0: without, 1: without, 2: last}
    assert sent(run, 5) == dict.fromkeys(range(3), without)
    for client in range(3):
        assert all(torch.equal(run.state(client).weights[n], run.weights[n]) for n in BASE)
    size = {
        row["round"]: row["bytes"] for row in run.tables["messages"] if row["direction"] == "up"
    }
    assert size[2] - size[6] == pytest.approx(8 * (64 * 12 + 12), abs=200)


def test_a_client_that_comes_late_to_a_task_takes_up_the_merged_adapter():
    run = Federation(scenario(learner=LEARNERS["lora"])).play(2)
    ended = run.state(2)
    job = next(job for job, _ in run.play().exchanges() if job.round == 4 and job.client == 2)
    client = ClientRound(run.context, 2, ended)
    client.receive({"weights": job.payload["weights"].entries}, 1)
    merged = job.payload["weights"].entries["lora_b/fc1.weight"]
    assert merged.any()
    assert torch.equal(client.weights["lora_b/fc1.weight"], merged)


@pytest.mark.parametrize("freeze", [[], ["fc1"]])
@pytest.mark.parametrize("strategy", ["fedavg", "fedbuff"])
def test_a_given_base_never_travels_or_changes(tmp_path, freeze, strategy):
    base = {"fc1.weight": torch.linspace(-0.1, 0.1, 768).view(12, 64), "fc1.bias": torch.ones(12)}
    head = {"head.weight": torch.ones(10, 12).tril(), "head.bias": torch.zeros(10)}
    save_file(base | head, tmp_path / "base.safetensors")
    model = {"hidden": [12], "weights": str(tmp_path / "base.safetensors"), "freeze": freeze}
    run = play(scenario(learner=LEARNERS["lora"], model={"kind": "mlp"} | model, strategy=strategy))
    assert not any(BASE & (down | up) for r in range(1, 5) for down, up in sent(run, r).values())
    for position in (0, 1):
        change = run.models()[f"0/{position}"]["fc1.weight"] - base["fc1.weight"]
        assert torch.linalg.matrix_rank(change, atol=1e-12) == 2


@pytest.mark.parametrize(
    ("learner", "sections", "reason"),
    [
        ("hat", {"strategy": "gossip"}, "common download"),
        ("packnet", {"strategy": "fedspace"}, "one global model"),
        (["lora", "cumulative"], {}, "its own way"),
        (["expert-gate", "ewc"], {}, "its own way"),
        ("packnet", {"tasks": {"setting": "class"}}, "expert-gate"),
        ("lora", {"schedule": {"kind": "async"}}, "different tasks"),
        ("hat", {"schedule": {"boundaries": "progress"}}, "different tasks"),
        (
            "packnet",
            {"schedule": {"boundaries": {"kind": "listed", "rounds": [[1, 2], [2, 1], [2, 1]]}}},
            "different tasks",
        ),
        ("pathnet", {"model": CNN}, "packnet"),
        ("pathnet", {}, "12 units cannot be cut into 16"),
        ("lora", {"model": {"kind": "mlp", "hidden": []}}, "hidden layers"),
        ("sharpening", {"model": {"kind": "mlp", "hidden": []}}, "hidden layers"),
        ("hat", {"model": {"kind": "made"}, "data": {"binarize": True}}, "labels or targets"),
    ],
)
def test_what_has_no_meaning_is_refused(learner, sections, reason):
    with pytest.raises(InputError, match=reason):
        Federation(scenario(learner=learner, **sections))


def test_clients_that_learn_alone_need_not_be_in_step():
    sections = {"strategy": "local", "schedule": {"boundaries": "progress"}}
    assert len(play(scenario(learner=LEARNERS["packnet"], **sections)).scores()) == 6


class Adding(Learner):
    name: str = "shift"

    def added_tensors(self, layout):
        return {self.name: torch.zeros(10), "count": nn.Buffer(torch.ones(1))}

    def effective(self, weights, inputs):
        return {"head.bias": weights["head.bias"] + weights["shift"] * weights["count"]}


def test_added_tensors_are_trained_merged_and_saved():
    run = play(scenario(learner=Adding()))
    model, first = run.models()["global"], run.resolved.layout.initial()["head.bias"]
    assert model["shift"].any()
    torch.testing.assert_close(model["shift"], model["head.bias"] - first)  # the same gradients
    assert model["count"].tolist() == [1]
    with pytest.raises(InputError, match="that name is taken"):
        Federation(scenario(learner=Adding(name="fc1.bias")))
