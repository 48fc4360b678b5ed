"""The tensors of clients that train as one batch."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.methods import Penalty
from fedcl.training.context import TrainingContext
from fedcl.training.hooks import StepHooks
from fedcl.training.optimizers import optimizer_for
from fedcl.training.pooling import stack_inputs
from fedcl.training.shortcuts import Shortcuts
from fedcl.training.spec import TrainSpec
from fedcl.training.stacking import stack, stack_to_train

T = TypeVar("T")


class Cohort:
    """What a gradient source and an update rule work on. Every tensor has a leading client axis.

    The clients are in order of falling length. When the last ones have taken all their steps,
    `narrow` leaves them out of the views that a step uses.
    """

    def __init__(
        self, context: TrainingContext, specs: Sequence[TrainSpec], shortcuts: Shortcuts
    ) -> None:
        layout = context.layout
        first = specs[0]
        self.context = context
        self.shortcuts = shortcuts
        self.hooks = StepHooks(context)

        unchanged = layout.fixed.union(shortcuts.ahead, first.held)
        self.changing = {
            name: stack_to_train([spec.weights[name] for spec in specs], name in shortcuts.kernels)
            for name in first.weights
            if name not in unchanged
        }
        """The tensors that steps write to, for all clients."""
        # Under lookahead only a weight's shape is read, so the first client's stands for all.
        constants = [
            {name: (first if name in shortcuts.ahead else spec).weights[name] for name in unchanged}
            for spec in specs
        ]
        self.weights = self.changing | stack(constants, layout.fixed)
        """All tensors that the model runs with."""
        self.trained = {
            name: tensor for name, tensor in self.changing.items() if name not in layout.buffers
        }
        """The tensors that the optimiser moves."""
        self.frozen = {
            name: (mask, self.changing[name].clone())
            for name, mask in stack([spec.masks for spec in specs]).items()
        }
        """For a tensor that is frozen in part, its mask and the values to put back."""

        self.optimizer = optimizer_for(context.training)(
            context.training, first.lr, self.trained, [spec.moments for spec in specs]
        )
        self.penalty = _stack_penalties([spec.penalty for spec in specs])
        by_method = zip(*(spec.inputs for spec in specs), strict=True)
        self.inputs = [stack_inputs(each) for each in by_method]
        """Each method's `step_inputs`."""
        self.carried: dict[int, Tensors] = {}
        """By method, the inputs that its `after_step` writes to, for all clients."""
        for slot in self.hooks.having["after_step"]:
            self.carried[slot] = {
                name: self.inputs[slot][name].clone()
                for name, value in first.inputs[slot].items()
                if isinstance(value, torch.Tensor)
            }
            self.inputs[slot] |= self.carried[slot]

        self.number = torch.zeros(1, dtype=torch.int64, device=layout.device)
        """The steps so far. They are counted only where hooks can see them."""
        keys = torch.tensor([spec.key % 2**30 for spec in specs], dtype=torch.int32)
        self.keys = keys.to(layout.device)
        self.losses = torch.zeros(len(specs), dtype=layout.dtype, device=layout.device)
        """The sum of each client's task losses, for all clients."""
        self.running_losses = self.losses
        self.narrow(len(specs))

    def narrow(self, width: int) -> None:
        """From now on, only so many of the first clients take steps."""

        def narrowed(tree: T) -> T:
            return map_tensors(lambda tensor: tensor[:width], tree)

        self.width = width
        self.optimizer.narrow(width)
        self.weights = narrowed(self.weights)
        self.trained = narrowed(self.trained)
        self.frozen = narrowed(self.frozen)
        self.penalty = narrowed(self.penalty)
        self.inputs = narrowed(self.inputs)
        self.keys = narrowed(self.keys)
        self.running_losses = narrowed(self.running_losses)
        self.leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in self.trained.items()
            if self.hooks.any or name not in self.shortcuts.folded
        }
        """The trained tensors that autograd follows. A hook may compute with a folded one too."""
        self.weights |= self.leaves

    def key_and_number(self) -> Tensors:
        """The two entries of `StepBatch.rows` that say which step this is."""
        return {"key": self.keys, "number": self.number.expand(self.width)}

    def restore_frozen(self) -> None:
        """Undo what a step has done to entries that are frozen."""
        for name, (mask, kept) in self.frozen.items():
            theta = self.weights[name].detach()
            torch.where(mask, kept, theta, out=theta)

    def result(self) -> Tensors:
        """The tensors that training may have changed, as they are now."""
        changed = {name: tensor.contiguous() for name, tensor in self.changing.items()}
        ahead = {name: weight.weights() for name, weight in self.shortcuts.ahead.items()}
        return changed | ahead


def _stack_penalties(penalties: Sequence[Penalty]) -> Penalty:
    terms = {
        term: stack([getattr(penalty, term) for penalty in penalties])
        for term in vars(penalties[0])
    }
    return Penalty(**terms)
