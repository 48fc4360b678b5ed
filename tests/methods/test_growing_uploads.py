"""Networks that grow, under federation."""

import pytest
import torch

import fedcl
from fedcl import InputError
from fedcl.learners.growth.gradmax import GradMax
from fedcl.methods import Server, Training, Update
from fedcl.methods.growth import caught_up, laid_over, out_of_bounds
from fedcl.network import WEIGHTS
from fedcl.strategies import FedAvg
from fedcl.testing import Contract
from fedcl.testing.federation import Federation
from fedcl.training.optimizers import Adam, OptimizerState

GRADMAX = {"kind": "gradmax", "units": 1, "every": 1}
GROWERS = {
    "pnn": "pnn",
    "dnc": {"kind": "dnc", "window": 1, "slope": 1},
    "den": {"kind": "den", "units": 3, "steps": 2},
    "gradmax": GRADMAX,
    "senn": {"kind": "senn", "every": 1, "ratio": 0, "candidates": 2, "steps": 1},
}


def start(learner, keys=None, strategy="fedavg"):
    return Federation(Contract(learner=learner, strategy=strategy).scenario(keys))


def tensors(**values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def plain(found):
    return {name: tensor.tolist() for name, tensor in found.items()}


def test_each_entry_is_the_mean_of_those_who_have_it():
    server = Server(tensors(w=[[9], [9], [9]], b=[9]), 2)
    wide = Update(0, {WEIGHTS: tensors(w=[[0, 2]], new=[5])}, examples=1)
    tall = Update(1, {WEIGHTS: tensors(w=[[4], [6]])}, examples=3)
    merged = FedAvg().merge(server, [wide, tall]).weights
    assert plain(merged) == {"w": [[3, 2], [6, 0], [9, 0]], "b": [9], "new": [5]}
    assert server.weights["w"].tolist() == [[9], [9], [9]]


def test_a_stale_update_is_discounted_where_the_server_has_a_value():
    stale = Update(0, {WEIGHTS: tensors(w=[4, 4])}, examples=1, staleness=3)
    assert plain(FedAvg().merge(Server(tensors(w=[0]), 1), [stale]).weights) == {"w": [2, 4]}


def test_a_download_reaches_the_common_part_and_then_what_was_just_grown():
    own, download = tensors(w=[0, 0], v=[0, 0], apart=[0]), tensors(w=[1], v=[1, 2, 3], apart=[1])
    common = {"w": own["w"], "v": own["v"][:1]}
    assert plain(laid_over(own, common, download)) == {"w": [1, 0], "v": [1, 0]}
    grown = own | tensors(v=[7, 7, 7, 7], new=[7])
    taken = caught_up(own, grown, grown, download | tensors(new=[4], later=[5]))
    assert plain(taken) == {"v": [7, 7, 3, 7], "new": [4]}


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({}, "no weights"),
        (tensors(v=[1]), "unknown"),
        (tensors(w=[1, 2, 3]), "within (2,)"),
        (tensors(w=[]), "within"),
        (tensors(w=[[1]]), "within"),
        ({"w": torch.ones(2)}, "float32"),
    ],
)
def test_an_upload_out_of_bounds_is_named(sent, words):
    assert words in out_of_bounds(sent, {"w": (2,)}, torch.float64)


class Unruly(GradMax):
    def room(self, client, layer):
        return 99 if client.id == 0 else 0


def test_a_client_that_outgrows_the_bounds_is_rejected():
    run = start(Unruly(kind="unruly", every=1, max_width=12)).play()
    assert "Client 0's update was rejected: in its 'weights', 'fc1.weight'" in run.notes
    assert len(run.weights["fc1.bias"]) == 12


def test_bytes_follow_the_growth():
    run = start(GRADMAX).play()
    sent = [row for row in run.tables["messages"] if row["client"] == 0]
    up, down = ([row["bytes"] for row in sent if row["direction"] == way] for way in ("up", "down"))
    unit = 8 * (64 + 1 + 10)
    assert [size - up[0] for size in up] == [0, unit, 2 * unit, 3 * unit]
    assert down == [up[0], *up[:-1]]


def test_a_client_that_was_away_takes_the_columns_that_others_trained():
    run = start("pnn", {"tasks.order": [[0, 1, 2]] * 3, "clients.join": [1, 1, 5]}).play(4)
    merged = run.weights
    late = run.play().models()["2"]
    assert all(torch.equal(late[name], tensor) for name, tensor in merged.items())
    assert any(name.startswith("column1/") for name in merged)


def test_fedprox_holds_a_further_tensor_too():
    def moved(mu):
        run = start("pnn", strategy={"kind": "fedprox", "mu": mu}).play(3)
        before = run.weights["column1/fc1.weight"]
        return (run.play().weights["column1/fc1.weight"] - before).norm()

    assert moved(20) < 0.8 * moved(0)


