"""An update rule moves a cohort's weights by one step's gradients."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.training.cohort import Cohort
from fedcl.training.gradients import StepGradients
from fedcl.training.optimizers import PlainSGD, clipped, tapped_gradients

UpdateRule = Callable[[StepGradients], None]


def update_rule(cohort: Cohort) -> UpdateRule:
    """The quickest rule that does all that this cohort's methods and settings ask for."""
    if cohort.hooks.any:
        return partial(_hooked_update, cohort)
    if not cohort.shortcuts.folded:
        return partial(_plain_update, cohort)
    if isinstance(cohort.optimizer, PlainSGD):
        return partial(_folded_sgd_update, cohort, cohort.optimizer)
    return partial(_folded_update, cohort)


def _plain_update(cohort: Cohort, found: StepGradients) -> None:
    """The optimiser takes whole gradients."""
    _clip_and_step(cohort, _with_penalty(cohort, found))


def _folded_update(cohort: Cohort, found: StepGradients) -> None:
    """The optimiser takes the gradients of dense layers as their inputs and deltas."""
    gradients = _with_penalty(cohort, found)
    tapped = tapped_gradients(found.taps, found.deltas)
    folded = {name: gradient for name, gradient in tapped.items() if name in cohort.trained}
    cohort.optimizer.step(cohort.trained, gradients | folded)


def _folded_sgd_update(cohort: Cohort, sgd: PlainSGD, found: StepGradients) -> None:
    """The step of a dense layer goes straight into its weight, or into its lookahead."""
    sgd.step(cohort.trained, _with_penalty(cohort, found))
    for name in cohort.shortcuts.penalised:
        sgd.step_penalty(name, cohort.trained[name], cohort.penalty)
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
    cohort.number += 1


def _with_penalty(cohort: Cohort, found: StepGradients) -> Tensors:
    """As in torch, a tensor that the loss does not depend on gets no step, and so no decay."""
    penalty = cohort.penalty
    gradients = {}
    for (name, theta), gradient in zip(cohort.leaves.items(), found.of_leaves, strict=True):
        if gradient is None:
            penalised = name in penalty.weight or name in penalty.slope or name in penalty.l1
            if not penalised and not cohort.hooks.having["gradient"]:
                if cohort.context.net.live:
                    cohort.optimizer.missed[name] += 1
                continue
            gradient = torch.zeros_like(theta)
        gradients[name] = penalty.add_gradient(name, theta, gradient)
    return gradients


def _clip_and_step(cohort: Cohort, gradients: Tensors) -> None:
    if gradients and (largest_norm := cohort.context.training.clip_norm):
        masks = {name: mask for name, (mask, _) in cohort.frozen.items()}
        gradients = clipped(gradients, largest_norm, masks)
    cohort.optimizer.step(cohort.trained, gradients)
