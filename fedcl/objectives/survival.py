"""Survival: how long until an event, where some rows end before theirs was seen.

The model gives each row a Weibull distribution, whose cumulative hazard H at the time t is

    log H(t) = risk + shape * log t

with t in units of the mean duration. The loss is the negative log-likelihood, H(t) - event *
log H'(t). It is a sum over rows, so a federation minimises the same loss as pooled training would.
Cox's partial likelihood compares rows with each other, and would change with how they are spread.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedcl.data.record import TargetKind
from fedcl.metrics.names import Metric
from fedcl.metrics.ranking import c_index
from fedcl.objectives.base import Objective
from fedcl.objectives.ranking import binned

_SHORTEST = 1e-3
"""In the loss a duration is at least this share of the mean, since 0 has no logarithm."""
_WIDEST_LOG_SHAPE = 2.0
_STEEPEST_LOG_HAZARD = 3.0
"""Past this the exponential goes on as a straight line, so that no step can overflow."""
_BINS_PER_DOUBLING = 16
_DOUBLINGS = 12
"""Durations are told apart from 2^-12 to 2^12 times their mean."""
_BINS_PER_RISK = 32


class Survival(Objective):
    """A row's target is its event, as 0 or 1, and its duration. The score is Harrell's C-index."""

    score: ClassVar[str] = "c_index"
    takes: ClassVar[tuple[TargetKind, ...]] = ("survival",)
    has_task_heads: ClassVar[bool] = True

    shape: PositiveFloat | Literal["learned"] = 1.0
    """The Weibull shape. At 1 a row's hazard is constant, and above 1 it grows with time. `learned`
    has the model give each row its own. That makes median durations truer where there are thousands
    of events, and ranks worse where there are few."""

    def output_names(self, targets: Sequence[str]) -> Sequence[str]:
        return ("risk", "shape") if self.shape == "learned" else ("risk",)

    @property
    def targets(self) -> tuple[str, ...]:
        return "risk", "median_duration"

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return ("baseline",)

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        risk, log_shape = self._parameters(outputs)
        event, duration = y.unbind(-1)
        log_time = duration.clamp_min(_SHORTEST).log()
        log_hazard = risk + log_shape.exp() * log_time
        bounded = log_hazard.clamp_max(_STEEPEST_LOG_HAZARD)
        hazard = bounded.exp() * (1 + log_hazard - bounded)
        return hazard - event * (log_hazard + log_shape - log_time)

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The censored rows and those with an event, by the bins of their duration and risk."""
        risks, risk_bins = binned(self._parameters(outputs)[0], _BINS_PER_RISK)
        event, duration = y.double().unbind(-1)
        doublings = duration.log2().clamp(-_DOUBLINGS, _DOUBLINGS) + _DOUBLINGS
        durations = (doublings * _BINS_PER_DOUBLING).round().long()
        shape = 2, 2 * _DOUBLINGS * _BINS_PER_DOUBLING + 1, risk_bins
        cells = (event.long() * shape[1] + durations) * risk_bins + risks
        return cells.bincount(minlength=math.prod(shape)).view(shape)

    def score_of(self, statistics: Tensor) -> float | None:
        return c_index(*statistics.numpy())

    def figures_of(self, statistics: Tensor) -> dict[Metric, float | None]:
        return {"baseline": 0.5}

    def in_user_units(self, outputs: Tensor) -> Tensor:
        """Each row's risk, and the duration by which its event is as likely as not."""
        risk, log_shape = self._parameters(outputs.double())
        median = ((math.log(math.log(2)) - risk) / log_shape.exp()).exp()
        return torch.stack([risk, median * self.record["std"][1]], 1)

    def _parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's risk, and the logarithm of its shape."""
        outputs = self.open_outputs(outputs)
        risk = outputs[..., 0]
        if self.shape == "learned":
            return risk, _WIDEST_LOG_SHAPE * (outputs[..., 1] / _WIDEST_LOG_SHAPE).tanh()
        return risk, torch.full_like(risk, math.log(self.shape))
