import shutil

import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.runner.simulation import launch, relaunch, resume
from fedcl.scenario import dump_scenario
from fedcl.server import checkpoint
from tests.server.interruptions import (
    Crash,
    Watch,
    assert_same,
    contents,
    crash,
    models,
    shipped,
    stateful,
    table,
)
from tests.strategies.test_contract import CASES


def steady(schedule="sync", **changes):
    return stateful(schedule, **{"clients__dropout": 0, "checkpoint__every": "auto"} | changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return launch(steady(), tmp_path_factory.mktemp("finished"), device="cpu").path


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def extend(out, scenario, watch=None):
    return relaunch(out, extend=scenario, device="cpu", watch=watch or Watch())


def test_an_added_task_gives_the_run_that_had_it_from_the_start(out, tmp_path):
    longer, file = steady(tasks__count=3), tmp_path / "next-month.yaml"
    file.write_text(dump_scenario(longer))
    assert main(["resume", str(out), "--extend", str(file), "--device", "cpu"]) == 0
    whole = launch(longer, tmp_path / "whole", device="cpu").path
    torch.testing.assert_close(models(out), models(whole), rtol=0, atol=0)
    assert table(out, "messages") == table(whole, "messages")
    assert fedcl.load_run(out).summary["tasks"] == fedcl.load_run(whole).summary["tasks"]
    assert fedcl.load_run(out).scenario.tasks == longer.tasks


@pytest.mark.parametrize(("name", "last"), [("expert-gate", 1), ("lwf", 2), ("dgr", 2)])
def test_a_model_that_a_learner_kept_serves_after_outputs_are_added(name, last, tmp_path):
    def scenario(*rounds):
        tasks = {"kind": "permuted", "count": len(rounds), "setting": "task", "order": "shared"}
        keys = {"tasks": tasks, "schedule.rounds_per_task": rounds, "data.test_fraction": 0.9}
        return CASES[name].scenario(after=keys)

    launch(scenario(1, 1), tmp_path, device="cpu")
    extend(tmp_path, scenario(1, last, 1))
    assert [row["clients"] for row in table(tmp_path, "rounds")] == ["3"] * (2 + last)


@pytest.mark.parametrize("schedule", ["sync", "async"])
def test_added_rounds_follow_the_old_rows(schedule, tmp_path):
    launch(steady(schedule), tmp_path, device="cpu")
    before = contents(tmp_path)
    extend(tmp_path, steady(schedule, schedule__rounds_per_task=[3, 5]))
    assert [row["round"] for row in table(tmp_path, "rounds")] == list("12345678")
    after = contents(tmp_path)
    for name in ("rounds.csv", "evaluations.csv", "messages.csv"):
        assert after[name].startswith(before[name])
    assert after["model.safetensors"] != before["model.safetensors"]


def test_an_added_client_joins_the_others_where_they_are(out):
    speeds = {"examples_per_s": [100, 170, 310, 60, 90]}
    more = steady(clients__count=5, clients__compute=speeds, schedule__rounds_per_task=[3, 5])
    result = extend(out, more, watch := Watch())
    assert {row["round"] for row in table(out, "messages") if row["client"] == "4"} & {"7", "8"}
    assert (result.summary["rounds"], result.summary["scored"]["clients"]) == (8, 5)
    assert watch.said("rows are dealt again")


ADDED_CLASSES = {
    "fedcurv": lambda n: steady(tasks={"kind": "permuted", "count": n, "setting": "task"}),
    "fedweit": lambda n: shipped("fedweit-digits", tasks__per_client=n, model__hidden=[8]),
}


@pytest.mark.parametrize("name", ADDED_CLASSES)
def test_a_task_may_bring_classes(name, tmp_path):
    launch(ADDED_CLASSES[name](1), tmp_path, device="cpu")
    before = models(tmp_path)
    result = extend(tmp_path, ADDED_CLASSES[name](2))
    assert result.summary["metrics"]["forgetting"] is not None
    if name == "fedcurv":
        heads = (m["model.safetensors"]["head.bias"] for m in (before, models(tmp_path)))
        assert tuple(map(len, heads)) == (10, 20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks__count": 3, "training__lr": 0.5}, r"training\.lr: was 0\.01 and is now 0\.5"),
        ({"tasks__count": 3, "seed": 9}, "seed: was"),
        ({"tasks__count": 1}, "tasks that have been learned would change"),
        ({"schedule__rounds_per_task": 4}, "Only each client's last task"),
        ({"schedule__rounds_per_task": [3, 2]}, "rounds that have been run"),
        ({"clients__count": 3, "clients__compute": {"examples_per_s": [100, 170, 310]}}, "clients"),
    ],
)
def test_any_other_change_is_refused_and_nothing_is_touched(changes, message, out):
    before = contents(out)
    with pytest.raises(InputError, match=message):
        extend(out, steady(**changes))
    assert contents(out) == before


def test_the_same_scenario_adds_nothing(out):
    before = contents(out)
    extend(out, steady(), watch := Watch())
    assert watch.said("adds nothing")
    assert contents(out) == before


def test_an_unfinished_run_is_not_extended(tmp_path):
    with pytest.raises(Crash):
        launch(steady(), tmp_path, device="cpu", watch=Watch({2: crash}))
    with pytest.raises(InputError, match="only a finished run"):
        extend(tmp_path, steady(tasks__count=3))


def test_a_run_without_checkpoints_is_not_extended(tmp_path):
    launch(steady(checkpoint__every="never"), tmp_path, device="cpu")
    with pytest.raises(InputError, match="no checkpoint to extend"):
        extend(tmp_path, steady(checkpoint__every="never", tasks__count=3))


@pytest.mark.parametrize("moment", ["before its first checkpoint", "in a round"])
def test_an_extension_that_crashes_is_resumed_like_any_run(moment, tmp_path, monkeypatch):
    longer = ADDED_CLASSES["fedcurv"](2)
    first = launch(ADDED_CLASSES["fedcurv"](1), tmp_path / "first", device="cpu").path
    whole = extend(shutil.copytree(first, tmp_path / "whole"), longer).path
    with monkeypatch.context() as patch:
        if moment != "in a round":
            patch.setattr(checkpoint, "save", lambda *_: crash())
        with pytest.raises(Crash):
            extend(first, longer, Watch({5: crash}))
    resume(first, device="cpu")
    assert_same(first, whole)


def test_a_lost_last_checkpoint_is_made_again(out, finished):
    (max((out / "checkpoint").iterdir()) / "state.safetensors").unlink()
    with pytest.raises(InputError, match="Resume it as it is first"):
        extend(out, steady(tasks__count=3))
    relaunch(out, device="cpu", watch=Watch())
    assert_same(out, finished)
    assert extend(out, steady(tasks__count=3)).summary["rounds"] == 9
