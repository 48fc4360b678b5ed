"""Replies that wait for their turn to be merged. Large ones wait on the disk."""

import math
import tempfile
import weakref
from pathlib import Path

from fedcl import network
from fedcl.client.messages import Reply
from fedcl.core import archive
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.objectives.final import extra_bytes
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.server.outliers import measure

IN_MEMORY = 1 << 20
"""The most bytes of an upload that are kept in memory."""
HEADROOM = 16 << 20
"""The bytes that any reply may have, whatever the model. A handshake must fit into them."""
MODELS_PER_REPLY = 8
"""A strategy may upload statistics, or sparse tensors with their indices, beside the weights."""


class HeldReply:
    """A reply to a training job, with the size of its update."""

    def __init__(
        self, resolved: ResolvedScenario, reply: Reply, download: Tensors, folder: Path
    ) -> None:
        self.size = measure(resolved, reply, download)
        self._device = resolved.layout.device
        self._reply: Reply | None = reply
        if sum(part.size for part in reply.payload.values()) > IN_MEMORY:
            try:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._file.write(archive.to_bytes(reply))
                self._file.flush()
            except OSError as error:
                raise RunError(f"cannot write to {folder}: {error.strerror}") from error
            self._reply = None

    def load(self) -> Reply:
        """The reply, with its upload in memory."""
        if self._reply is not None:
            return self._reply
        self._file.seek(0)
        reply: Reply = archive.from_bytes(self._file.read(), (Reply, *network.STORED), self._device)
        return reply


def largest_reply(resolved: ResolvedScenario) -> int:
    """The most bytes that a site's reply can need in this run."""
    layout = resolved.layout
    bounds = resolved.capabilities.bounds
    initial = layout.initial()
    shapes = bounds or {name: initial[name].shape for name in resolved.shared}
    model = sum(math.prod(shape) for shape in shapes.values()) * layout.dtype.itemsize
    counts = extra_bytes(layout.objective) * len(resolved.models)
    return HEADROOM + MODELS_PER_REPLY * model + counts
