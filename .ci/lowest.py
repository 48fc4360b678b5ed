"""Prints pip requirements for the lowest versions that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

EXTRAS = ("mlflow", "tensorboard")
"""Ray has one version. The libraries of the other extras demand newer ones of the core's."""

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
lines = list(project["dependencies"])
for extra in EXTRAS:
    lines += project["optional-dependencies"][extra]
for requirement in map(Requirement, lines):
    (lowest,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    print(f"{requirement.name}=={lowest}")
