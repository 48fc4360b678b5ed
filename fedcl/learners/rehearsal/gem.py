"""Gradient episodic memory (Lopez-Paz and Ranzato 2017) and its averaged form (Chaudhry et al.
2019). A step follows the gradient nearest to g that raises no loss on the memory:

GEM:    g + G^T v,  v = argmin over v >= margin of (1/2) v^T G G^T v + (G g)^T v
A-GEM:  g - (g . r / r . r) r

G has the gradient on each past task's rows, and r is that on a batch of all of them. Where no
product with g is negative, g stays as it is.
"""

from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.shared.memory import Memory, recall
from fedcl.methods import Client, Learner, Sample, Step

_RIDGE = 1e-3
"""Added to the diagonal of G G^T, which is singular if two tasks pull alike."""


class EpisodicMemory(Learner):
    """The base of GEM and A-GEM, which keep some rows of each task at its end."""

    stores: ClassVar[str] = "a fixed number of examples of each task"
    rehearses: ClassVar[bool] = True

    per_task: NonNegativeInt = 256
    """How many rows of each task a client keeps. More forget less, and take more memory."""

    def end_task(self, client: Client) -> Client:
        return (Memory.kept(client) + Memory.current(client, self.per_task)).store(client)


class GEM(EpisodicMemory):
    """Turns each step so that it raises the loss on no past task's kept rows."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    batchable: ClassVar[bool] = False

    margin: NonNegativeFloat = 0.5
    """The least that a turned step takes of each past task's gradient. At 0 it is a projection.
    Raise it to favour past tasks."""

    def step_inputs(self, client: Client) -> Tensors:
        memory = Memory.kept(client)
        inputs = Tensors()
        for position in memory.position.unique().tolist():
            rows = (memory.position == position).nonzero()[:, 0]
            kept = memory[rows.repeat(2) if len(rows) == 1 else rows]  # BatchNorm needs two
            inputs |= nest(str(position), vars(Sample(kept.x, kept.y, kept.closed(client))))
        return inputs

    def gradient(self, step: Step, gradients: Tensors) -> Tensors:
        tasks = dict.fromkeys(name.partition("/")[0] for name in step.inputs)
        if not tasks:
            return gradients
        kept = [Sample(**unnest(task, step.inputs)) for task in tasks]
        past = [_gradient_on(step, step.augment_rows(rows), gradients) for rows in kept]
        products = np.array([float(_dot(task_gradients, gradients)) for task_gradients in past])
        if not (products < 0).any():
            return gradients
        flat = torch.stack([_flattened(task_gradients) for task_gradients in past])
        gram = (flat.double() @ flat.double().T).cpu().numpy()
        shares = _dual(gram, products, self.margin)
        for task_gradients, share in zip(past, shares, strict=True):
            gradients = {
                name: g.add(task_gradients[name], alpha=share) for name, g in gradients.items()
            }
        return gradients


class AGEM(EpisodicMemory):
    """Turns each step so that it does not raise the mean loss on a batch of kept rows."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    batch_size: PositiveInt = 256
    """How many kept rows the loss on past tasks is measured on in a step. More are steadier, and
    slower."""

    def step_inputs(self, client: Client) -> Tensors:
        return Memory.kept(client).inputs(client, self.per_task * client.position, self.batch_size)

    def gradient(self, step: Step, gradients: Tensors) -> Tensors:
        if not step.inputs:
            return gradients
        past = _gradient_on(step, recall(step), gradients)
        product = _dot(gradients, past)
        square = _dot(past, past)
        share = torch.where((product < 0) & (square > 0), product / square, 0)
        return {name: g - share * past[name] for name, g in gradients.items()}


def _gradient_on(step: Step, rows: Sample, like: Tensors) -> Tensors:
    def loss(weights: Tensors) -> Tensor:
        return step.net.losses(step.run(rows.x, weights) + rows.closed, rows.x, rows.y).mean()

    return step.gradient_of(loss, list(like))


def _flattened(gradients: Tensors) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def _dot(left: Tensors, right: Tensors) -> Tensor:
    return torch.stack([(left[name] * right[name]).sum() for name in left]).sum()


def _dual(gram: np.ndarray, products: np.ndarray, margin: float) -> list[float]:
    """v, exactly: with G G^T = L L^T, the programme is least squares in v - margin >= 0."""
    from scipy.optimize import nnls  # it takes long to import, and few runs need it

    if not (np.isfinite(gram).all() and np.isfinite(products).all()):
        return [np.nan] * len(gram)  # training has diverged, and the server will say so
    gram = gram + max(_RIDGE, 1e-12 * gram.max()) * np.eye(len(gram))
    lower = np.linalg.cholesky(gram)
    above, _ = nnls(lower.T, -np.linalg.solve(lower, products + margin * gram.sum(1)))
    return [margin + float(each) for each in above]
