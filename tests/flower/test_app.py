"""A user's Flower app: plain clients, mods and wrappers, nodes that come and go, and mistakes."""

import math

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower
from torch import nn
from torch.utils.data import TensorDataset

from fedcl import InputError, RunError, load_run, load_scenario
from fedcl.flower import client_app
from fedcl.strategies import STRATEGIES, TARGET, FedAvg, FedCurv, FedProx, FedWeIT
from tests.flower.rig import Grid


def record(**tensors):
    return ArrayRecord({name: torch.as_tensor(value) for name, value in tensors.items()})


def plain(answer):
    """Node p has 10 + 20 p examples, and replies with the arrays `answer(p, sent)`."""
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def reply(message, context):
        p, sent = context.node_config["partition-id"], message.content["arrays"]
        metrics = MetricRecord({"num-examples": 10 + 20 * p, "loss": 4.0 * (p + 1)})
        return Message(
            RecordDict({"arrays": answer(p, sent), "metrics": metrics}), reply_to=message
        )

    return app


FOUR_AND_EIGHT = plain(lambda p, sent: record(w=[4.0 * (p + 1)]))


def first(result):
    return result.arrays["w"].numpy().tolist()


@pytest.mark.parametrize(("kind", "expected"), [("fedavg", 7), ("fedprox", 7), ("fedbuff", 6)])
def test_plain_clients_work_where_only_weights_travel(kind, expected):
    grid = Grid(FOUR_AND_EIGHT, FOUR_AND_EIGHT)
    result = STRATEGIES.build(kind).start(grid, record(w=[1.0]), num_rounds=1)
    assert first(result) == pytest.approx([expected])
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(7)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(7)


def test_plain_clients_are_told_mu_and_the_task():
    grid, config = Grid(FOUR_AND_EIGHT), ConfigRecord({"rounds-per-task": 2, "lr": 0.1})
    FedProx(mu=0.3).start(grid, record(w=[1.0]), num_rounds=3, train_config=config)
    assert [m.content["config"]["position"] for m in grid.trained()] == [0, 0, 1]
    assert {"proximal-mu": 0.3, "lr": 0.1}.items() <= dict(
        grid.trained()[0].content["config"]
    ).items()


@pytest.mark.parametrize("bad", [[math.nan], [1.0, 2.0]])
def test_a_bad_reply_is_left_out_and_only_bad_replies_raise(bad):
    app = plain(lambda p, sent: record(w=bad if p else [4.0]))
    assert first(FedAvg().start(Grid(app, app), record(w=[1.0]), num_rounds=1)) == [4]
    with pytest.raises(RunError, match=r"no update of round 1 can be used.*(NaN|has the shape)"):
        FedAvg().start(Grid(plain(lambda p, sent: record(w=bad))), record(w=[1.0]))


@pytest.mark.parametrize("strategy", [FedCurv, FedWeIT])
def test_a_strategy_that_needs_its_clients_says_so(strategy):
    with pytest.raises(RunError, match=r"fedcl\.flower\.client_app"):
        strategy().start(Grid(FOUR_AND_EIGHT), record(w=[1.0]))


def model():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))


def tasks(context):
    draw = torch.Generator().manual_seed(context.node_config["partition-id"])

    def rows(count, task):
        y = torch.randint(3, (count,), generator=draw)
        return TensorDataset(
            torch.eye(4)[y + task] * 3 + torch.randn(count, 4, generator=draw) / 9, y
        )

    return [(rows(60, task), rows(20, task)) for task in range(2)]


def app(strategy="fedavg", **options):
    return client_app(strategy, **{"model": model, "tasks": tasks, "device": "cpu"} | options)


@pytest.fixture
def initial():
    torch.manual_seed(0)
    return ArrayRecord(model().state_dict())


def loaded(arrays):
    module = model()
    module.load_state_dict(arrays.to_torch_state_dict())
    return module


def flat(arrays):
    return nn.utils.parameters_to_vector(loaded(arrays).parameters()).detach()


def test_one_full_batch_is_a_step_of_a_plain_loop(initial):
    grid = Grid(app(training={"lr": 0.5, "batch_size": "full"}))
    result, module = FedAvg().start(grid, initial, num_rounds=1), loaded(initial)
    x, y = tasks(grid.contexts[900])[0][0].tensors
    loss = nn.functional.cross_entropy(module(x), y)
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    torch.testing.assert_close(flat(result.arrays), flat(ArrayRecord(module.state_dict())))
    assert result.train_metrics_clientapp[1]["train_loss"] == pytest.approx(loss.item())


