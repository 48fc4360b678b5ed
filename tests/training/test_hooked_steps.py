"""The fast paths of a step that has hooks, against torch's own layers on one client at a time."""

from dataclasses import replace

import pytest
import torch

from fedcl.extend import Learner
from fedcl.methods.draws import Draws, hashed
from fedcl.training import batched_layers, pooling, products, scratch
from fedcl.training.step_passes import StepPasses
from fedcl.training.trainer import Trainer
from tests.training.rig import Federation, assert_agree, play, scenario

SHORT = {"steps": 2, "batch_size": 5}
ADAM = SHORT | {"optimizer": "adam"}


class Awkward(Learner):
    """Does with its passes all that the hook of a step may do."""

    def loss(self, step):
        with torch.no_grad():
            target = step.run(step.x + 1)
        later = step.run_later(step.x * step.random.uniform(1))
        further = step.run(step.x.flip(-1))
        further += later() * step.random.uniform(1)
        with torch.no_grad():
            first_loss = step.loss
        again = step.run(step.x).mul_(2)
        slope = torch.func.grad(lambda x: step.run(x).square().sum())(step.x)
        step = replace(step, loss=first_loss + step.weights["fc1.weight"].square().sum())
        by_row = (further - target + again).square().mean(1) + slope.flatten(1).square().sum(1)
        return step.loss + step.mean(by_row)


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, usual = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or usual(*given))
    return calls


@pytest.mark.parametrize(
    ("training", "dropout"), [({}, 0), (SHORT | {"momentum": 0.9}, 0), (ADAM, 0), (SHORT, 0.3)]
)
def test_a_hooks_passes_give_what_they_give_alone(training, dropout):
    awkward = scenario(
        model={"kind": "mlp", "hidden": [12], "dropout": dropout},
        strategy={"kind": "fedprox", "mu": 0.5},
        learner=Awkward(),
        training=training | {"lr": 0.01},
        schedule={"rounds_per_task": 1},
    )
    assert_agree(play(awkward), play(awkward, cohort=1), 1e-10)


def test_rows_that_wait_leave_the_draws_of_ones_own_model_as_they_are():
    own = scenario(model="nets:twice", learner="derpp", training=SHORT)
    assert Federation(own).context.net.joins_rows
    assert_agree(play(own), play(own, cohort=1), 1e-10)


@pytest.mark.parametrize(
    ("learner", "rows"), [("replay", [10]), ("er-ace", [10]), ("derpp", [15]), ("lwf", [5, 5])]
)
def test_further_rows_join_the_batch(monkeypatch, learner, rows):
    setting = "task" if learner == "lwf" else "class"
    run = Federation(scenario(learner=learner, tasks={"setting": setting}, training=SHORT)).play(2)
    passes = spy(monkeypatch, StepPasses, "_run")
    steps = spy(monkeypatch, Trainer, "step")
    run.play(3)
    assert steps
    assert [x.shape[1] for _, _, x in passes] == rows * len(steps)


def test_a_teacher_that_clients_share_takes_all_their_rows_at_once(monkeypatch):
    run = Federation(scenario(learner="lwf", training=SHORT)).play(2)
    passes = spy(monkeypatch, StepPasses, "_run")
    run.play(3)
    teachers = [(ctx.weights["fc1.weight"], x) for _, ctx, x in passes if not ctx.training]
    assert max(len(x) for _, x in teachers) > 1
    assert {len(weight) for weight, _ in teachers} == {1}


@pytest.mark.parametrize("most_rows", [pooling.MOST_ROWS, 0], ids=["pooled", "apart"])
def test_composed_weights_train_as_their_equation_does(monkeypatch, most_rows):
    monkeypatch.setattr(pooling, "MOST_ROWS", most_rows)
    monkeypatch.setattr(scratch, "SMALLEST_BYTES", 1)
    pools = spy(monkeypatch, pooling.PooledRows, "__rmatmul__")
    fedweit = scenario(
        model={"kind": "cnn", "channels": [3], "kernel": 3, "hidden": [8]},
        strategy={"kind": "fedweit", "attention_start": 0.3},
        learner="replay",
        training=SHORT | {"lr": 0.005},
        schedule={"rounds_per_task": 1},
    )
    assert_agree(play(fedweit), play(fedweit, cohort=1), 1e-10)
    assert {len(rows.pool) for rows, _ in pools} <= {2, 3}
    assert bool(pools) == bool(most_rows)


def test_scratch_memory_is_used_again_only_when_it_is_free():
    like = torch.zeros(300, 300)
    with scratch.reusing_scratch():
        first = scratch.scratch(like)
        place, row = first.data_ptr(), first[3]
        del first
        assert scratch.scratch(like).data_ptr() != place
        del row
        assert scratch.scratch(like, 290, 300).data_ptr() == place


def test_draws_are_the_same_in_numpy_and_in_torch():
    keys = torch.tensor([0, 7, 2**30 - 1], dtype=torch.int32)
    assert torch.equal(hashed(keys, 9), torch.func.vmap(lambda key: hashed(key, 9))(keys))
    # MurmurHash3's finaliser turns 1 into 0x514E28B7, and 0 into 0.
    assert hashed(keys[:1] + 1, 1).item() == 0x514E28B7
    assert Draws(keys[0], torch.float32, first=-2).key().item() == 0x514E28B7


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
class TestOneDnn:
    @pytest.fixture(autouse=True)
    def on_a_wide_amd(self, monkeypatch):
        monkeypatch.setattr(products, "mkl_is_narrow", lambda: True)

    def test_it_takes_only_large_products_in_float32(self):
        def suits(rows, inner, columns, dtype=torch.float32):
            left, right = torch.empty(1, rows, inner), torch.empty(1, inner, columns)
            return products.suits_onednn(left.to(dtype), right.to(dtype))

        assert suits(64, 784, 200)
        assert not suits(32, 784, 800)
        assert not suits(64, 200, 200)
        assert not suits(64, 784, 200, torch.float64)

    @pytest.mark.parametrize("keys", [{"learner": "replay"}, {"strategy": "fedweit"}])
    def test_it_changes_only_the_last_bits(self, monkeypatch, keys):
        small = scenario(
            training=SHORT | {"dtype": "float32", "momentum": 0.5, "lr": 0.005}, **keys
        )
        usual = play(small)
        monkeypatch.setattr(products, "SHORTEST_SIDE", 1)
        monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1)
        made = spy(monkeypatch, batched_layers, "product")
        assert_agree(play(small), usual, 1e-5)
        assert made
        assert all(products.suits_onednn(*pair) for pair in made)
