"""Reads docker/Dockerfile, and carries out its build stages in a folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).parents[2]
VENV = "/opt/fedcl"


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
            current.append((word, re.sub(r"^--mount=\S+\s+", "", rest)))
    return stages[stage]


def said(stage, instruction, **arguments):
    return [text for word, text in steps(stage, **arguments) if word == instruction]


def environment(stage):
    return dict(pair.split("=", 1) for text in said(stage, "ENV") for pair in shlex.split(text))


def owned_folders():
    """The folders that the image gives to its user."""
    (text,) = said("runtime", "RUN")
    return re.search(r"install -d -o fedcl -g fedcl (.*)", text)[1].split()


@dataclass
class Image:
    venv: Path

    @classmethod
    def build(cls, folder):
        """With no package index: the new venv sees our packages, so pip installs fedcl alone."""
        image, source = cls(folder / "venv"), folder / "src"
        source.mkdir()
        env = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "HOME": str(folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_QUIET": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as the value of `build_isolation`
        }
        for word, text in steps("build"):
            if word == "COPY":
                *names, target = text.split()
                for name in names:
                    _copy(REPOSITORY / name, source / target)
            elif word == "ENV":
                env["PATH"] = image.path(text.removeprefix("PATH="))
            elif word == "RUN":
                command = text.replace(VENV, shlex.quote(str(image.venv)))
                if " -m venv " in command:
                    command += " --without-pip"  # or its old setuptools would hide ours
                else:  # never install into the environment that runs the tests
                    assert shutil.which("python", path=env["PATH"]).startswith(str(image.venv))
                subprocess.run(command, shell=True, cwd=source, env=env, check=True)
                (image.packages / "present.pth").write_text(sysconfig.get_path("purelib"))
        shutil.rmtree(source)  # the last stage does not have it
        image._borrow_commands()
        return image

    def _borrow_commands(self):
        """Flower's commands, on the image's Python, so that they import the image's fedcl."""
        for entry in distribution("flwr").entry_points.select(group="console_scripts"):
            script = self.venv / "bin" / entry.name
            code = f"import sys, {entry.module} as m; sys.exit(m.{entry.attr}())"
            script.write_text(f"#!{self.venv}/bin/python\n{code}\n")
            script.chmod(0o755)

    @property
    def packages(self):
        (found,) = self.venv.glob("lib/python*/site-packages")
        return found

    def path(self, value):
        return value.replace(VENV, str(self.venv)).replace("$PATH", os.defpath)


def _copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)
