"""The arguments that several commands take."""

from typing import Annotated, Any

from typer import Argument, Option

from fedcl.core.errors import InputError

ScenarioName = Annotated[
    str, Argument(metavar="SCENARIO", help="A YAML file, or a name from `fedcl list`.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, as in training.lr=0.1. Repeatable."),
]
DataSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="data.KEY=VALUE", help="Say how FILE is to be read. Repeatable."),
]
Method = Annotated[
    str | None, Option("--method", metavar="NAME", help="A preset that replaces the file's method.")
]
Seed = Annotated[int | None, Option("--seed", metavar="N", help="Replaces the scenario's seed.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to train.")]
Runtime = Annotated[str, Option(metavar="local|ray", help="Where clients run.")]
RayAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="A Ray cluster to join. By default a private Ray is started."),
]
RayWorkers = Annotated[
    int | None, Option(metavar="N", help="Ray workers. By default as many as there is room for.")
]
RayCpus = Annotated[float | None, Option(metavar="X", help="CPUs per Ray worker. By default 1.")]
RayGpus = Annotated[
    float | None, Option(metavar="X", help="The share of a GPU per Ray worker, such as 0.25.")
]
Cohort = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Clients trained as one batch. 1 is one at a time."),
]
Extend = Annotated[
    str | None,
    Option(metavar="SCENARIO", help="Continue a finished run with more tasks, rounds or clients."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the own code that DIR names, even if it is new to you.")
]


def data_settings(settings: list[str] | None) -> list[str]:
    if others := [setting for setting in settings or () if not setting.startswith("data.")]:
        raise InputError(f"--set {others[0]}: this command takes only keys of `data`")
    return settings or []


def runtime_choice(
    kind: str, address: str | None, workers: int | None, cpus: float | None, gpus: float | None
) -> dict[str, Any]:
    return {"kind": kind, "address": address, "workers": workers, "cpus": cpus, "gpus": gpus}
