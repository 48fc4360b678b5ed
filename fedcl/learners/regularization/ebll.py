"""Encoder-based lifelong learning (Rannen et al. 2017): LwF, and a hold on the features F(x).

At the end of task t, an autoencoder r(f) = W_dec sigmoid(W_enc,t f) is trained on

    lambda |r(F(x)) - F(x)|^2 + the task's loss with r(F(x)) in place of F(x)

Later tasks add (alpha / 2) sum over t of |sigmoid(W_enc,t F(x)) - sigmoid(W_enc,t F*(x))|^2 to
LwF's loss, where F* is the teacher's. So features may change in ways that no past task needs.
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError, suggest
from fedcl.core.tensors import Tensors
from fedcl.learners.regularization.lwf import LwF
from fedcl.learners.shared.distillation import effective_weights, teacher_weights
from fedcl.methods import Client, Layout, Passes, Sample, Step, Training
from fedcl.methods.fitting import fit


class EBLL(LwF):
    """LwF that also keeps the features which past tasks need, as an autoencoder has found them."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    stores: ClassVar[str] = "the model that the task began with, and an encoder for each task"

    alpha: NonNegativeFloat = 0.01
    """The weight of the distance between codes. Raise it to forget less."""
    layer: str | None = None
    """The dense layer whose inputs are the features, such as `fc2`. By default the one before the
    head, or the head if that one reads the data."""
    code: PositiveInt = 100
    """The size of a task's code, up to half the number of features. A larger one holds more."""
    reconstruction: NonNegativeFloat = 1e-6
    """The weight of the autoencoder's squared error beside the task's loss (lambda in the paper).
    Raise it to keep features that the task does not need, too."""
    steps: PositiveInt = 300
    """The steps of Adam that train an autoencoder. Raise it for a better code."""
    lr: PositiveFloat = 0.01
    """The learning rate of those steps."""
    examples: PositiveInt = 4096
    """How many of the task's rows an autoencoder is trained on. Lower it to save memory."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        if layout.objective.predicts:
            layout.objective.require_targets(f"'{self.kind}' needs targets", "learner")
        self.kernel(layout)
        return super().review(layout, training)

    def kernel(self, layout: Layout) -> str:
        """The weight of the dense layer that reads the features."""
        above = (*layout.hidden_weights, layout.head)[1:]
        dense = [name for name in above if name and layout.initial()[name].ndim == 2]
        if not dense:
            raise InputError(
                f"'{self.kind}' holds the features below a dense layer, and this model has none. "
                "Add a hidden layer, or use 'lwf'.",
                "model",
            )
        if self.layer is None:
            return dense[-2] if len(dense) > 1 else dense[0]
        if f"{self.layer}.weight" not in dense:
            names = [name.removesuffix(".weight") for name in dense]
            raise InputError(
                f"'{self.layer}' is no dense layer above the first. {suggest(self.layer, names)}",
                "learner.layer",
            )
        return f"{self.layer}.weight"

    def end_task(self, client: Client) -> Client:
        if not client.practised or not self.alpha:
            return client
        return client.remember(encoders=[*client.state.get("encoders", []), self._encoder(client)])

    def step_inputs(self, client: Client) -> Tensors:
        inputs = super().step_inputs(client)
        encoders = client.state.get("encoders")
        if not inputs or not encoders:
            return inputs
        # The distances of all tasks are added up, so their encoders act as one wide layer.
        return inputs | {
            name: torch.cat([encoder[name] for encoder in encoders]) for name in encoders[0]
        }

    def loss(self, step: Step) -> Tensor:
        loss = super().loss(step)
        if "encoder" not in step.inputs:
            return loss
        net = step.net.eval()
        now = _encode(step.inputs, self._features(net, step.weights, step.x))
        before = _encode(step.inputs, self._features(net, teacher_weights(step), step.x))
        distance = step.mean((now - before).square().flatten(1).sum(1))
        return loss + (1 - step.inputs["share"]) * self.alpha / 2 * distance

    def _features(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        seen = []
        wanted = self.kernel(net.layout)

        def keep(kernel: str, given: Tensor, output: Tensor) -> Tensor:
            if kernel == wanted:
                seen.append(given.to(net.layout.dtype))
            return output

        net(weights, x, keep)
        return seen[-1]

    def _encoder(self, client: Client) -> Tensors:
        net = client.net("autoencoder")
        wanted = self.kernel(client.layout)
        weights = effective_weights(client)
        draw = client.generator("autoencoder")
        reader = (client.layout.initial() | weights)[wanted]
        size = reader.shape[1]
        code = max(1, min(self.code, size // 2))
        start = {
            "encoder": torch.from_numpy(draw.normal(0, size**-0.5, (code, size))).to(reader),
            "encoder_bias": reader.new_zeros(code),
            "decoder": torch.from_numpy(draw.normal(0, code**-0.5, (size, code))).to(reader),
            "decoder_bias": reader.new_zeros(size),
        }

        def loss(autoencoder: Tensors, rows: Sample) -> Tensor:
            errors = []

            def through_code(kernel: str, given: Tensor, output: Tensor) -> Tensor:
                if kernel != wanted:
                    return output
                code = _encode(autoencoder, given.to(reader))
                decoded = functional.linear(
                    code, autoencoder["decoder"], autoencoder["decoder_bias"]
                )
                errors.append(decoded - given)
                return output + functional.linear(errors[-1], reader)

            outputs = net(weights, rows.x, through_code) + rows.closed
            error = errors[-1].square().flatten(1).sum(1)
            return (net.losses(outputs, rows.x, rows.y) + self.reconstruction * error).mean()

        batches = client.examples(self.examples).batches(128, self.steps, draw)
        trained = fit(start, loss, batches, self.lr)
        return {name: trained[name] for name in ("encoder", "encoder_bias")}


def _encode(autoencoder: Tensors, features: Tensor) -> Tensor:
    sums = functional.linear(features, autoencoder["encoder"], autoencoder["encoder_bias"])
    return sums.sigmoid()
