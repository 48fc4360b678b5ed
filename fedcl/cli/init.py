"""`fedcl init`: a first scenario, written from a look at the user's data."""

import glob
import json
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
from fedcl.cli.honest_inputs import honest_inputs
from fedcl.cli.terminal import can_ask, show
from fedcl.core.errors import InputError, suggest
from fedcl.core.formatting import count

if TYPE_CHECKING:
    from fedcl.data import Streams
    from fedcl.data.own.options import FileOptions
    from fedcl.scenario import Scenario

_HEADER = "# Every key but `data` has a default. `fedcl schema` lists them.\n"
_DIGITS = """\
data: digits  # for your own data: fedcl init FILE
tasks: {kind: permuted, count: 3}  # or single, split, rotated
clients:
  count: 5
  partition: {kind: dirichlet, alpha: 1.0}  # or iid, shards, quantity
model: {kind: mlp, hidden: [100]}
strategy: fedavg  # what is sent, and how it is merged. `fedcl list` shows the others
learner: finetune  # how a client avoids forgetting, such as {kind: ewc, strength: 100}
training: {optimizer: sgd, lr: 0.1, batch_size: 32, epochs: 1}
schedule: {rounds_per_task: 20}
"""
_LONGEST_SIDE = 64
_PLAIN = re.compile(r"(?!(true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*", re.IGNORECASE)


def _column(what: str) -> Any:
    return option("COLUMN", f"The column that {what}. Give it if the guess is wrong.")


