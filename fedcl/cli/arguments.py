"""The arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

ScenarioName = Annotated[
    str, Argument(metavar="SCENARIO", help="A YAML file, or a name from `fedcl list`.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, as in training.lr=0.1. Repeatable."),
]
Method = Annotated[
    str | None, Option("--method", metavar="NAME", help="A preset that replaces the file's method.")
]
Seed = Annotated[int | None, Option("--seed", metavar="N", help="Replaces the scenario's seed.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
