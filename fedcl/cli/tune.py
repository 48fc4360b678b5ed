"""`fedcl tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from fedcl.cli.arguments import Cohort, Device, ScenarioName, Seed, Settings
from fedcl.cli.run import show_summary
from fedcl.cli.terminal import count, note, show, show_table, tell
from fedcl.core.errors import InputError, RunError

if TYPE_CHECKING:
    from fedcl.tuning.search import Outcome, Search

_SHOWN = 10


def command(
    scenario: ScenarioName,
    out: Annotated[
        Path, Option(metavar="DIR", help="Holds the trials and the winner. Finished runs are kept.")
    ],
    search: Annotated[
        list[str] | None,
        Option(
            metavar="[METHOD:]KEY=VALUES",
            help="LOW..HIGH, log:LOW..HIGH or V1,V2. Repeatable. "
            "By default the learning rate and the method's strength.",
        ),
    ] = None,
    trials: Annotated[int, Option(metavar="N", min=1, help="Settings to try for a method.")] = 20,
    first_tasks: Annotated[
        str | None,
        Option(metavar="N|all", help="Tune on N tasks and report on the rest. By default 2."),
    ] = None,
    settings: Settings = None,
    methods: Annotated[
        list[str] | None,
        Option("--method", metavar="NAME...", help="The presets. By default the scenario's own."),
    ] = None,
    seed: Seed = None,
    device: Device = "auto",
    cohort: Cohort = None,
) -> None:
    """Choose each method's settings on validation rows, and write and run the winners."""
    from fedcl.compare.grid import method_names

    first, names = _first_tasks(first_tasks), method_names(methods or ())
    from fedcl.tuning.search import BEST, TABLE, tune

    out = out.expanduser()
    searches = tune(
        scenario,
        out,
        _Log(),
        methods=names,
        overrides=settings or (),
        seed=seed,
        search=search or (),
        trials=trials,
        first_tasks=first,
        device=device,
        cohort=cohort,
    )
    several = len(searches) > 1
    for each in searches:
        if each.result is not None:
            name = each.scenario.name + (f", {each.method}" if several else "")
            show_summary(name, each.result.summary, each.result.path)
            show()
    show(f"Trials: {out / TABLE}")
    if any(each.best for each in searches):
        show(f"Winning scenario: {out / BEST}")
        if several:
            show("Give that file to `fedcl compare` to rank the methods, each with its winner.")
    if errors := [f"{each.method}: {each.error}" for each in searches if each.error]:
        raise RunError("; ".join(errors))


def _first_tasks(text: str | None) -> int | Literal["all"] | None:
    if text is None:
        return None
    if text == "all":
        return "all"
    if not text.isdecimal():
        raise InputError(f"--first-tasks: expected a number or 'all', not '{text}'")
    return int(text)


class _Log:
    """A line on standard error for each trial, and a table of each method's best."""

    def begin(self, search: "Search", trials: int) -> None:
        self._trials, space, first_tasks = trials, search.space, search.stages.first
        tasks = f"each client's first {count(first_tasks, 'task')}" if first_tasks else "every task"
        tell(f"{search.method}: {count(trials, 'trial')} on the validation rows of {tasks}")
        tell("  ".join(f"{key}={values}" for key, values in space.items()), label="searching")

    def note(self, text: str) -> None:
        note(text)

    def ended(self, outcome: "Outcome") -> None:
        end = f"failed: {outcome.error}" if outcome.error else f"scored {outcome.score:.4f}"
        tell(f"{outcome.number}/{self._trials}  {' '.join(outcome.settings.overrides)} {end}")

    def chosen(self, search: "Search", best: "Outcome") -> None:
        ranked = sorted((o for o in search.outcomes if o.score is not None), key=lambda o: o.loss)
        columns = ["trial", *dict(best.settings.variation), f"validation {best.scored_by}"]
        rows = [
            (o.number, *dict(o.settings.variation).values(), f"{o.score:.4f}")
            for o in ranked[:_SHOWN]
        ]
        show_table(columns, rows, numeric=columns)
        show()
        settings = " ".join(best.settings.overrides)
        show(f"Best: trial {best.number}, {settings} ({search.method})", "bold")
        show()
        tell("Running the winner from fresh weights.")