def command(
    *,
    files: Annotated[
        list[Path] | None, argument("[FILE]", "Your data: a file, folder or glob. Else the digits.")
    ] = None,
    out: Annotated[Path, option("FILE", "The scenario to write.")] = Path("scenario.yaml"),
    label: Annotated[list[str] | None, _column("names the class, a 0 or 1, or the masks")] = None,
    target: Annotated[list[str] | None, _column("holds a number to predict")] = None,
    event: Annotated[str | None, _column("says whether a row's event was seen")] = None,
    duration: Annotated[str | None, _column("holds the time until that event")] = None,
    client: Annotated[list[str] | None, _column("names the client")] = None,
    task: Annotated[list[str] | None, _column("names or dates the task")] = None,
    window: Annotated[int | None, option("ROWS", "Make an input of so many rows in time.")] = None,
    horizon: Annotated[int | None, option("ROWS", "Forecast so many rows ahead.")] = None,
    settings: arguments.DataSettings = None,
) -> None:
    """Start a project: look at the data in FILE and write a commented scenario that runs."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Name another file with --out.")
    text = _DIGITS
    found: list[str] = []
    keys = {
        "label": label[0] if label and len(label) == 1 else label,
        "target": target,
        "event": event,
        "duration": duration,
        "client": _only("client", client),
        "task": _only("task", task),
    }
    given = {k: v for k, v in (keys | {"window": window, "horizon": horizon}).items() if v}
    if files:
        text, found = _draft(files, out, given, data_settings(settings))
    elif given or settings:
        raise InputError(f"--{next(iter(given), 'set')} describes a FILE, and there is none")
    try:
        with out.open("x", encoding="utf-8", errors="backslashreplace") as written:
            written.write(_HEADER + text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    for line in found:
        show(line)
    show(f"Wrote {out}. Check it with `fedcl describe {out}`, and train with `fedcl run {out}`.")


def _only(flag: str, columns: list[str] | None) -> str | None:
    if columns and len(columns) > 1:
        raise InputError(f"--{flag} names one column, and was given {len(columns)}")
    return columns[0] if columns else None


def _draft(
    files: list[Path], out: Path, given: dict[str, Any], settings: list[str]
) -> tuple[str, list[str]]:
    """The scenario and what was found. The data is read in full, so what is written runs."""
    from fedcl.cli.client_levels import differ_in_level
    from fedcl.cli.recipe import recipe_for
    from fedcl.data.own.guess import guess_keys
    from fedcl.scenario import load_scenario

    data = {"kind": "files", "path": _one_path(files), **given}
    options = _file_options(load_scenario({"data": data}, overrides=settings))
    guessed, columns, remarks = guess_keys(options, _ask)
    scenario = load_scenario({"data": data | guessed}, overrides=settings)
    streams = _streams(scenario, guessed)
    inputs, doubts = honest_inputs(scenario, streams)
    amended: dict[str, Any] = {} if inputs is None else {"features": inputs}
    has_client_input = options.features is None and not options.public and differ_in_level(streams)
    if has_client_input:
        amended |= _with_client_as_input(scenario, streams, inputs)
        remarks["features"] = "the client is an input, because the clients differ in level."
    if options.image_size is None and (side := _side_of_large_images(scenario, streams)):
        amended["image_size"] = side
    if amended:
        scenario = load_scenario({"data": data | guessed | amended}, overrides=settings)
        streams = _streams(scenario, guessed)
    chosen = scenario.data.model_dump(mode="json")
    if (encoder := scenario.data.encoder) and encoder.model_fields_set <= {"weights"}:
        chosen["encoder"] = encoder.weights
    lines, found = _data_lines(chosen, scenario.data.model_fields_set, streams, columns, out)
    found = [f"{line} (a guess)" if line.partition(":")[0] in guessed else line for line in found]
    told = [*(f"{key}: {remark}" for key, remark in remarks.items()), *doubts]
    lines += [f"  # {_printable(line)}" for line in told]
    found += told
    clients = len(streams.roster.names)
    if not scenario.clients.partition.by_column:
        clients = min(5, int(streams.roster.sizes.min()))
        lines.append(
            f"clients: {{count: {clients}, partition: iid}}  # or dirichlet, shards, quantity"
        )
    if scenario.tasks.kind == "column":
        lines.append("tasks: {kind: column, setting: domain}  # one set of outputs. Or task, class")
    recipe = recipe_for(
        streams, clients=clients, horizon=chosen["horizon"], has_client_input=has_client_input
    )
    return "\n".join(lines) + "\n" + recipe.text, [*found, *recipe.remarks]


def _with_client_as_input(
    scenario: "Scenario", streams: "Streams", inputs: list[str] | None
) -> dict[str, Any]:
    """The keys of `data` that add the client to these `inputs`, or else to all that were found."""
    options = _file_options(scenario)
    agreed = streams.catalog.record["agreement"]
    if inputs is None:
        inputs = [name for name in agreed["features"] if not options.is_text_feature(name)]
    return {
        "features": [*inputs, options.client],
        "categorical": [*(name for name in agreed["categories"] if name in inputs), options.client],
    }


def _side_of_large_images(scenario: "Scenario", streams: "Streams") -> list[int] | None:
    """The size to which image files shrink, if a network that starts from nothing learns them."""
    sides = streams.catalog.input_shape[1:]
    if len(sides) != 2 or max(sides) <= _LONGEST_SIDE or not _file_options(scenario).path.is_dir():
        return None
    return [max(1, round(side * _LONGEST_SIDE / max(sides))) for side in sides]


def _file_options(scenario: "Scenario") -> "FileOptions":
    return cast("FileOptions", scenario.data)


def _streams(scenario: "Scenario", guessed: dict[str, Any]) -> "Streams":
    from fedcl.data import build_streams
    from fedcl.objectives.known import output_names

    names = partial(output_names, scenario.objective)
    partition = scenario.clients.partition
    try:
        return build_streams(scenario.data, scenario.tasks, partition, 1, 0, output_names=names)
    except InputError as error:
        keys = ", ".join(f"{key}: {_yaml(value)}" for key, value in guessed.items())
        hint = f"It was read with the guesses {keys}. " if keys else ""
        hint += "Give a key with --set data.KEY=VALUE."
        raise InputError(f"{error.message.rstrip('.')}. {hint}", error.key) from None


def _data_lines(
    chosen: dict[str, Any], given: set[str], streams: "Streams", columns: list[str], out: Path
) -> tuple[list[str], list[str]]:
    """The lines of the scenario's `data`, and those that tell the user what was found."""
    catalog = streams.catalog
    agreed = streams.catalog.record["agreement"]
    text = [chosen["text"]] if isinstance(chosen["text"], str) else chosen["text"] or []
    features = [n for n in agreed["features"] if not (text and n.startswith(f"{text[0]}["))]
    notes = {
        "label": _label_note(agreed),
        "target": "a number, so this is regression",
        "event": "whether the event was seen, so this is survival",
        "duration": "the time until the event, or until the row was last seen",
        "client": _some(agreed["clients"], "client"),
        "task": _some([task["name"] for task in agreed["tasks"]], "task"),
        "time": "the latest rows are the test",
        "group": "each stays on one side of the split",
        "text": "free text, which the encoder turns into inputs",
        "encoder": "it is not trained, and its features are the inputs",
        "period": "how long a task lasts: day, week, month, quarter, season or year",
        "window": "the rows in an input",
        "horizon": "how many rows ahead the answer lies",
        "features": "the inputs",
        "categorical": "real sites disclose these columns' values to each other",
        "test_fraction": "of each client's rows in each task. Or name a file as test_path",
        "missing": "a missing number is filled in. Or drop, refuse",
        "standardize": "as measured on the training rows",
    }
    chosen = chosen | {
        "period": agreed["period"] or chosen["period"],
        "horizon": chosen["horizon"] or None,
        "features": features if features or text else None,
        "categorical": list(agreed["categories"]) or None,
        "standardize": chosen["standardize"] and bool(catalog.outputs),
    }
    lines = ["data:"]
    found = []
    for key in dict.fromkeys(["kind", "path", *notes, *sorted(given)]):
        value = _near(chosen[key], out) if key.endswith("path") and chosen[key] else chosen[key]
        value = value[0] if key in ("target", "time") and len(value or ()) == 1 else value
        if value is not None:
            lines.append(f"  {key}: {_yaml(value)}" + (f"  # {notes[key]}" if key in notes else ""))
        elif key in ("client", "task") and not (key == "task" and agreed["period"]):
            among = _some(columns, "column")
            lines.append(f"  # {key}: COLUMN  # none was recognised among {among}")
        if value is not None and key in (
            "label",
            "target",
            "event",
            "duration",
            "client",
            "task",
            "time",
            "group",
            "text",
        ):
            which = f"column {value!r}" if isinstance(value, str) else f"columns {_yaml(value)}"
            found.append(f"{key}: {which}, {notes[key]}")
    inputs = _some([*features, *text], "column") if agreed["features"] else catalog.input_shape
    if isinstance(chosen["encoder"], str):
        inputs = f"{inputs}, with the encoder {chosen['encoder']}"
    return lines, [*found, f"inputs: {inputs}"]


