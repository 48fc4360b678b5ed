"""fedcl as pip installs it, away from the checkout. No package index is asked."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {
    "datasets": ("datasets", "data/flower_datasets.py"),
    "transformers": ("encoders", "data/encoder", "models/language.py"),
    "sentence_transformers": ("encoders", "data/encoder"),
    "peft": ("encoders", "models/language.py"),
    "ray": ("ray", "runtimes/ray"),
    "onnxruntime": ("export", "inference/export.py"),
    "mlflow": ("mlflow", "results/trackers"),
    "tensorboard": ("tensorboard", "results/trackers"),
}
"""Each optional module's extra, and the places that may import it."""
SHORT = ["quickstart", "--set", "schedule.rounds_per_task=1"]

USER = """
import contextlib, io, json, sys
from importlib.metadata import distribution

target, hidden, commands = json.loads(sys.argv[1])
sys.path.insert(0, target)
sys.modules.update(dict.fromkeys(hidden))
(script,) = distribution("fedcl").entry_points.select(group="console_scripts", name="fedcl")
main, ends = script.load(), []
for command in commands:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        ends.append([main(command), text.getvalue()])
from fedcl.scenario.shipped import ROOT

files = [m.__file__ for name, m in sys.modules.items() if name.partition(".")[0] == "fedcl"]
print(json.dumps([ends, [str(ROOT), *files]]))
"""


def call(*command, cwd=None):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "GIT_", "PYTHONPATH"))}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def install(what, target):
    alone = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    call(sys.executable, "-m", "pip", "install", *alone, "--target", target, what)


def use(target, folder, *commands, hidden=()):
    """Each command's status and output, from one process that sees only our dependencies."""
    order = json.dumps([str(target), list(hidden), commands])
    ends, loaded = json.loads(call(sys.executable, "-c", USER, order, cwd=folder))
    assert [file for file in loaded if not Path(file).is_relative_to(target)] == []
    return ends


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.slow
def test_the_wheel_has_every_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    places = {"fedcl": "", "scenarios": "fedcl/shipped/", "strategies": "fedcl/shipped/"}
    assert packed == {
        prefix + file.relative_to(ROOT).as_posix()
        for folder, prefix in places.items()
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".html", ".css", ".js", ".typed")
    }
    assert packed > {"fedcl/py.typed", "fedcl/report/template/page.html"}


@pytest.mark.slow
def test_the_wheel_works_without_extras_and_names_those_it_needs(wheel, tmp_path):
    install(wheel, tmp_path / "packages")
    table = "".join(f"{at % 2 + at / 100},{'ab'[at % 2]}\n" for at in range(60))
    (tmp_path / "t.csv").write_text(f"x,label\n{table}", encoding="utf-8")
    local = [
        ["run", *SHORT, "--out", "run"],
        ["list"],
        ["compare", *SHORT, "--method", "fedavg", "ewc", "--jobs", "1", "--out", "compared"],
        ["tune", *SHORT, "--trials", "1", "--out", "tuned"],
        ["init", "t.csv"],
        ["run", "scenario.yaml", "--set", "schedule.rounds_per_task=1", "--out", "own"],
        ["predict", "own", "t.csv", "--out", "labels.csv"],
        ["evaluate", "own", "t.csv"],
    ]
    needy = {
        "ray": ["run", *SHORT, "--runtime", "ray"],
        "mlflow": ["run", *SHORT, "--set", "logging.mlflow=true"],
        "tensorboard": ["run", *SHORT, "--set", "logging.tensorboard=true"],
        "export": ["export", "own", "--out", "model.onnx"],
    }
    ends = use(tmp_path / "packages", tmp_path, *local, *needy.values(), hidden=EXTRAS)
    assert [end for end in ends[: len(local)] if end[0]] == []
    assert all((tmp_path / name / "report.html").is_file() for name in ("run", "compared", "own"))
    for extra, (status, text) in zip(needy, ends[len(local) :], strict=True):
        assert status == 2 and f"[{extra}]" in text, text
    assert list(tmp_path.glob("runs/*/*")) == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_wheels_files(wheel, tmp_path):
    """The repository is made from the files as they are now, under the same ignore rules."""
    repository = tmp_path / "repository"
    for name in ("fedcl", "scenarios", "strategies"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *command, cwd=repository)
    install(f"git+{repository.as_uri()}", tmp_path / "packages")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name: archive.read(name) for name in archive.namelist()}
    files = [name for name in packed if not name.endswith("/RECORD")]  # which pip adds to
    assert [n for n in files if (tmp_path / "packages" / n).read_bytes() != packed[n]] == []


def names(requirements):
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", text)[0]).lower() for text in requirements}


def imported(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_declared():
    providers = packages_distributions()
    providers["pydantic_core"] = ["pydantic"]  # its own half, which it pins exactly
    undeclared = set()
    for file in (ROOT / "fedcl").rglob("*.py"):
        for module in set(imported(file)) - sys.stdlib_module_names - {"fedcl"}:
            declared = PROJECT["dependencies"]
            extra, *places = EXTRAS.get(module, [None])
            if any(file.is_relative_to(ROOT / "fedcl" / place) for place in places):
                declared = PROJECT["optional-dependencies"][extra]
            if not names(providers.get(module, [module])) & names(declared):
                undeclared.add((file.relative_to(ROOT).as_posix(), module))
    assert undeclared == set()
