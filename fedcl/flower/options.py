"""The options of a strategy that matter only in a Flower app."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, SkipValidation, ValidationError

from fedcl.core.options import Options
from fedcl.flower.models import MakeModel
from fedcl.scenario.errors import explain


class NodeSampling(Options):
    """Flower's usual options. A strategy takes them when it is made, and in `start`."""

    fraction_train: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the connected nodes that trains in a round."""
    fraction_evaluate: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the connected nodes that is scored after a round. At 0 none is."""
    min_train_nodes: PositiveInt = 1
    """The fewest nodes that train in a round."""
    min_evaluate_nodes: NonNegativeInt = 1
    """The fewest nodes that are scored, unless `fraction_evaluate` is 0."""
    min_available_nodes: PositiveInt = 1
    """How many nodes a round waits for. Set it to their number, or the first may start alone."""


class ServerOptions(NodeSampling):
    """All that `start` takes beyond the arguments of Flower's own."""

    model: MakeModel | None = None
    """Builds the network, for a strategy whose server runs it."""
    server_data: SkipValidation[Sequence[Any]] | None = None
    """A data set for each task, for a strategy whose server trains on rows of its own."""
    compression: Mapping[str, Any] | None = None
    """The clients' codecs. The server needs to be told only if one is your own code."""
    objective: Any = None
    """The clients' objective. The server needs to be told only if it is your own code."""
    quorum: PositiveInt | None = None
    """The fewest updates that a round merges. By default, a majority of the nodes must answer."""
    out: Path | None = None
    """A run folder, with checkpoints and a report. A new server goes on from what it holds."""
    device: str = "cpu"
    """Where the server merges: `cpu`, `cuda` or `auto`."""

    def changed(self, options: Mapping[str, Any]) -> "ServerOptions":
        """A copy with these options too. Raises InputError for a wrong one."""
        values = dict(self) | dict(options)
        try:
            return ServerOptions.model_validate(values)
        except ValidationError as error:
            raise explain(error, values) from None

    @property
    def needed(self) -> int:
        """How many nodes must be there for a round to begin."""
        scored = self.min_evaluate_nodes if self.fraction_evaluate else 0
        return max(self.min_available_nodes, self.min_train_nodes, scored)
