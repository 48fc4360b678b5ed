"""torch's Adam, L-BFGS and `func.grad`, without the import of its compiler.

The originals import `torch._dynamo` and sympy when they are first used, which takes longer than
many a whole run. These give the same bits.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.optim.adam import adam

from fedcl.core.tensors import Tensors


class Adam:
    """`torch.optim.Adam(fused=True)`. The rate `lr` may be changed between steps."""

    def __init__(
        self, tensors: Iterable[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        self.lr = lr
        self._betas = betas
        self._tensors = list(tensors)
        self._means = [torch.zeros_like(tensor) for tensor in self._tensors]
        self._squares = [torch.zeros_like(tensor) for tensor in self._tensors]
        self._steps = [tensor.new_zeros((), dtype=torch.float32) for tensor in self._tensors]

    def zero_grad(self) -> None:
        """Drop the tensors' gradients."""
        for tensor in self._tensors:
            tensor.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update each tensor that has a gradient, in place."""
        gradients = {at: t.grad for at, t in enumerate(self._tensors) if t.grad is not None}
        adam(
            params=[self._tensors[at] for at in gradients],
            grads=list(gradients.values()),
            exp_avgs=[self._means[at] for at in gradients],
            exp_avg_sqs=[self._squares[at] for at in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self._steps[at] for at in gradients],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.lr,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )


class LBFGS(torch.optim.LBFGS):
    """`torch.optim.LBFGS`, which needs the compiler only to add its one group of tensors."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)


def gradient(loss: Callable[[Tensors], Tensor], at: Tensors) -> Tensors:
    """`torch.func.grad(loss)(at)`. Like that, it works under `vmap` and can be differentiated."""
    transforms: Any = eager_transforms
    with transforms.grad_increment_nesting() as level, torch.enable_grad():
        leaves = transforms._create_differentiable(transforms._wrap_all_tensors(at, level), level)
        value = loss(leaves)
        if not value.requires_grad:
            return {name: torch.zeros_like(tensor) for name, tensor in at.items()}
        wanted = list(leaves.values())
        found = torch.autograd.grad(value, wanted, create_graph=True, materialize_grads=True)
        return dict(zip(at, transforms._undo_create_differentiable(found, level), strict=True))
