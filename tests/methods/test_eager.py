"""The optimisers and the gradient that import no compiler, against torch's own, bit for bit."""

from functools import partial

import pytest
import torch
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy

from fedcl.methods.eager import LBFGS, Adam, gradient
from fedcl.objectives.classification import cross_entropies

X = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))


def loss(weights, x):
    return (x @ weights["used"]).tanh().square().sum()


def start():
    return {"used": X[0, :4].clone().requires_grad_(), "unused": torch.ones(2, requires_grad=True)}


def test_adam_takes_torchs_steps_under_a_changing_rate():
    ours = start()
    theirs = start()
    adam = Adam(ours.values(), 1, (0.5, 0.9))
    reference = torch.optim.Adam(theirs.values(), 1, (0.5, 0.9), fused=True)
    for lr, x in zip((0.1, 0.05, 0.2), X, strict=True):
        adam.lr = reference.param_groups[0]["lr"] = lr
        for optimiser, weights in ((adam, ours), (reference, theirs)):
            optimiser.zero_grad()
            loss(weights, x).backward()
            optimiser.step()
    assert not ours["used"].equal(start()["used"])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_lbfgs_ends_where_torchs_does():
    def found(optimiser):
        weights = start()

        def closure():
            weights["used"].grad = None
            (value := loss(weights, X[1])).backward()
            return value

        optimiser([weights["used"]], max_iter=4, line_search_fn="strong_wolfe").step(closure)
        return weights["used"]

    assert found(LBFGS).equal(found(torch.optim.LBFGS))


@pytest.mark.parametrize("function", [loss, lambda weights, x: x.sum()])
def test_the_gradient_is_torchs_under_vmap(function):
    at = {name: value.detach() for name, value in start().items()}
    with torch.no_grad():
        ours = vmap(lambda x: gradient(partial(function, x=x), at))(X)
        theirs = vmap(lambda x: grad(function)(at, x))(X)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_gradient_can_be_differentiated():
    at = {"used": X[0, :4]}
    x = X[1].clone().requires_grad_()
    ours = torch.autograd.grad(gradient(partial(loss, x=x), at)["used"].square().sum(), x)
    theirs = torch.autograd.grad(grad(loss)(at, x)["used"].square().sum(), x)
    assert ours[0].equal(theirs[0])


def test_cross_entropies_under_vmap_are_torchs_with_closed_classes():
    outputs = (X + torch.tensor([0, 0, 0, -torch.inf])).requires_grad_()
    y = torch.arange(15).view(3, 5) % 3
    ours = vmap(cross_entropies)(outputs, y).flatten()
    theirs = cross_entropy(outputs.flatten(0, 1), y.flatten(), reduction="none")
    assert ours.equal(theirs)
    assert torch.autograd.grad(ours.sum(), outputs)[0].equal(
        torch.autograd.grad(theirs.sum(), outputs)[0]
    )
