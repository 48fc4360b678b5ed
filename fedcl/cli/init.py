"""`fedcl init`: a first scenario, written from a look at the user's data."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
from fedcl.cli.terminal import show
from fedcl.core.errors import InputError
from fedcl.core.formatting import count

_HEADER = "# Every key but `data` has a default. `fedcl schema` lists them.\n"
_DIGITS = """\
data: digits  # for your own data: fedcl init FILE
tasks: {kind: permuted, count: 3}  # or single, split, rotated
clients:
  count: 5
  partition: {kind: dirichlet, alpha: 1.0}  # or iid, shards, quantity
"""
_METHOD = """\
model: {model}
strategy: fedavg  # what is sent, and how it is merged. `fedcl list` shows the others
learner: finetune  # how a client avoids forgetting, such as {{kind: ewc, strength: 100}}
training: {{optimizer: sgd, lr: 0.1, batch_size: 32, epochs: 1}}
schedule: {{rounds_per_task: 20}}
"""
_PLAIN = re.compile(r"(?!(true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*", re.IGNORECASE)


def _column(what: str) -> Any:
    return option("COLUMN", f"The column that {what}. Give it if the guess is wrong.")


def command(
    file: Annotated[Path | None, argument("[FILE]", "Your data. Without it, the digits.")] = None,
    out: Annotated[Path, option("FILE", "The scenario to write.")] = Path("scenario.yaml"),
    label: Annotated[str | None, _column("is to be predicted")] = None,
    client: Annotated[str | None, _column("names the client")] = None,
    task: Annotated[str | None, _column("names or dates the task")] = None,
    settings: arguments.DataSettings = None,
) -> None:
    """Start a project: look at the data in FILE and write a commented scenario that runs."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Name another file with --out.")
    text = _DIGITS + _METHOD.format(model="{kind: mlp, hidden: [100]}")
    found: list[str] = []
    if file is not None:
        roles = {"label": label, "client": client, "task": task}
        given = {role: column for role, column in roles.items() if column}
        text, found = _draft(file, out, given, data_settings(settings))
    elif label or client or task or settings:
        raise InputError("--label, --client, --task and --set describe a FILE, and there is none")
    try:
        with out.open("x", encoding="utf-8", errors="backslashreplace") as written:
            written.write(_HEADER + text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    for line in found:
        show(line)
    show(f"Wrote {out}. Check it with `fedcl describe {out}`, and train with `fedcl run {out}`.")


def _draft(
    file: Path, out: Path, given: dict[str, str], settings: list[str]
) -> tuple[str, list[str]]:
    """The scenario and what was found. The data is read in full, so what is written runs."""
    from fedcl.data import build_streams
    from fedcl.data.own.guess import guess_columns
    from fedcl.data.own.options import FileOptions
    from fedcl.scenario import load_scenario

    data = {"kind": "files", "path": str(file), **given}
    options = load_scenario({"data": data}, overrides=settings).data
    assert isinstance(options, FileOptions)
    roles, columns = guess_columns(options)
    data |= {str(role): column for role, column in roles.items()}
    scenario = load_scenario({"data": data}, overrides=settings)
    try:
        streams = build_streams(scenario.data, scenario.tasks, scenario.clients.partition, 5, 0)
    except InputError as error:
        guessed = ", ".join(f"--{role} {name}" for role, name in roles.items()) or "no column"
        hint = f"It was read with {guessed}. Give a key with --set data.KEY=VALUE."
        raise InputError(f"{error.message.rstrip('.')}. {hint}", error.key) from None

    catalog, agreed = streams.catalog, streams.catalog.record["agreement"]
    notes = {
        "label": _some(agreed["labels"], "label"),
        "client": _some(agreed["clients"], "client"),
        "task": _some([task["name"] for task in agreed["tasks"]], "task"),
        "period": "how long a task lasts: day, week, month, quarter or year",
        "features": "the inputs. Text becomes categories",
        "test_fraction": "of each client's rows in each task. Or name a file as test_path",
        "missing": "a missing number becomes its column's training mean. Or drop, refuse",
        "standardize": "as measured on the training rows",
    }
    chosen = scenario.data.model_dump(mode="json")
    chosen |= {"period": agreed["period"], "features": agreed["features"] or None}
    chosen["standardize"] = chosen["standardize"] and bool(agreed["labels"])
    lines = ["data:"]
    for key in dict.fromkeys(["kind", "path", *notes, *sorted(scenario.data.model_fields_set)]):
        value = _near(chosen[key], out) if key.endswith("path") and chosen[key] else chosen[key]
        if value is not None:
            lines.append(f"  {key}: {_yaml(value)}" + (f"  # {notes[key]}" if key in notes else ""))
        elif key in ("client", "task"):
            among = _some(columns, "column")
            lines.append(f"  # {key}: COLUMN  # none was recognised among {among}")
    if "client" not in roles:
        lines.append("clients: {count: 5, partition: iid}  # or dirichlet, shards, quantity")
    if "task" in roles:
        lines.append("tasks: {kind: column, setting: domain}  # one set of outputs. Or task, class")
    mlp = "{kind: mlp, hidden: [64, 64]}  # or module:name for your own"
    found = [f"{role}: column '{name}', {notes[role]}" for role, name in roles.items()]
    inputs = _some(agreed["features"], "column") if agreed["features"] else catalog.input_shape
    found.append(f"inputs: {inputs}")
    return "\n".join(lines) + "\n" + _METHOD.format(
        model=mlp if agreed["labels"] else "made"
    ), found


def _near(path: str, out: Path) -> str:
    """The path as seen from the folder of the scenario that is being written."""
    try:
        return Path(os.path.relpath(path, out.resolve().parent)).as_posix()
    except ValueError:  # another drive
        return path


def _some(names: list[Any], noun: str) -> str:
    """How many names there are and the first few, on one line that is safe in a YAML comment."""
    shown = names if len(names) <= 6 else [*names[:4], "...", names[-1]]
    text = f"{count(len(names), noun)}: {', '.join(str(name)[:30] for name in shown)}"
    return "".join(char if char.isprintable() else "?" for char in text)


def _yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
