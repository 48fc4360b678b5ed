"""`fedcl compare`."""

from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Annotated, Any

from rich import box
from rich.table import Table
from typer import Option
from typer.core import TyperCommand

from fedcl.cli.arguments import (
    Cohort,
    Device,
    RayAddress,
    RayCpus,
    RayGpus,
    RayWorkers,
    ScenarioName,
    Settings,
    runtime_choice,
)
from fedcl.cli.terminal import console, count, note, plain, show, show_folder, tell
from fedcl.core.errors import RunError

if TYPE_CHECKING:
    from fedcl.compare.rows import Comparison
    from fedcl.compare.trials import Trial

_TITLE_WIDTH = 10


class Command(TyperCommand):
    """Reads `--method a b` as `--method a --method b`, which the parser cannot do itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        option, further, named = "", [], False
        words = iter(enumerate(args))
        for place, word in words:
            if word.startswith("-"):
                option, has_value, _ = word.partition("=")
                if not has_value and option != "--":
                    next(words, None)
            elif option == "--method":
                further.append(place)
            else:
                named = True
        methods = further if named else further[:-1]  # The scenario may come last.
        spelt = [f"--method={word}" if n in methods else word for n, word in enumerate(args)]
        return super().parse_args(ctx, spelt)


def command(
    scenario: ScenarioName,
    out: Annotated[
        Path, Option(metavar="DIR", help="Holds the runs and the table. Finished runs are kept.")
    ],
    methods: Annotated[
        list[str] | None,
        Option("--method", metavar="NAME...", help="The presets. By default the scenario's own."),
    ] = None,
    varied: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=V1,V2", help="Try each value. Several make a product."),
    ] = None,
    seeds: Annotated[
        int, Option(metavar="N", min=1, help="How many seeds, from the scenario's own.")
    ] = 1,
    settings: Settings = None,
    target: Annotated[
        float | None, Option(metavar="X", help="Report the bytes and time to reach this score.")
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="ROW", help="The row to take differences from. By default the first."),
    ] = None,
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, help="Runs at once. By default one per CPU.")
    ] = None,
    device: Device = "auto",
    cohort: Cohort = None,
    runtime: Annotated[str, Option(metavar="local|ray", help="Where the runs go.")] = "local",
    ray_address: RayAddress = None,
    ray_workers: RayWorkers = None,
    ray_cpus: RayCpus = None,
    ray_gpus: RayGpus = None,
) -> None:
    """Run SCENARIO under several methods, settings and seeds, and make one table."""
    from fedcl.compare.grid import variants

    grid = variants(methods or (), varied or ())  # A slip here is told without waiting for torch.
    from fedcl.compare.comparison import compare

    out = out.expanduser()
    comparison = compare(
        scenario,
        out,
        grid,
        _Log(),
        overrides=settings or (),
        seeds=seeds,
        target=target,
        baseline=baseline,
        device=device,
        cohort=cohort,
        jobs=jobs,
        runtime=runtime_choice(runtime, ray_address, ray_workers, ray_cpus, ray_gpus),
    )
    _show_notes(comparison)
    show_comparison(comparison)
    show_folder(out)
    runs = [run for row in comparison.rows for run in row.runs]
    if missing := sum(run.status != "finished" for run in runs):
        raise RunError(f"{missing:,} of {count(len(runs), 'run')} did not finish")


class _Log:
    """A line on standard error for each run that ends."""

    def __init__(self) -> None:
        self._ended = self._total = 0
        self._told: set[tuple[str, str]] = set()

    def begin(self, to_run: int, finished: int) -> None:
        self._total = to_run
        tell(f"{count(to_run, 'run')} to do, {finished:,} finished already")

    def ended(self, trial: "Trial", error: str | None) -> None:
        self._ended += 1
        outcome = "finished" if error is None else f"failed: {error}"
        tell(f"{self._ended}/{self._total}  {trial.label}, seed {trial.seed} {outcome}")

    def note(self, text: str) -> None:
        note(text)

    def refused(self, trial: "Trial", reason: str) -> None:
        if (trial.label, reason) not in self._told:
            self._told.add((trial.label, reason))
            tell(f"{trial.label}: {reason}", label="refused", style="yellow")


def _show_notes(comparison: "Comparison") -> None:
    notes = (f"{r.method}: {text}" for r in comparison.rows for run in r.runs for text in run.notes)
    for text in dict.fromkeys(notes):
        note(text)


def show_comparison(comparison: "Comparison") -> None:
    from fedcl.compare.display import Column, labels, legend, sections

    rows, names = comparison.rows, labels(comparison)
    if len(names) > 2:  # A column for each key would leave no room for the figures.
        names[1:] = [Column("variation", ["\n".join(r.variant.overrides) for r in rows], False)]
    show(comparison.name, "bold")
    for section in sections(comparison):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in names:
            table.add_column(plain(column.title), overflow="fold")
        for column in section:
            side: Any = "right" if column.numeric else "left"
            # Cells stay whole, and a long title is wrapped to leave room for the others.
            width = max(map(len, (*column.cells, *column.title.split())))
            title = "\n".join(wrap(column.title, max(width, _TITLE_WIDTH)))
            table.add_column(plain(title), justify=side, no_wrap=True)
        for cells in zip(*(column.cells for column in (*names, *section)), strict=True):
            table.add_row(*map(plain, cells))
        show()
        console().print(table)
    show()
    for line in (*legend(comparison), *comparison.problems):
        show(line)