def test_inserted_layers_and_the_weight_behind_them_stay_with_their_client():
    learner = GROWERS["senn"] | {"least_gain": 1e-9, "max_layers": 1}
    run = start(learner, {"model.hidden": []}).play()
    assert "head.before1.weight" in run.models()["0"]
    assert list(run.exchanges()[-1][1].payload[WEIGHTS].entries) == ["head.bias"]
    assert "rejected" not in run.notes


@pytest.mark.parametrize("kind", GROWERS)
@pytest.mark.parametrize(
    "keys",
    [
        {"compression": {"up": [{"kind": "topk", "fraction": 0.1}, "int8"], "down": "topk"}},
        {
            "schedule": {"kind": "async", "buffer": 2},
            "clients.compute.examples_per_s": [100, 130, 40],
        },
        {"clients.sampling": {"kind": "uniform", "per_round": 1}, "schedule.rounds_per_task": 3},
    ],
    ids=["codecs", "async", "sampled"],
)
def test_it_runs_where_clients_and_server_hold_different_shapes(kind, keys):
    run = start(GROWERS[kind], keys, "fedprox").play()
    assert "rejected" not in run.notes
    sizes = [sum(map(torch.numel, model.values())) for model in run.models().values()]
    assert max(sizes) > run.resolved.layout.parameters


@pytest.mark.parametrize("kind", ["dnc", "senn"])
def test_it_grows_beside_replay(kind):
    run = start([GROWERS[kind], {"kind": "replay", "size": 20}]).play()
    assert "rejected" not in run.notes
    assert len(run.weights["fc1.bias"]) > 12


def test_feddf_is_sent_the_whole_network():
    strategy = {"kind": "feddf", "steps": 2}
    run = start(GRADMAX, {"data.server_fraction": 0.1}, strategy).play()
    assert "rejected" not in run.notes
    assert run.exchanges()[-1][1].payload[WEIGHTS].entries["fc1.bias"].shape == (15,)


@pytest.mark.parametrize("kind", ["pnn", "den", "gradmax"])
def test_a_run_that_grew_takes_a_further_task(kind, tmp_path):
    def scenario(tasks):
        permuted = {"kind": "permuted", "count": tasks, "setting": "task", "order": "shared"}
        keys = {"tasks": permuted, "schedule.rounds_per_task": 1, "training.steps": 2}
        return Contract(learner=GROWERS[kind]).scenario(keys)

    fedcl.run(scenario(2), tmp_path / "run")
    result = fedcl.resume(tmp_path / "run", extend=scenario(3))
    assert not any("rejected" in note for note in result.summary["notes"])
    for task in range(3):
        logits = result.model(client=0, task=task)(torch.zeros(1, 1, 8, 8))
        assert logits.isfinite().nonzero()[:, 1].tolist() == [*range(10 * task, 10 * task + 10)]


class Derived(FedAvg):
    pass


@pytest.mark.parametrize(
    ("learner", "strategy", "keys", "key"),
    [
        *(("dnc", kind, {}, "learner") for kind in ("scaffold", "fedcurv", "fedbuff", "gossip")),
        ("dnc", "flower:FedAdam", {}, "learner"),
        ("dnc", Derived(), {}, "learner"),
        ("den", "feddf", {"data.server_fraction": 0.1}, "learner"),
        (["dnc", "ewc"], "fedavg", {}, "learner"),
        (["dnc", "gradmax"], "fedavg", {}, "learner"),
        (["pnn", "replay"], "fedavg", {}, "learner"),
        ("pnn", "fedavg", {"tasks.setting": "class"}, "tasks.setting"),
        ("den", "fedavg", {"model.batch_norm": True}, "model"),
        ("senn", "fedavg", {"model": "cnn"}, "model"),
        ("gradmax", "fedavg", {"model.hidden": []}, "model"),
        ("dnc", "fedavg", {"model.freeze": "fc1"}, "model.freeze"),
    ],
)
def test_what_has_no_meaning_is_refused_with_advice(learner, strategy, keys, key):
    with pytest.raises(InputError, match=r"[Uu]se ") as refusal:
        start(learner, keys, strategy)
    assert refusal.value.key == key


def test_moments_carry_over_to_a_tensor_that_grew():
    moments = OptimizerState(3, [tensors(w=[[1, 2]]), tensors(w=[[3, 4]])])
    adam = Adam(Training(optimizer="adam"), 0.1, {"w": torch.ones(1, 2, 3)}, [moments])
    assert adam.slots[1]["w"].tolist() == [[[3, 4, 0], [0, 0, 0]]]
