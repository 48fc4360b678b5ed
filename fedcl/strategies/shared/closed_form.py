"""Heads that are worked out from sums over frozen features, without a training step.

A client uploads its sums once for each task, and the server adds them to all earlier ones. So the
head is that of the pooled rows, whatever the partition and the order of tasks.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import torch
from pydantic import PositiveFloat, PrivateAttr
from torch import Tensor

from fedcl.core.errors import InputError, RunError
from fedcl.core.machine import memory_bytes
from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Layout, Method, Passes, Server, Training, Update, Visit
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean
from fedcl.methods.capabilities import has
from fedcl.methods.method import hook_names
from fedcl.methods.strategy import UsualValues
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.network.bits.forms import Form, Significant
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.sums import NoisySums, ReleasesSums, row_weights
from fedcl.strategies.shared import class_sums, triangle
from fedcl.strategies.shared.class_sums import CLASS_SUMS, ROWS
from fedcl.strategies.shared.distilling import ClassifierStrategy
from fedcl.strategies.shared.gram_factor import GramFactor

GRAM = "gram"
SUMS = "sums"
_USUAL_RIDGE = 0.1
_ROWS_AT_ONCE = 1024


class ClosedFormHead(ReleasesSums, SummingStrategy, ClassifierStrategy):
    """A head from the sum of each class's features. The layers below it stay as they start."""

    trains: ClassVar[bool] = False
    schedules: ClassVar[tuple[str, ...]] = ("sync",)
    uploads: ClassVar[tuple[str, ...]] = (CLASS_SUMS,)
    reveals: ClassVar[str] = "each class's number of rows and the sum of their features"

    _noise: NoisySums | None = PrivateAttr(None)

    def with_noise(self, mechanism: Mechanism) -> Self:
        private = self.model_copy()
        private._noise = NoisySums(mechanism, len(self.uploads))
        return private

    @abstractmethod
    def head(self, layout: Layout, totals: Tensors) -> Tensors:
        """The head's tensors, from the sums over all rows so far."""

    def expand(self, weights: Tensors, features: Tensor) -> Tensor:
        """What the head reads, given the features that the model's last layer is given."""
        return features

    def width(self, layout: Layout) -> int:
        """How many values `expand` gives for a row."""
        return layout.initial()[str(layout.head)].shape[1]

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if layout.head not in layout.trainable:
            raise InputError(f"'{self.kind}' sets the head, which is frozen", "model.freeze")
        if training.class_weights != "none":
            raise InputError(f"'{self.kind}' counts each row once", "training.class_weights")
        if layout.hidden_weights and layout.model.weights is None and not layout.model.custom:
            notes.append(
                f"'{self.kind}' trains nothing, so the model's hidden layers stay random. Use the "
                "model 'linear' with data.encoder, or set model.weights."
            )
        return notes

    def refuses(self, other: Method) -> str | None:
        if has(other, *hook_names()):
            return "it takes no training step and forgets nothing. Use the learner 'finetune'."
        return None

    def settled_tensors(self, layout: Layout) -> Mapping[str, int]:
        head = head_names(layout)
        return {name: 0 for name in (*layout.trainable, *layout.buffers) if name not in head}

    def forms(self, layout: Layout) -> Mapping[str, Form | None]:
        """A head is sent once, so no later round could make up for a coarse one. Noise leaves a
        Gram matrix with no thin factor."""
        gram = Significant() if self._noise else GramFactor(self.width(layout))
        return {WEIGHTS: Significant(), GRAM: gram}

    def usual_values(self, layout: Layout, shared: Tensors) -> UsualValues:
        width = self.width(layout)
        classes = max(len(task.outputs) for task in layout.catalog.tasks)
        sizes = {CLASS_SUMS: classes * width, GRAM: triangle.triangle_size(width)}
        head = sum(tensor.numel() for tensor in shared.values())
        return UsualValues(up={part: sizes[part] for part in self.uploads}, down={WEIGHTS: head})

    # The client

    @torch.no_grad()
    def reply(self, client: Client) -> tuple[Client, Payload]:
        task = client.context.roster.orders[client.id][client.position]
        sent = _sent(client)
        if task in sent:
            return client, {}
        rows = client.examples()
        net = client.net()
        layout = client.layout
        outputs = layout.catalog.outputs
        width = self.width(layout)
        sums = torch.zeros(outputs, width, dtype=layout.dtype, device=layout.device)
        gram_size = triangle.triangle_size(width) if GRAM in self.uploads else 0
        gram = torch.zeros(gram_size, dtype=sums.dtype)
        roots = row_weights(self._noise.mechanism if self._noise else None, client).sqrt()[:, None]
        for part, root in zip(rows.chunks(_ROWS_AT_ONCE), roots.split(_ROWS_AT_ONCE), strict=False):
            features = self._features(net, client.weights, part.x) * root
            sums += class_sums.by_class(features * root, part.y, outputs)
            if GRAM in self.uploads:
                triangle.add_gram(gram, features)
        labels = rows.y
        if self._noise:  # Every class is sent, as if it had one row.
            sums, gram = self._noise.noisy([sums, gram], client)
            labels = torch.arange(outputs, device=layout.device)
        parts = {CLASS_SUMS: class_sums.held_classes({SUMS: sums}, labels)}
        parts[GRAM] = {GRAM: gram.to(layout.device)}
        return client.remember(sent=[*sent, task]), {part: parts[part] for part in self.uploads}

    def _features(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        if self._noise is None:
            return self.expand(weights, net.features(weights, x)[1])
        return self._noise.bounded(self.expand(weights, self._noise.features(net, weights, x)))

    # The server

    def send(self, server: Server, visit: Visit) -> Payload:
        return super().send(server, visit) if visit.opens else {}

    def fault(self, server: Server, payload: Payload) -> str | None:
        layout = server.model_layout
        width = self.width(layout)
        gram = dense(payload, GRAM)
        is_share = self._noise and self._noise.mechanism.is_distributed
        dtype = torch.float64 if is_share else layout.dtype
        wanted = {GRAM: ((triangle.triangle_size(width),), dtype)}
        form = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in gram.items()}
        if form != (wanted if GRAM in self.uploads else {}):
            return f"its '{GRAM}' is not of the model's features"
        outputs = layout.catalog.outputs
        return class_sums.class_sums_fault(payload, outputs, {SUMS: width}, dtype)

    @property
    def precise_sums(self) -> Mapping[str, Literal[64, 128]]:
        # Private features have length 1, and their noise is far larger than any rounding.
        return {} if self._noise else {GRAM: 128}

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        sums = class_sums.all_classes(update.payload, server.model_layout.catalog.outputs)
        return sums | dense(update.payload, GRAM), 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        layout = server.model_layout
        totals = class_sums.added(server.state.get("totals", {}), total.sums())
        solved = self.head(layout, totals)
        head = {name: tensor.to(layout.dtype).contiguous() for name, tensor in solved.items()}
        return server.with_weights(head).remember(totals=totals)


