"""An update rule moves a cohort's weights by one step's gradients."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.training.cohort import Cohort
from fedcl.training.gradients import StepGradients
from fedcl.training.optimizers import Gradients, PlainSGD, clipped, with_tapped
from fedcl.training.scratch import scratch

UpdateRule = Callable[[StepGradients], None]


def update_rule(cohort: Cohort) -> UpdateRule:
    """The quickest rule that does all that this cohort's methods and settings ask for."""
    if cohort.hooks.having["gradient"] or cohort.hooks.having["after_step"]:
        return partial(_hooked_update, cohort)
    if cohort.shortcuts.folded and isinstance(cohort.optimizer, PlainSGD):
        return partial(_folded_sgd_update, cohort, cohort.optimizer)
    return partial(_plain_update, cohort)


def _plain_update(cohort: Cohort, found: StepGradients) -> None:
    """The optimiser takes the gradient of a folded layer as its inputs and deltas, unless there is
    more to add to it."""
    gradients = with_tapped(_with_penalty(cohort, found), found.taps, found.deltas)
    _clip_and_step(cohort, {name: gradients[name] for name in cohort.trained if name in gradients})


def _folded_sgd_update(cohort: Cohort, sgd: PlainSGD, found: StepGradients) -> None:
    """The step of a dense layer goes straight into its weight, or into its lookahead."""
    gradients = _with_penalty(cohort, found, except_for=cohort.shortcuts.penalised)
    for name in cohort.shortcuts.penalised:
        sgd.step_penalty(name, cohort.trained[name], cohort.penalty)
    sgd.step(cohort.trained, gradients)
    for tap, delta in zip(found.taps, found.deltas, strict=True):
        if delta is not None:
            sgd.step_dense(cohort.trained, tap, delta, cohort.shortcuts.ahead.get(tap.weight))


def _hooked_update(cohort: Cohort, found: StepGradients) -> None:
    """The methods' `gradient` hooks come before the optimiser, and `after_step` after it."""
    assert found.step_batch is not None
    hooks = cohort.hooks
    gradients = _with_penalty(cohort, found)
    moved = cohort.weights | cohort.trained
    rows = map_tensors(Tensor.detach, found.step_batch.rows)
    step_batch = replace(found.step_batch, weights=moved, rows=rows)
    for slot in hooks.having["gradient"]:
        gradients = hooks.call("gradient", slot, step_batch, gradients)
    if hooks.having["after_step"]:
        before = moved | map_tensors(Tensor.clone, cohort.trained)
        step_batch = replace(step_batch, weights=before)
    _clip_and_step(cohort, gradients)
    for slot in hooks.having["after_step"]:
        unused = cohort.leaves.keys() - gradients.keys()
        gradients = gradients | {name: torch.zeros_like(moved[name]) for name in unused}
        inputs = cohort.inputs[slot]
        for name, value in hooks.call("after_step", slot, step_batch, gradients, moved).items():
            changed = inputs[name] if name in inputs else cohort.trained[name]
            changed.copy_(value)


def _with_penalty(cohort: Cohort, found: StepGradients, except_for: Container[str] = ()) -> Tensors:
    """The gradients from autograd and from the penalty.

    As in torch, a tensor that the loss does not depend on gets no step, and so no decay.
    """
    of_leaves = dict(zip(cohort.leaves, found.of_leaves, strict=True))
    gradients = {}
    for name, theta in cohort.trained.items():
        gradient = of_leaves.get(name)
        if name in cohort.penalty and name not in except_for:
            gradients[name] = cohort.penalty.add_gradient(name, theta, gradient, scratch(theta))
        elif gradient is not None:
            # Autograd may share a gradient among tensors, and a tapped one is added to in place.
            gradients[name] = gradient.clone() if name in cohort.shortcuts.tapped else gradient
        elif cohort.hooks.having["gradient"]:
            gradients[name] = torch.zeros_like(theta)
        elif cohort.context.net.live:
            cohort.optimizer.missed[name] += 1
    return gradients


def _clip_and_step(cohort: Cohort, gradients: Gradients) -> None:
    if gradients and (largest_norm := cohort.context.training.clip_norm):
        masks = {name: mask for name, (mask, _) in cohort.frozen.items()}
        whole = cast(Tensors, gradients)  # No layer is folded under clipping.
        gradients = clipped(whole, largest_norm, masks)
    cohort.optimizer.step(cohort.trained, gradients)
