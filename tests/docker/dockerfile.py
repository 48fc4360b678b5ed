"""Reads docker/Dockerfile."""

import re
import shlex
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).parents[2]


def steps(stage, **arguments):
    """The (instruction, text) pairs that make a stage, after those of the stages below it."""
    text = (REPOSITORY / "docker/Dockerfile").read_text().replace("\\\n", " ")
    stages, current = {}, None
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        rest = Template(rest).safe_substitute(arguments)
        if word == "ARG":
            arguments.setdefault(*rest.split("=", 1))
        elif word == "FROM":
            base, _, name = rest.split()
            current = stages[name] = list(stages.get(base, ()))
        else:
            current.append((word, rest))
    return stages[stage]


def said(stage, instruction, **arguments):
    return [text for word, text in steps(stage, **arguments) if word == instruction]


def environment(stage):
    return dict(pair.split("=", 1) for text in said(stage, "ENV") for pair in shlex.split(text))


def owned_folders():
    """The folders that the image gives to its user."""
    (text,) = said("runtime", "RUN")
    return re.search(r"install -d -o fedcl -g fedcl (.*)", text)[1].split()