class RidgeHead(ClosedFormHead):
    """Ridge regression from features H to one-hot labels Y: W = (H^T H + ridge I)^-1 H^T Y."""

    uploads: ClassVar[tuple[str, ...]] = (CLASS_SUMS, GRAM)
    reveals: ClassVar[str] = f"{ClosedFormHead.reveals}, and the features' Gram matrix"

    ridge: PositiveFloat | Literal["auto"] = "auto"
    """The penalty on the head's squared weights (lambda in the papers). `auto` is a tenth of the
    features' mean squared length, and so suits any scale. Raise it if the head overfits."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        width = self.width(layout)
        if (size := 4 * 8 * triangle.triangle_size(width)) > memory_bytes():
            raise InputError(
                f"the Gram matrix of {width:,} features needs {size / 1e9:,.0f} GB to be solved. "
                "Use fewer features, or 'fedncm'.",
                "strategy",
            )
        return notes

    def regress(self, totals: Tensors) -> Tensor:
        """W, of the shape (outputs, features)."""
        gram = totals[GRAM]
        ridge = self.ridge
        if self._noise:  # The noise must not leave the matrix indefinite.
            noise = self._noise.largest_eigenvalue(totals[SUMS].shape[1], float(totals[ROWS].max()))
            ridge = noise + (noise if ridge == "auto" else ridge)
        elif ridge == "auto":
            length = float(gram[triangle.diagonal(gram)].sum() / totals[ROWS].sum())
            ridge = _USUAL_RIDGE * length or 1.0
        if (solution := triangle.solve(gram, ridge, totals[SUMS])) is None:
            raise RunError(
                f"the Gram matrix cannot be inverted with a ridge of {ridge:g}. Raise "
                "strategy.ridge, and do not compress the uploads."
            )
        return solution


def head_names(layout: Layout) -> list[str]:
    """The names of the head's weight and, if it has one, its bias."""
    bias = str(layout.head).removesuffix("weight") + "bias"
    return [str(layout.head), *([bias] if bias in layout.initial() else [])]


def _sent(client: Client) -> list[int]:
    sent: list[int] = client.state.get("sent", [])
    return sent