def test_evaluate_fn_sees_each_rounds_model(initial):
    seen = []
    result = FedAvg(fraction_evaluate=0).start(
        Grid(app()), initial, 2, evaluate_fn=lambda round, arrays: seen.append(flat(arrays))
    )
    assert [len(seen), result.evaluate_metrics_clientapp] == [3, {}]
    assert seen[0].equal(flat(initial))
    assert seen[2].equal(flat(result.arrays))


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_flowers_clipping_wrappers_and_mods_bound_the_update(side, initial):
    wrapper = getattr(flower, f"DifferentialPrivacy{side}SideFixedClipping")
    node = app(training={"lr": 0.5}, train_mods=[fixedclipping_mod] * (side == "Client"))
    result = wrapper(FedAvg(), 0.0, 0.01, 1).start(Grid(node), initial, num_rounds=1)
    assert (flat(result.arrays) - flat(initial)).norm() == pytest.approx(0.01, rel=1e-3)


def test_the_next_round_starts_from_what_a_wrapper_made_of_the_model(initial):
    grid = Grid(app())
    noisy = flower.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 1)
    seen = []
    noisy.start(grid, initial, 2, evaluate_fn=lambda round, arrays: seen.append(flat(arrays)))
    assert flat(grid.trained()[1].content["arrays"]).equal(seen[1])


def test_plain_clients_can_train_beside_client_app(initial):
    echo = plain(lambda p, sent: sent)
    alone = FedAvg().start(Grid(app()), initial, num_rounds=1)
    both = FedAvg().start(Grid(app(), echo), initial, num_rounds=1)
    step, diluted = (flat(result.arrays) - flat(initial) for result in (alone, both))
    torch.testing.assert_close(diluted, step * 60 / (60 + 30))


def test_nodes_may_come_late_and_lose_their_state(initial, caplog):
    node, strategy = app("fedweit"), FedWeIT()
    grid = Grid(node, node)

    def after(round, arrays):
        if round == 1:
            grid.connect(5, node, partition=2)
        if round == 2:  # The SuperNode of partition 0 restarts.
            del grid.apps[900]
            grid.connect(6, node, partition=0)
        if round == 3:  # And this one keeps its id.
            grid.connect(899, node, partition=1)

    config = ConfigRecord({"rounds-per-task": 3})
    result = strategy.start(grid, initial, 6, train_config=config, evaluate_fn=after)
    nodes = [
        [m.metadata.dst_node_id for m in grid.trained() if m.content["config"]["server-round"] == r]
        for r in (1, 2, 6)
    ]
    assert nodes == [[900, 899], [900, 899, 5], [6, 899, 5]]
    for client in (0, 1):
        assert f"Client {client} has lost its state, and starts afresh" in caplog.text
    assert list(result.evaluate_metrics_clientapp) == [1, 2, 3, 4, 5, 6]


def test_a_lost_reply_is_rolled_back(initial):
    """Client 1 ends alike, whether its second job never arrived or the reply to it was lost."""

    def play(trains):
        node = app("fedweit")

        def unlucky(message, context):
            config = message.content["config"]
            lost = message.metadata.message_type == "train" and config["server-round"] == 2
            reply = node(message, context) if trains or not lost else None
            return None if lost else reply

        return flat(FedWeIT().start(Grid(node, unlucky), initial, num_rounds=3, quorum=1).arrays)

    assert play(trains=True).equal(play(trains=False))


def failing(context):
    raise FileNotFoundError("rows.csv")


def labelled(y):
    return lambda context: [(TensorDataset(torch.ones(2, 4), torch.tensor(y)), [])]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strategy": FedProx(mu=0.5)}, 'class is "FedProx", and the server has "FedAvg"'),
        ({"tasks": failing}, "tasks fail with FileNotFoundError. Its own log"),
        ({"tasks": lambda context: tasks(context)[0]}, r"one \(train, test\) pair for each task"),
        ({"tasks": labelled([0, 3])}, "a label 3, and the model has 3 outputs"),
        ({"tasks": labelled([0, 0.5])}, "whole number"),
        ({"model": lambda: nn.Linear(5, 3)}, "model fails with RuntimeError"),
        ({"model": lambda: nn.Linear(4, 3)}, "initial weights do not fit"),
        ({"training": {"lr": 1e30}}, "NaN or inf"),
    ],
)
def test_a_mistake_on_the_nodes_raises_on_the_server(options, cause, initial):
    with pytest.raises(RunError, match=cause):
        FedAvg().start(Grid(app(**options)), initial, num_rounds=2)


def test_a_node_with_other_settings_is_left_out_or_missed(initial, caplog):
    FedAvg().start(Grid(app(), app(seed=1)), initial, num_rounds=1)
    assert "Node 899 is left out: seed is 1, and the first node has 0" in caplog.text
    with pytest.raises(RunError, match=r"1 of 2 nodes can take part.*seed is 1"):
        FedAvg().start(Grid(app(), app(seed=1)), initial, min_available_nodes=2)


def test_a_node_cannot_make_the_server_import_code(initial):
    node = app(compression={"up": "fedcl.network.codecs.cast:Float16"})
    with pytest.raises(RunError, match="codec of your own"):
        FedAvg().start(Grid(node), initial)
    result = FedAvg().start(
        Grid(node), initial, 1, compression={"up": "fedcl.network.codecs.cast:Float16"}
    )
    sizes = result.train_metrics_clientapp[1]
    assert sizes["up_bytes"] < sizes["down_bytes"]


