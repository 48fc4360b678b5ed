"""A command loads only what it needs. `benchmarks/startup.py` times them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fedcl.scenario.shipped import shipped_presets

# One process serves all the commands, so each one's modules include those of the commands before.
SCRIPT = """
import inspect, json, sys
from fedcl.cli import main

loaded = {}
def play(name, *arguments):
    loaded[name] = [main(arguments), *sys.modules]

play("help", "--help")
import torch
read, find = [], inspect.findsource
inspect.findsource = lambda thing: read.append(repr(thing)) or find(thing)
play("list", "list")
play("error", "describe", "quickstart", "--set", "training.rate=1")
sources = read.copy()
short = ["run", "quickstart", "--set", "schedule.rounds_per_task=1", "--set", "training.steps=2"]
for method in ("ewc", "replay", "agem"):
    play(method, *short, "--method", method, "--out", f"{sys.argv[1]}/{method}")
private = "privacy={unit: example, noise_multiplier: 1, delta: 1e-5, clip: 1}"
play("private", *short, "--method", "fedavg", "--set", private, "--out", f"{sys.argv[1]}/private")
print(json.dumps(loaded | {"sources": sources}))
"""
LIBRARIES = {
    "bs4",
    "datasets",
    "jinja2",
    "mlflow",
    "opacus",
    "optuna",
    "pandas",
    "PIL",
    "pooch",
    "pyarrow",
    "ray",
    "scipy",
    "sklearn",
    "sympy",
    "torch._dynamo",
    "transformers",
    "vl_convert",
}
ENGINE = {f"fedcl.{name}" for name in ("client", "evaluation", "report", "server", "training")}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    command = [sys.executable, "-c", SCRIPT, str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_help_needs_neither_torch_nor_flower(loaded):
    status, *modules = loaded["help"]
    assert status == 0
    assert not {"torch", "flwr", "numpy", *LIBRARIES, *ENGINE} & set(modules)


@pytest.mark.parametrize(("command", "expected"), [("list", 0), ("error", 2)])
def test_names_and_mistakes_need_no_trainer_and_no_large_library(loaded, command, expected):
    status, *modules = loaded[command]
    assert status == expected
    assert "fedcl.strategies" in modules
    assert not (LIBRARIES | ENGINE) & set(modules)


def test_no_source_code_is_read_for_the_documentation_of_options(loaded):
    assert loaded["sources"] == []


@pytest.mark.parametrize("run", ["ewc", "replay", "agem", "private"])
def test_a_run_needs_no_large_library_but_its_accountant(loaded, run):
    status, *modules = loaded[run]
    assert status == 0
    # The first report on a machine bundles its script with `vl_convert`.
    # Opacus's PRV accountant cannot be imported without the rest of it, which imports SymPy.
    needed = {"jinja2", "vl_convert", *(["scipy", "opacus", "sympy"] if run == "private" else [])}
    assert (LIBRARIES - needed) & set(modules) == set()


@pytest.mark.slow
def test_no_preset_imports_the_compiler_or_sympy():
    command = [sys.executable, "-m", "benchmarks.presets"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split("|") for line in done.stdout.splitlines()[2:]]
    imports = {row[1].strip(" `"): row[-2].strip() for row in rows}
    assert imports == dict.fromkeys(shipped_presets(), "")
