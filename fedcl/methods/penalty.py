"""Penalties on the weights whose gradient is closed-form, so that they need no autograd."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors

_mse_gradient = torch.ops.aten.mse_loss_backward.grad_input


@dataclass(frozen=True)
class Penalty:
    """The sum, over named tensors, of weight (theta - anchor)^2 + slope theta + l1 |theta|.

    Build one with `quadratic`, `linear` or `lasso`, and add them with `+`.
    """

    weight: Tensors = field(default_factory=dict)
    anchor: Tensors = field(default_factory=dict)
    slope: Tensors = field(default_factory=dict)
    l1: Tensors = field(default_factory=dict)

    @classmethod
    def quadratic(
        cls, strength: float, anchor: Tensors, weight: Tensors | None = None
    ) -> "Penalty":
        """strength x sum of weight (theta - anchor)^2, over `weight`'s names or else `anchor`'s."""
        if strength == 0:
            return cls()
        if weight is None:
            return cls(
                {name: _scalar(strength, target) for name, target in anchor.items()}, dict(anchor)
            )
        return cls(
            {name: strength * stiffness for name, stiffness in weight.items()},
            {name: anchor[name] for name in weight},
        )

    @classmethod
    def linear(cls, slope: Tensors) -> "Penalty":
        """Adds `slope` to every gradient."""
        return cls(slope=slope)

    @classmethod
    def lasso(cls, strength: float, weights: Tensors, names: Iterable[str]) -> "Penalty":
        """strength x the sum of |theta|, over the tensors with these names."""
        return cls(l1={name: _scalar(strength, weights[name]) for name in names if strength})

    def __add__(self, other: "Penalty") -> "Penalty":
        """Up to a constant: two parabolas are one, anchored at their weighted mean."""
        weight = _add(self.weight, other.weight)
        anchor = self.anchor | other.anchor
        for name in self.weight.keys() & other.weight.keys():
            share = other.weight[name] / weight[name].clamp_min(
                torch.finfo(weight[name].dtype).tiny
            )
            anchor[name] = torch.lerp(self.anchor[name], other.anchor[name], share)
        return Penalty(weight, anchor, _add(self.slope, other.slope), _add(self.l1, other.l1))

    def capped(self, most: float) -> "Penalty":
        """The same penalty, with no quadratic weight above `most`."""
        return replace(
            self,
            weight={name: stiffness.clamp_max(most) for name, stiffness in self.weight.items()},
        )

    def value(self, weights: Tensors) -> Tensor:
        """The penalty at these weights. Training needs only its gradient."""
        terms = [
            (stiffness * (weights[name] - self.anchor[name]).square()).sum()
            for name, stiffness in self.weight.items()
        ]
        terms += [(slope * weights[name]).sum() for name, slope in self.slope.items()]
        terms += [(l1 * weights[name].abs()).sum() for name, l1 in self.l1.items()]
        return torch.stack(terms).sum() if terms else torch.zeros(())

    def __contains__(self, name: str) -> bool:
        return name in self.weight or name in self.slope or name in self.l1

    def add_gradient(
        self, name: str, theta: Tensor, gradient: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """`gradient`, if there is one, plus this penalty's. Autograd may share `gradient`, so it is
        left alone, and the sum is written to `out` or to a new tensor."""
        out = torch.empty_like(theta) if out is None else out
        if name in self.weight and gradient is None and self._has_type_of(name, theta):
            # That is 2 weight (theta - anchor), in one pass over the memory.
            gradient = _mse_gradient(self.weight[name], theta, self.anchor[name], 0, grad_input=out)
        elif name in self.weight:
            gradient = torch.zeros_like(theta) if gradient is None else gradient
            away = torch.sub(theta, self.anchor[name], out=out)
            gradient = torch.addcmul(gradient, self.weight[name], away, value=2, out=out)
        elif gradient is None:
            gradient = out.zero_()
        if name in self.l1:
            sign = theta.sign() if gradient is out else torch.sign(theta, out=out)
            gradient = torch.addcmul(gradient, self.l1[name], sign, out=out)
        return torch.add(gradient, self.slope[name], out=out) if name in self.slope else gradient

    def _has_type_of(self, name: str, theta: Tensor) -> bool:
        return self.weight[name].dtype == self.anchor[name].dtype == theta.dtype


def _scalar(value: float, like: Tensor) -> Tensor:
    # With as many axes as `like`, so that it still broadcasts once clients are stacked.
    return like.new_full((1,) * like.ndim, value)


def _add(left: Tensors, right: Tensors) -> Tensors:
    return left | {
        name: left[name] + value if name in left else value for name, value in right.items()
    }