def test_mistakes_on_the_server_are_named(initial):
    with pytest.raises(RunError, match="for 3 nodes, and 1 came"):
        FedAvg(min_available_nodes=3).start(Grid(app()), initial, timeout=0.01)
    with pytest.raises(InputError, match="fraction_train"):
        FedAvg().start(Grid(app()), initial, fraction_trian=0.5)
    with pytest.raises(InputError, match="rounds-per-task"):
        FedAvg().start(Grid(app()), initial, train_config=ConfigRecord({"rounds-per-task": 0}))
    with pytest.raises(InputError, match="one strategy object"):
        FedAvg().start(Grid(app()), initial, train_config=ConfigRecord({"position": 1}))
    with pytest.raises(InputError, match="Pass `model=`"):
        TARGET().start(
            Grid(app("target")), initial, 2, train_config=ConfigRecord({"rounds-per-task": 1})
        )
    with pytest.raises(InputError, match="unknown key"):
        load_scenario({"data": "digits", "strategy": {"kind": "fedavg", "fraction_train": 0.5}})
    with pytest.raises(InputError, match=r"training\.lrr"):
        app(training={"lrr": 1})


def test_a_round_that_most_nodes_failed_is_played_again_and_never_merged_from_one(initial):
    failures = {1: 2, 2: 2}

    def flaky(message, context):
        node = context.node_config["partition-id"]
        if message.metadata.message_type == "train" and failures.get(node):
            failures[node] -= 1
            raise OSError("the disk is full")
        return node_app(message, context)

    node_app = app()
    result = FedAvg().start(Grid(flaky, flaky, flaky), initial, num_rounds=2)
    unbroken = FedAvg().start(Grid(app(), app(), app()), initial, num_rounds=2)
    assert flat(result.arrays).equal(flat(unbroken.arrays))
    failures.update({1: 99, 2: 99})
    with pytest.raises(RunError, match=r"needs 2 of its 3 clients.*the disk is full"):
        FedAvg().start(Grid(flaky, flaky, flaky), initial, num_rounds=2)


def test_with_a_folder_a_new_server_and_restarted_nodes_end_as_unbroken_ones(initial, tmp_path):
    def play(folder, evaluate_fn=None):
        node = app("fedcurv", state=folder / "state")
        config = ConfigRecord({"rounds-per-task": 2})
        options = {"train_config": config, "evaluate_fn": evaluate_fn, "out": folder / "out"}
        return FedCurv().start(Grid(node, node), initial, 4, **options)

    def power_cut(round, arrays):
        if round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(tmp_path / "cut", power_cut)
    resumed = play(tmp_path / "cut")
    whole = play(tmp_path / "whole")
    assert flat(resumed.arrays).equal(flat(whole.arrays))
    assert resumed.evaluate_metrics_clientapp[1] == whole.evaluate_metrics_clientapp[4]
    run = load_run(tmp_path / "cut" / "out")
    assert (run.summary["status"], run.summary["rounds"]) == ("finished", 4)
    assert run.metrics["final"] == pytest.approx(whole.evaluate_metrics_clientapp[4]["accuracy"])
    assert "fedcurv" in (run.path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match=r"holds another run: strategy\.kind"):
        FedAvg().start(Grid(app(), app()), initial, out=run.path)
    with pytest.raises(InputError, match="Flower app"):
        run.model()


class Unreliable:
    """A node that loses its replies to so many of the next training messages."""

    def __init__(self):
        self.app = app()
        self.losses = 0

    def __call__(self, message, context):
        if message.metadata.message_type == "train" and self.losses:
            self.losses -= 1
            return None
        return self.app(message, context)


@pytest.mark.parametrize("new_server", [False, True])
def test_a_call_that_follows_a_failed_one_keeps_its_rounds(new_server, initial, tmp_path):
    node, strategy = Unreliable(), FedAvg()
    grid = Grid(node)
    options = {"train_config": ConfigRecord({"rounds-per-task": 4}), "out": tmp_path}

    def break_down(round, arrays):
        node.losses = 5 * (round == 2)  # four in the first call, and one in the second

    with pytest.raises(RunError, match="too few answered"):
        strategy.start(grid, initial, 4, evaluate_fn=break_down, **options)
    result = (FedAvg() if new_server else strategy).start(grid, initial, 2, **options)
    assert flat(result.arrays).equal(flat(FedAvg().start(Grid(app()), initial, 4).arrays))


def test_a_round_waits_for_the_nodes_that_have_a_task_in_it(initial):
    short = app(tasks=lambda context: tasks(context)[:1])
    grid, strategy = Grid(short, short, app()), FedAvg()
    arrays = strategy.start(grid, initial, 1).arrays
    longest = grid.apps.pop(898)
    with pytest.raises(RunError, match="0 of 1 nodes can take part"):
        strategy.start(grid, arrays, 1, timeout=0.01)
    grid.apps[898] = longest
    assert not flat(strategy.start(grid, arrays, 1).arrays).equal(flat(arrays))
