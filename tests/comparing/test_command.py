import csv
import json
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import fedcl
from fedcl.cli import main
from fedcl.comparing import executor
from fedcl.comparing.folders import folder_name
from fedcl.comparing.grid import Variant
from fedcl.comparing.planning import plan_runs
from fedcl.comparing.worker import _Silent

SCENARIO = """\
name: "[bold]x[/red]"
seed: 5
data: digits
tasks: {kind: split, count: 2, setting: task}
clients: {count: 2}
model: {hidden: [8]}
training: {batch_size: full}
schedule: {rounds_per_task: 2}
methods:
  typo: {learner: {kind: ewc, strenght: 1}}
  dies: {model: "own:dies"}
"""
OWN = """\
import multiprocessing, os, torch

def dies(input_shape, outputs):
    if multiprocessing.parent_process():
        os._exit(7)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, outputs))
"""
EDITED = """\
def net(input_shape, outputs):
    layers = torch.nn.Linear(64, 3), torch.nn.Tanh(), torch.nn.Linear(3, outputs)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)

def units():
    from sizes import hidden
    return hidden.UNITS
"""


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    Path("mine.yaml").write_text(SCENARIO)
    Path("own.py").write_text(OWN)

    def compare(line, scenario="mine.yaml"):
        words = f"compare {scenario} --jobs 1 --device cpu {line} --out out".split()
        return main(words), *capsys.readouterr()

    return compare


