"""A run, read back from its folder."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fedcl.core.errors import InputError, suggest
from fedcl.core.trust import opening
from fedcl.migrations.records import read_summary
from fedcl.results.status import is_site
from fedcl.results.tables import table_names

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

    from fedcl.inference.trained import TrainedModel
    from fedcl.metrics.names import ScoredModel
    from fedcl.results.record import Summary
    from fedcl.scenario import Overrides, Scenario


@dataclass(frozen=True, repr=False)
class Result:
    """A run's summary, or a site's status. All else is read when it is asked for."""

    path: Path
    summary: dict[str, Any]
    _trust_code: bool = field(default=False, compare=False)
    _data: object = field(default=None, compare=False)
    """The run's `data` section, which keeps data that was given in Python findable."""

    @property
    def metrics(self) -> dict[str, float | None]:
        """Means over clients, or None if undefined or not measured. See `table("metrics")`."""
        return dict(self.summary["metrics"])

    @cached_property
    def scenario(self) -> "Scenario":
        """The scenario that repeats the run. Reading it imports the own code that it names, which
        this user must have run before, unless the run was loaded with `trust_code`."""
        from fedcl.scenario import load_scenario

        with opening(self.path, self._trust_code):
            return load_scenario(self.path / "scenario.yaml")

    @cached_property
    def rounds(self) -> "DataFrame":
        """The rows of `rounds.csv`."""
        return self.table("rounds")

    @cached_property
    def evaluations(self) -> "DataFrame":
        """The rows of `evaluations.csv`."""
        return self.table("evaluations")

    @cached_property
    def messages(self) -> "DataFrame":
        """The rows of `messages.csv`."""
        return self.table("messages")

    @property
    def tables(self) -> list[str]:
        """The names of the run's tables, with those of its methods, such as `attention`."""
        return table_names(self.path)

    def table(self, name: str) -> "DataFrame":
        """One of `tables`. The names of clients and tasks are text, as they were given."""
        from fedcl.results.frames import read_frame

        if name not in self.tables:
            raise InputError(f"{self.path} has no {name}.csv. {suggest(name, self.tables)}")
        return read_frame(self.path, name)

    def model(
        self,
        client: int | str | None = None,
        task: int | str | None = None,
        *,
        scored: "ScoredModel | None" = None,
        overrides: "Overrides" = (),
        trust_code: bool = False,
    ) -> "TrainedModel":
        """The model that was scored: the global one, or a client's own, for one of its tasks.

        `scored` picks among the models that the run scored: `global`, `local` or `latest`.
        `overrides` say how to read new files, such as `{"data.missing_values": [-999]}`.
        `trust_code` lets the run's own code run even if this user has not run it before.
        """
        from fedcl.inference.trained import TrainedRun

        run = TrainedRun(self.path, overrides, trust_code=trust_code or self._trust_code)
        return run.model(client, task, scored)

    def weights(self) -> dict[str, "Tensor"]:
        """The final global model's `state_dict`, on the CPU."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        from fedcl.inference.in_use import folder_in_use

        file = folder_in_use(self.path) / "model.safetensors"
        if not file.exists():
            personal = self.path / "clients"
            hint = f" The clients' own models are in {personal}." if personal.is_dir() else ""
            raise InputError(f"{self.path} holds no global model.{hint}")
        try:
            # Copies, because Windows cannot replace a file while tensors are mapped from it.
            return {name: tensor.clone() for name, tensor in load_file(file).items()}
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} is damaged: {error}") from None

    def _repr_html_(self) -> str | None:
        from fedcl.results.captions import summary_html

        if "site" in self.summary:
            return None
        return summary_html(self.path, cast("Summary", self.summary))

    def __repr__(self) -> str:
        known = {name: value for name, value in self.metrics.items() if value is not None}
        return f"Result({str(self.path)!r}, metrics={known})"


def load_run(
    path: str | os.PathLike[str],
    *,
    model: Callable[..., Any] | None = None,
    trust_code: bool = False,
) -> Result:
    """Read a run's folder, or a site's state folder.

    Its `scenario` and `model()` import the own code that the run names. They refuse code that this
    user has not run before, unless `trust_code` is set. If the run was given its `model` as a
    function in another process, they need that function again.
    """
    folder = Path(path).expanduser()
    file = folder / "summary.json"
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run: there is no such folder")
    if model is not None:
        from fedcl.scenario.objects import give_model_again

        give_model_again(folder, model, trust_code)
    if is_site(folder):
        from fedcl.results.site import read_site_status

        return Result(folder.absolute(), read_site_status(folder), trust_code)
    if not file.exists():
        if (folder / "rounds.csv").exists():
            raise InputError(f"{folder} has no summary.json: its run is still going, or was killed")
        raise InputError(f"{folder} is not a run: it has no summary.json")
    summary = read_summary(file)
    if not isinstance(summary.get("metrics"), dict):
        raise InputError(f"{file} is damaged: it has no metrics")
    # Absolute, because the tables are read later, perhaps from another working directory.
    return Result(folder.absolute(), summary, trust_code)
