"""Finds updates that are far larger than their peers'."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

import torch
from torch import Tensor

from fedcl.client.messages import Reply
from fedcl.core.tensors import Sparse, Tensors
from fedcl.network import WEIGHTS
from fedcl.scenario.channels import channel_of
from fedcl.scenario.resolved import ResolvedScenario

FACTOR = 20
"""How many times its peers' change an update may make to the parameters."""
WIDE_FACTOR = 10_000
"""The same for statistics, such as Fisher information, which vary much more among honest sites."""
WITHOUT_PEERS = 1e8
"""How many times the model's norm a part may have when there is nothing to compare it with."""
_BUFFERS = "weights' statistics"
_GROWN = "grown weights"


@dataclass(frozen=True)
class UpdateSize:
    """The L2 norm of each part of an update. For the weights it is the norm of their change."""

    norms: dict[str, float]
    rows: int
    model: float
    """The norm of the model that the site was sent, and at least 1."""

    @property
    def is_modest(self) -> bool:
        """Whether no part is larger than the model. Such an update passes whatever its peers do."""
        return all(norm <= self.model for norm in self.norms.values())


def measure(resolved: ResolvedScenario, reply: Reply, download: Tensors) -> UpdateSize:
    """The size of a reply's upload. What is malformed or NaN is left to the round's own checks."""
    channel = channel_of(resolved, "up")
    buffers = resolved.layout.buffers
    reference = resolved.capabilities.topology.reference(download)
    norms = dict[str, float]()
    try:
        payload = channel.decode_all(reply.payload, reference)
    except ValueError:
        payload = {}
    for part, decoded in payload.items():
        for name, value in decoded.items():
            tensor = value.values if isinstance(value, Sparse) else value
            start = download.get(name) if part == WEIGHTS and tensor is value else None
            key = _BUFFERS if part == WEIGHTS and name in buffers else part
            if start is not None and (start.shape, start.dtype) == (tensor.shape, tensor.dtype):
                tensor = tensor - start if tensor.is_floating_point() else tensor
            elif key == WEIGHTS and tensor is value:  # It has grown, so its norm is not a change.
                key = _GROWN
            norms[key] = math.hypot(norms.get(key, 0.0), _norm([tensor]))
    known = {part: norm for part, norm in norms.items() if not math.isnan(norm)}
    model = _norm(tensor for name, tensor in download.items() if name not in buffers)
    # Whether a clipped update is merged must not depend on the other sites' updates.
    return UpdateSize(known, reply.examples, max(model, 1.0, resolved.protection.longest_change))


class OutlierScreen:
    """Judges each update against the median of its peers, and against the run's earlier pace.

    The earlier pace counts because a site that meets something new moves as fast as all did at the
    start, while peers that have converged hardly move.
    """

    def __init__(self) -> None:
        self.pace: dict[str, tuple[float, int]] = {}
        """By part, the largest median norm of accepted updates so far, with its number of rows."""

    def fault(self, size: UpdateSize, peers: Sequence[UpdateSize]) -> str | None:
        """Why this update is too large, or None. A site with more rows may move further."""
        for part, norm in size.norms.items():
            known = [
                reference for reference in (_median(peers, part), self.pace.get(part)) if reference
            ]
            factor = FACTOR if part == WEIGHTS else WIDE_FACTOR
            limits = [factor * usual * max(1, size.rows / rows) for usual, rows in known]
            if limits and norm > max(size.model, *limits):
                return f"its '{part}' is over {factor:,} times as large as the other sites'"
            if not limits and norm > WITHOUT_PEERS * size.model:
                return f"its '{part}' is over {WITHOUT_PEERS:,.0f} times as large as the model"
        return None

    def remember(self, accepted: Sequence[UpdateSize]) -> None:
        """Take the latest accepted update of each site into the run's pace."""
        for part in {part for size in accepted for part in size.norms}:
            if (usual := _median(accepted, part)) and usual > self.pace.get(part, (0.0, 0)):
                self.pace = self.pace | {part: usual}


def _median(sizes: Sequence[UpdateSize], part: str) -> tuple[float, int] | None:
    found = [(size.norms[part], size.rows) for size in sizes if size.norms.get(part)]
    return median_low(found) if found else None


def _norm(tensors: Iterable[Tensor]) -> float:
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    # In float64, since the square of a large float32 overflows, and in pieces to save memory.
    pieces = (piece.double() for tensor in floats for piece in tensor.reshape(-1).split(1 << 18))
    return math.hypot(*(float(torch.linalg.vector_norm(piece)) for piece in pieces))
