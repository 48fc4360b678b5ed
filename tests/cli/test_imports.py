"""A command that trains nothing loads only what it needs. `benchmarks/startup.py` times them."""

import json
import subprocess
import sys

import pytest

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
print(json.dumps(loaded | {"sources": read}))
"""
LIBRARIES = {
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
    "torch._dynamo",
    "transformers",
    "vl_convert",
}
ENGINE = {f"fedcl.{name}" for name in ("client", "evaluation", "report", "server", "training")}


@pytest.fixture(scope="module")
def loaded():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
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
