"""Learners and strategies that users write."""

import torch

from fedcl.extend import FedAvg, Learner


class Ridge(Learner):
    """Weight decay, as a loss."""

    strength: float

    def loss(self, step):
        return step.loss + self.strength / 2 * sum(w.square().sum() for w in step.weights.values())


class Doubled(Learner):
    """The task's loss once more, from the step's rows."""

    def loss(self, step):
        rows = torch.nn.functional.cross_entropy(step.outputs, step.y, reduction="none")
        return step.loss + step.mean(rows)


class Halved(Learner):
    def gradient(self, step, gradients):
        return {name: gradient / 2 for name, gradient in gradients.items()}


class Adds(Learner):
    """Each step adds the client's own amount to every weight."""

    amounts: tuple[float, ...]

    def step_inputs(self, client):
        slope = -self.amounts[client.id] / client.lr
        return {"slope": torch.tensor(slope, dtype=client.layout.dtype)}

    def gradient(self, step, gradients):
        return {name: step.inputs["slope"].expand_as(g) for name, g in gradients.items()}


class Constant(FedAvg):
    """Each client fills its upload with a value of its own."""

    values: tuple[str, ...]
    misshapen: int | None = None

    def reply(self, client):
        value = float(self.values[client.id])
        weights = {name: torch.full_like(w, value) for name, w in client.shared.items()}
        if client.id == self.misshapen:
            weights = {name: w.flatten()[:1] for name, w in weights.items()}
        return client, {"weights": weights}


class Brighter(Learner):
    """Runs the model on other inputs than the batch's own."""

    def forward(self, net, weights, x):
        return net(weights, 2 * x)


class BrighterLoss(Learner):
    def loss(self, step):
        return step.loss + step.mean(step.run(step.x + 1).square().mean(1))
