"""ConFedMADE (Paul et al. 2024) and its two baselines: FedWeIT on a MADE.

The connectivity mask M is applied last:  (B * sigmoid(m) + A + sum alpha K) * M.
"""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.learners.shared.decomposition import AdaptiveStart
from fedcl.methods import Layout, Training
from fedcl.models.made import MADE
from fedcl.strategies.fedweit import FedWeIT


class FedWeITMADEStar(FedWeIT):
    """All clients have one M. Penalties and payloads ignore it."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    masks: ClassVar[str] = "shared"

    l1: NonNegativeFloat = 1e-4
    """The weight of the L1 penalty on A, the task-adaptive weights. Raise it for sparser tasks and
    fewer bytes."""
    adaptive_start: AdaptiveStart = "current"
    """What A starts from: the untrained base B, the current one, or the `previous` task's A as it
    is. The last two suit tasks that are much alike."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        if not isinstance(layout.model, MADE) or layout.model.masks != self.masks:
            raise InputError(
                f"'{self.kind}' needs the model {{kind: made, masks: {self.masks}}}, which "
                f"`method: {self.kind}` sets. For other models use 'fedweit'.",
                "model",
            )
        return []


class FedWeITMADE(FedWeITMADEStar):
    """Each client has an M of its own. Penalties and payloads ignore it."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    masks: ClassVar[str] = "per-client"


class ConFedMADE(FedWeITMADEStar):
    """All clients have one M, and only the entries that it leaves alive are penalised and sent."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    def alive(self, layout: Layout, kernel: str) -> Tensor | None:
        return layout.alive[kernel]
