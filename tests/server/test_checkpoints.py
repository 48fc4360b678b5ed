import errno
import gc
import importlib
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.cli.progress import ProgressBar
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.runner.simulation import launch, relaunch
from fedcl.scenario import dump_scenario
from fedcl.server import checkpoint
from tests.server.federation import scenario
from tests.server.interruptions import (
    SCHEDULES,
    Crash,
    Watch,
    assert_same,
    contents,
    crash,
    shipped,
    stateful,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return launch(stateful(), tmp_path_factory.mktemp("unbroken"), device="cpu").path


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    return broken_off(stateful(), tmp_path_factory.mktemp("crashed"), 5)


@pytest.fixture
def out(crashed, tmp_path):
    """A run with the rows of five rounds, and the checkpoints of rounds 3 and 4."""
    return shutil.copytree(crashed, tmp_path / "out")


def broken_off(scenario, out, round):
    with pytest.raises(Crash):
        launch(fedcl.load_scenario(scenario), out, device="cpu", watch=Watch({round: crash}))
    return out


def go_on(out, **options):
    relaunch(out, device="cpu", watch=(watch := Watch()), **options)
    return watch


def numbers(out):
    return sorted(folder.name for folder in (out / "checkpoint").iterdir())


def flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.unlink()  # two checkpoints may share it
    file.write_bytes(data)


SLOW = pytest.mark.slow
METHODS = {
    **{kind: lambda kind=kind: stateful(kind) for kind in SCHEDULES},
    "fedweit": lambda: shipped(
        "fedweit-digits", tasks__per_client=2, model__hidden=[8], checkpoint__every=1
    ),
    "confedmade": lambda: shipped("confedmade-digits", model__hidden=8, checkpoint__every=1),
}


@pytest.mark.parametrize(
    "name",
    ["async", "fedweit", *(pytest.param(name, marks=SLOW) for name in ("sync", "confedmade"))],
)
def test_a_run_that_crashes_in_every_round_ends_as_an_unbroken_one(name, tmp_path):
    rounds = launch(METHODS[name](), tmp_path / "whole", device="cpu").summary["rounds"]
    out = broken_off(METHODS[name](), tmp_path / "out", 1)
    for round in range(2, rounds + 1):
        with pytest.raises(Crash):
            relaunch(out, device="cpu", watch=(watch := Watch({round: crash})))
        assert watch.began_at == round - 2
    go_on(out)
    assert_same(out, tmp_path / "whole")


def test_states_on_the_disk_change_nothing_and_are_cleared_away(unbroken, crashed, tmp_path):
    assert list(crashed.glob("checkpoint/000004/client-*"))
    launch(stateful(clients__state_memory=10**9), tmp_path, device="cpu")
    assert not list(tmp_path.glob("checkpoint/*/client-*"))
    assert_same(tmp_path, unbroken)
    assert not (unbroken / ".spill").exists()


def test_the_two_newest_checkpoints_are_kept(crashed):
    assert numbers(crashed) == ["000003", "000004"]


@pytest.mark.parametrize(("every", "round"), [(3, 3), ("auto", 0), ("never", 0)])
def test_how_often(every, round, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(conducting(), "SOONEST_S", 1e9)
    watch = go_on(broken_off(stateful(checkpoint__every=every), tmp_path, 5))
    assert watch.began_at == round
    assert watch.said("starts again") == (every == "never") != (tmp_path / "checkpoint").exists()
    assert_same(tmp_path, unbroken)


def conducting():
    return importlib.import_module("fedcl.server.run")


def test_the_timer_waits_25_times_as_long_as_a_checkpoint_takes(tmp_path, monkeypatch):
    now, saved = [0], []

    def spend(seconds):
        now[0] += seconds

    def save(run, state, files):
        saved.append(state.state.round)
        spend(2)

    monkeypatch.setattr(conducting(), "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(checkpoint, "save", save)
    timed = scenario(checkpoint={"every": "auto"}, schedule={"rounds_per_task": 12})
    watch = Watch(dict.fromkeys(range(13), lambda: spend(10)))
    launch(fedcl.load_scenario(timed), tmp_path, device="cpu", watch=watch)
    assert saved == [0, 5, 10, 12]


@pytest.mark.parametrize(
    ("signals", "round"), [([signal.SIGINT], 2), ([signal.SIGTERM], 2), ([signal.SIGINT] * 2, 0)]
)
def test_ctrl_c_saves_the_round_and_exits_130(signals, round, unbroken, tmp_path, monkeypatch):
    def press(bar, number, *_):
        for sent in signals if number == 2 else ():
            signal.raise_signal(sent)

    monkeypatch.setattr(ProgressBar, "round", press)
    file, out = tmp_path / "mine.yaml", tmp_path / "out"
    file.write_text(dump_scenario(stateful(checkpoint__every="never")))
    handlers = [signal.getsignal(sent) for sent in signals]
    assert main(["run", str(file), "--out", str(out), "--device", "cpu"]) == 130
    assert [signal.getsignal(sent) for sent in signals] == handlers
    assert fedcl.load_run(out).summary["status"] == "interrupted"
    assert go_on(out).began_at == round
    assert_same(out, unbroken)


def test_ctrl_c_in_the_last_round_lets_the_run_finish(unbroken, tmp_path):
    watch = Watch({6: lambda: signal.raise_signal(signal.SIGINT)})
    launch(stateful(), tmp_path, device="cpu", watch=watch)
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize("syncs", [1, 7, 14])
def test_a_disk_that_fills_up_leaves_a_run_that_resumes(syncs, out, unbroken, monkeypatch):
    done = count()

    def fsync(descriptor):
        if next(done) >= syncs:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(RunError, match=r"cannot write .*No space left"):
            go_on(out)
    assert "partial" not in numbers(out)
    assert go_on(out).began_at >= 4
    assert_same(out, unbroken)


def test_a_checkpoint_that_is_cut_short_names_the_last_whole_one(out, monkeypatch, capsys):
    def half(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(out / "checkpoint")
    monkeypatch.setattr(archive, "save_file", half)
    assert main(["resume", str(out), "--device", "cpu"]) == 1
    assert "000004isstillwhole" in "".join(capsys.readouterr().err.split())
    assert contents(out / "checkpoint") == before


HARM = {
    "a bit": lambda folder: flip(folder / "state.safetensors"),
    "its end": lambda folder: os.truncate(folder / "state.safetensors", 100),
    "its file": lambda folder: (folder / "state.safetensors").unlink(),
    "a client's bit": lambda folder: flip(next(folder.glob("client-*"))),
    "a client's file": lambda folder: next(folder.glob("client-*")).unlink(),
}


@pytest.mark.parametrize("lost", HARM)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(lost, out, unbroken):
    HARM[lost](out / "checkpoint/000004")
    watch = go_on(out)
    assert watch.began_at == 3
    assert watch.said("000004 is damaged")
    assert "000004.damaged" in numbers(out)
    assert_same(out, unbroken)


def refused(out, message):
    before = contents(out)
    with pytest.raises(InputError, match=message):
        go_on(out)
    assert contents(out) == before


def test_two_damaged_checkpoints_are_refused_with_the_way_out(out, unbroken):
    for file in out.glob("checkpoint/*/state.safetensors"):
        flip(file)
    refused(out, r"000004 is damaged.*000003 is damaged.*remove .*checkpoint")
    shutil.rmtree(out / "checkpoint")
    go_on(out)
    assert_same(out, unbroken)


def test_a_newer_format_is_refused(out):
    file = out / "checkpoint/000004/state.safetensors"
    archive.write(archive.read(file, checkpoint.TYPES, torch.device("cpu")) | {"format": 99}, file)
    refused(out, "has format 99.*Upgrade fedcl")


def test_a_table_that_lost_rows_is_refused(out):
    os.truncate(out / "messages.csv", 200)
    refused(out, r"messages\.csv has lost rows")


def test_an_edited_scenario_is_refused(out):
    file = out / "scenario.yaml"
    file.write_text(file.read_text().replace("lr: 0.01", "lr: 0.02"))
    refused(out, r"training\.lr: was 0\.01 and is now 0\.02")


def test_a_changed_data_file_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path))
    (tmp_path / "debd").mkdir()
    for split in ("train", "valid", "test"):
        (tmp_path / f"debd/bits.{split}.data").write_text("0,1,1\n1,0,1\n" * 9)
    own = scenario(data={"kind": "debd", "names": ["bits"]}, checkpoint={"every": 1})
    out = broken_off(own | {"model": {"kind": "made", "hidden": 4}}, tmp_path / "out", 2)
    (tmp_path / "debd/bits.train.data").write_text("0,1,1\n1,0,0\n" * 9)
    refused(out, r"data has changed since the checkpoint: bits\.train\.data$")


def test_a_changed_trace_is_refused_by_name(trace, tmp_path):
    own = scenario(clients={"availability": trace("0,0,10")}, checkpoint={"every": 1})
    out = broken_off(own, tmp_path / "out", 2)
    trace("1,0,10")
    refused(out, r"data has changed.*trace\.csv")


def test_two_runs_cannot_share_a_folder(out, unbroken):
    def intrude():
        refused(out, "another run is writing")
        before = contents(out)
        with pytest.raises(InputError, match="already holds a run"):
            launch(stateful(), out, device="cpu")
        assert contents(out) == before

    relaunch(out, device="cpu", watch=Watch({5: intrude}))
    assert_same(out, unbroken)


def test_a_finished_run_is_left_as_it_is(unbroken):
    before = contents(unbroken)
    assert go_on(unbroken).said("finished already")
    assert contents(unbroken) == before


def test_a_folder_without_a_run_is_refused(tmp_path):
    assert main(["resume", str(tmp_path / "nothing")]) == 2
    assert not list(tmp_path.iterdir())


def test_another_cohort_is_noted(out):
    assert go_on(out, cohort=2).said("rounding may differ")


@SLOW
def test_memory_does_not_grow_with_the_rounds(tmp_path, monkeypatch):
    # The live report keeps its newest charts, and the clock decides when it first draws them.
    monkeypatch.setattr("fedcl.report.live.SOONEST_S", float("inf"))
    held = {}

    def measure(round):
        gc.collect()
        tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor)
        storages = {s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in tensors)}
        held[round] = sum(storages.values()), sys.getallocatedblocks()

    many = scenario(
        clients={"count": 100, "sampling": {"kind": "round-robin", "per_round": 10}},
        compression={"up": "topk"},
        schedule={"rounds_per_task": 200},
        checkpoint={"every": 50},
    )
    watch = Watch({round: partial(measure, round) for round in (20, 199)})
    launch(fedcl.load_scenario(many), tmp_path, device="cpu", watch=watch)
    assert held[199][0] < 1.1 * held[20][0]
    assert held[199][1] - held[20][1] < 1790, "an object is kept for each job"