def _label_note(agreed: dict[str, Any]) -> str:
    if agreed.get("target_kind") == "labels":
        return f"{count(len(agreed['targets']), 'label')}, of which a row may have several"
    if agreed.get("target_kind") == "masks":
        return f"a mask for each image, with {_some(agreed['labels'], 'value')}"
    return _some(agreed["labels"], "label")


def _ask(key: str, question: str, candidates: Sequence[str]) -> str:
    """Ask the user on a terminal. Anywhere else, stop and say which flag would answer."""
    listed = ", ".join(f"{name!r:.40}" for name in candidates[:40]) or "none"
    if not (candidates and can_ask()):
        flag = "--label, or --target for a number" if key == "label" else f"--set data.{key}=COLUMN"
        raise InputError(f"{question} The candidates are {listed}. Name it with {flag}.")
    show(f"{question} The candidates are {listed}.")
    while (answer := typer.prompt("Column")) not in candidates:
        show(suggest(answer, candidates[:200]))
    return str(answer)


def _one_path(files: list[Path]) -> str:
    """The glob that a shell has expanded into these files."""
    if len(files) == 1:
        return str(files[0])
    names = [file.name for file in files]
    start, end = (os.path.commonprefix([n[::way] for n in names])[::way] for way in (1, -1))  # noqa: RUF071
    suffix = end[end.find(".") :] if "." in end else ""
    for pattern in (f"*{suffix}", f"{glob.escape(start)}*{glob.escape(end)}"):
        if set(files[0].parent.glob(pattern)) == set(files):
            return str(files[0].parent / pattern)
    raise InputError("no glob names just these files. Put them in a folder, and name that.")


def _near(path: str, out: Path) -> str:
    """The path as seen from the folder of the scenario that is being written."""
    try:
        return Path(os.path.relpath(path, out.resolve().parent)).as_posix()
    except ValueError:  # another drive
        return path


def _some(names: list[Any], noun: str) -> str:
    """How many names there are and the first few, on one line that is safe in a YAML comment."""
    shown = names if len(names) <= 6 else [*names[:4], "...", names[-1]]
    return _printable(f"{count(len(names), noun)}: {', '.join(str(name)[:30] for name in shown)}")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def _yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
