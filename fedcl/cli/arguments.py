"""The arguments and options that several commands take, and how one is declared."""

from typing import Annotated, Any

from typer import Argument, Option

from fedcl.core.errors import InputError


def option(metavar: str | None, help: str, *flags: str, **limits: Any) -> Any:
    """An option whose value the help calls `metavar`. By default its parameter names its flag."""
    return Option(*flags, metavar=metavar, help=help, **limits)


def argument(metavar: str, help: str) -> Any:
    """A positional argument, which the help calls `metavar`."""
    return Argument(metavar=metavar, help=help, show_default=False)


Words = list[str] | None
"""The values of an option that may be repeated."""

ScenarioName = Annotated[str, argument("SCENARIO", "A YAML file, or a name from `fedcl list`.")]
Settings = Annotated[
    Words,
    option(
        "KEY=VALUE",
        "Change a key without editing the scenario, as in training.lr=0.1. Repeatable.",
        "--set",
    ),
]
DataSettings = Annotated[
    Words,
    option("data.KEY=VALUE", "Say how to read FILE, if the guess is wrong. Repeatable.", "--set"),
]
Method = Annotated[
    str | None,
    option("NAME", "Use this preset from `fedcl list` in place of the scenario's method."),
]
Methods = Annotated[
    Words,
    option(
        "NAME...", "Presets from `fedcl list`. By default the scenario's own method.", "--method"
    ),
]
Seed = Annotated[int | None, option("N", "Use this seed, to repeat a run with other draws.")]
Json = Annotated[bool, option(None, "Print JSON, for a script to read.", "--json")]
Device = Annotated[str, option("auto|cpu|cuda", "Where to train. auto takes a GPU if it can.")]
Runtime = Annotated[str, option("local|ray", "Where to run. Use ray for many CPUs or machines.")]
RayAddress = Annotated[
    str | None, option("HOST:PORT", "Join this Ray cluster. By default a private Ray is started.")
]
RayWorkers = Annotated[int | None, option("N", "How many Ray workers. By default all that fit.")]
RayCpus = Annotated[float | None, option("X", "The CPUs of each Ray worker. By default 1.")]
RayGpus = Annotated[float | None, option("X", "Each Ray worker's share of a GPU, such as 0.25.")]
Cohort = Annotated[
    int | None, option("N", "How many clients train as one batch. Lower it to save memory.", min=1)
]
Extend = Annotated[
    str | None, option("SCENARIO", "Continue a finished run with more tasks, rounds or clients.")
]
TrustCode = Annotated[
    bool, option(None, "Run the own code that DIR names, even if it is new to you.", "--trust-code")
]


def data_settings(settings: list[str] | None) -> list[str]:
    """The `--set` options of a command that only reads data. Any other key is an `InputError`."""
    if others := [setting for setting in settings or () if not setting.startswith("data.")]:
        raise InputError(f"--set {others[0]}: this command takes only keys of `data`")
    return settings or []


def runtime_choice(
    kind: str, address: str | None, workers: int | None, cpus: float | None, gpus: float | None
) -> dict[str, Any]:
    """`--runtime` and the `--ray-...` options as the `runtime` argument of a run."""
    return {"kind": kind, "address": address, "workers": workers, "cpus": cpus, "gpus": gpus}
