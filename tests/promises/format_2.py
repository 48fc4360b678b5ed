"""Writes the fixtures in `format-2/`: `python -m tests.promises.format_2`.

They stand for what users have stored, so they are never written again once format 2 is released.
The folder was a project in `/srv/study`, with the user's scenarios at its top.
"""

import shutil
import tempfile
from contextlib import chdir, closing, suppress
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

import fedcl
from fedcl.cli import main
from fedcl.flower import client_app
from fedcl.runner.simulation import launch
from fedcl.sites.transport import authority
from fedcl.strategies import FedCurv
from tests.flower.rig import Grid
from tests.promises import method_states
from tests.server.interruptions import Crash, Watch, crash
from tests.sites.rig import LONG_S, Federation

HERE = Path(__file__).parent
TARGET = HERE / "format-2"
SITES = ("east", "north", "south")
_NOT_KEPT = (".lock", "report.html", "predictions.json", "status.json")


def _rows(context):
    generator = torch.Generator().manual_seed(context.node_config["partition-id"])
    inputs = torch.randn(4, 12, 3, generator=generator)
    parts = [TensorDataset(rows, (rows[:, 0] > 0).long()) for rows in inputs]
    return {"first": parts[:2], "second": parts[2:]}


def play_flower_app(folder, evaluate_fn=None):
    """Four rounds of two nodes, or those that are left of them."""
    node = client_app(
        "fedcurv",
        model=lambda: nn.Linear(3, 2),
        tasks=_rows,
        device="cpu",
        state=folder / "state",
    )
    return FedCurv().start(
        Grid(node, node),
        ArrayRecord({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)}),
        4,
        train_config=ConfigRecord({"rounds-per-task": 2}),
        evaluate_fn=evaluate_fn,
        out=folder / "out",
    )


def _write_flower_app(scratch):
    def stop(round, arrays):
        if round == 3:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        play_flower_app(Path("flower"), stop)
    unbroken = play_flower_app(scratch / "flower").arrays.to_torch_state_dict()
    save_file(unbroken, "flower/unbroken.safetensors")


def _write_runs():
    scenario = fedcl.load_scenario("scenario.yaml")
    fedcl.run(scenario, "finished", device="cpu")
    with suppress(Crash):
        launch(scenario, Path("interrupted"), device="cpu", watch=Watch({6: crash}))


def _write_private_deployment(scratch):
    scenario = fedcl.load_scenario("private.yaml")
    folder = Path("private").absolute()
    with closing(Federation(scratch)) as federation:
        authority.update(federation.certs, SITES)
        federation.out = folder / "server"
        for name in SITES:
            federation.join(federation.site(scenario, name, folder / name))
        with suppress(Crash):
            federation.serve(scenario, Watch({3: crash})).result(LONG_S)


def _write_experiments():
    for command in (
        "compare digits.yaml --method fedavg,ewc --out comparison --jobs 1",
        "tune digits.yaml --method ewc --trials 2 --first-tasks 1 --out tuning",
    ):
        assert main([*command.split(), "--device", "cpu"]) == 0


def _keep(study):
    """Copy the project to `TARGET`, with no path of this machine."""
    shutil.rmtree(TARGET, ignore_errors=True)
    shutil.copytree(study, TARGET, ignore=shutil.ignore_patterns(*_NOT_KEPT))
    for file in filter(Path.is_file, TARGET.rglob("*")):
        content = file.read_bytes()
        if file.suffix != ".safetensors":
            content = content.replace(bytes(study), b"/srv/study")
            file.write_bytes(content)
        assert bytes(study.parent) not in content, file
        assert bytes(HERE.parent.parent) not in content, file


def write():
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        study = scratch / "study"
        study.mkdir()
        for name in ("digits.yaml", "private.yaml", "visits.csv"):
            shutil.copy(HERE / "stored-6aaa6ce" / name, study)
        scenario = (HERE / "format-1" / "scenario.yaml").read_text("utf-8")
        (study / "scenario.yaml").write_text(scenario.replace("format-1", "format-2"), "utf-8")
        with chdir(study):
            _write_runs()
            _write_flower_app(scratch)
            _write_experiments()
            _write_private_deployment(scratch)
        _keep(study)
    method_states.add_missing()


if __name__ == "__main__":
    write()