def table():
    with Path("out/comparison.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def folders(pattern="*"):
    return sorted(file.parent for file in Path("out").glob(f"{pattern}/scenario.yaml"))


def test_the_table_holds_the_figures_of_ordinary_runs(compare):
    status, out, _ = compare("--method fedavg local --seeds 2 --target 0 --baseline local")
    fedavg, local = table()
    alone = [fedcl.run("mine.yaml", method="fedavg", seed=seed, device="cpu") for seed in (5, 6)]
    a, b = (run.metrics["final"] for run in alone)
    sent = 2 * alone[0].summary["communication"]["up_bytes"]
    assert (status, fedavg["baseline"], local["baseline"]) == (0, "0", "1")
    assert float(fedavg["own_rows_score_mean"]) == pytest.approx((a + b) / 2)
    assert float(fedavg["own_rows_score_std"]) == pytest.approx(abs(a - b) / 2**0.5)
    assert float(fedavg["total_bytes_mean"]) == sent
    assert float(fedavg["target_bytes_mean"]) == sent * 3 / 4  # task 2 begins in round 3 of 4
    assert (local["total_bytes_mean"], local["pareto_bytes"], local["pareto_time"]) == (
        "0",
        "1",
        "",
    )
    assert out.startswith("[bold]x[/red]\n")
    assert f"{(a + b) / 2:.4f} ± " in out
    rows = json.loads(Path("out/comparison.json").read_text())["rows"]
    assert fedcl.load_run(Path("out", rows[0]["runs"][1]["folder"])).metrics["final"] == b


def test_only_new_runs_are_done_and_old_ones_are_kept(compare):
    compare("--method fedavg")
    (first,) = folders()
    before = (first / "summary.json").read_bytes()
    assert "1 run to do, 1 finished" in compare("--method=fedavg local mine.yaml", scenario="")[2]
    assert "1 run to do, 0 finished" in compare("--method fedavg --set training.lr=0.5")[2]
    assert len(folders()) == 3
    assert (first / "summary.json").read_bytes() == before

    (first / "scenario.yaml").write_text("data: digits\n")
    assert compare("--method fedavg,local")[0] == 1
    assert "another scenario" in table()[0]["error"]
    assert (first / "scenario.yaml").read_text() == "data: digits\n"


def test_runs_are_made_again_when_own_code_or_what_it_imports_is_edited(compare):
    Path("edited.py").write_text(OWN.split("def ")[0] + EDITED)
    Path("sizes").mkdir()
    Path("sizes/hidden.py").write_text("UNITS = 3\n")
    line = "--method fedavg --set model=edited:net"
    assert compare(line)[0] == 0
    [first] = Path("out").glob("fedavg*")
    planned = partial(plan_runs, "mine.yaml", [Variant("fedavg")], ["model=edited:net"], 1, None)

    def found():
        return planned()[0].found_in(Path("out")).folder

    Path("unrelated.py").write_text("")
    assert found() == first.name
    Path("sizes/hidden.py").write_text("UNITS = 30\n")
    second = found()
    Path("edited.py").write_text(Path("edited.py").read_text().replace("Tanh", "ReLU"))
    assert len({first.name, second, found()}) == 3


def test_a_run_whose_name_has_no_hash_of_its_code_is_found_until_the_code_is_edited(tmp_path):
    (code := tmp_path / "own.py").write_text(OWN)
    (file := tmp_path / "mine.yaml").write_text(SCENARIO)
    [run] = plan_runs(file, [Variant("dies")], [], 1, None)
    with patch("fedcl.comparing.folders.code_digests", return_value=[]):
        former = folder_name(run.method, run.variant, run.scenario, run.data)
    fedcl.run(run.scenario, tmp_path / former)
    assert run.found_in(tmp_path).folder == former != run.folder
    os.utime(code, (0, (tmp_path / former / "data.json").stat().st_mtime + 1))
    assert run.found_in(tmp_path).folder == run.folder


def test_folder_names_are_safe_and_tell_apart_what_a_fingerprint_cannot():
    scenario = fedcl.load_scenario({"data": "digits"})
    cases = [("a/b", "one"), ("a b", "one"), ("A/B", "one"), ("a/b", "other")]
    names = {
        folder_name("../M", Variant("../M", (("data.path", value),)), scenario, {"hash": data})
        for value, data in cases
    }
    assert len(names) == len(cases)
    assert {name[:-10] for name in names} == {"m_path-a-b_seed-0_"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method fedavg fedporx", "Did you mean 'fedprox'?"),
        ("--method fedavg typo", "Did you mean 'strength'?"),
        ("--vary training.lrr=1,2", "--vary training.lrr=1: "),
        ("--vary training.lr=0.1,fast", "--vary training.lr=fast: "),
        ("--method fedavg fedprox --vary strategy.mu=0.1,big", "--vary strategy.mu=big: "),
        ("--vary training.lr=0.1,", "expected KEY=V1,V2"),
        ("--vary seed=1,2", "use --seeds"),
        ("--method local local", "given twice"),
        ("--method local --set method=fedavg", "would replace every --method"),
        ("--set evaluation.split=validation", "no validation rows"),
        ("--method fedavg local --baseline locl", "Did you mean 'local'?"),
        ("--target 90", "a fraction"),
        ("--device tpu", "unknown device"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(compare, line, message):
    status, _, err = compare(line)
    assert status == 2
    assert message in err
    assert not Path("out").exists()


def test_refused_and_failed_runs_do_not_stop_the_others(compare):
    status, out, err = compare(
        "--method fedavg fedprox --set strategy.mu=0.1 --vary training.lr=1e38,0.1 "
        "--set training.epochs=3"
    )
    assert status == 1
    assert [row["status"] for row in table()] == ["refused", "refused", "failed", "finished"]
    assert [bool(row["score_mean"]) for row in table()] == [False, False, False, True]
    assert "strategy.mu: unknown key" in out
    assert "3 of 4 runs did not finish" in err


@pytest.mark.parametrize(("when", "status"), [(2, "interrupted"), (4, "finished")])
def test_ctrl_c_stops_and_the_same_command_goes_on(compare, monkeypatch, when, status):
    def interrupt(self, number, loss, score):
        if number == when:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(_Silent, "round", interrupt)
        assert compare("--seeds 2")[0] == 130
    (first,) = folders()
    assert fedcl.load_run(first).summary["status"] == status
    assert compare("--seeds 2")[0] == 0
    assert list(fedcl.load_run(first).rounds["round"]) == [1, 2, 3, 4]


def test_a_target_keeps_a_number_of_rounds(compare):
    compare("--target 1 --set evaluation.every=3")
    assert fedcl.load_run(folders()[0]).scenario.evaluation.every == 3


def test_jobs_are_capped_and_threads_divided(monkeypatch):
    calls = []
    monkeypatch.setattr(executor, "usable_cpus", lambda: 8)
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    monkeypatch.setattr(executor, "_in_workers", lambda *given: calls.append(given[2:]))
    for orders, jobs in ((20, 100), (20, 3), (2, None)):
        executor.run_locally([None] * orders, print, jobs)
    assert calls == [(8, 1), (3, 2), (2, 4)]


@pytest.mark.slow
def test_a_dead_worker_fails_only_its_own_run(compare, monkeypatch):
    monkeypatch.setattr(executor, "usable_cpus", lambda: 2)
    assert compare("--method dies fedavg --jobs 2")[0] == 1
    dies, fedavg = table()
    assert dies["error"] == "failed: its process died with exit status 7"
    assert fedavg["status"] == "finished"
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker(compare, monkeypatch):
    workers, wait = [], executor.wait

    def interrupt_once_training(handles):
        while len(list(Path("out").glob("*/checkpoint"))) < 2:
            assert not wait(handles, timeout=0.05)
        workers.extend(child.pid for child in multiprocessing.active_children())
        raise KeyboardInterrupt

    monkeypatch.setattr(executor, "usable_cpus", lambda: 2)
    monkeypatch.setattr(executor, "wait", interrupt_once_training)
    assert compare("--seeds 3 --jobs 2 --set schedule.rounds_per_task=100000")[0] == 130
    assert [fedcl.load_run(run).summary["status"] for run in folders()] == ["interrupted"] * 2
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("comparison.json", '{"format": 3}', "Upgrade fedcl"),
        ("comparison.json", "{}", "names no format"),
        ("comparison.csv", "mine", "would overwrite comparison.csv"),
        ("rounds.csv", "round", "holds a single run"),
    ],
)
def test_a_folder_of_something_else_is_left_as_it_is(compare, name, text, message):
    Path("out").mkdir()
    Path("out", name).write_text(text)
    status, _, err = compare("")
    assert (status, message in err) == (2, True), err
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {name: text}
