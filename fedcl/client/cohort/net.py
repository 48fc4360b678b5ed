"""A network as a function of weights, for a cohort or for one client."""

import threading
from collections import Counter
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from fedcl.client.cohort import seam
from fedcl.client.cohort.layers import Dense, Form
from fedcl.client.cohort.single import Single
from fedcl.client.cohort.sweep import Sweep, current
from fedcl.client.layout import Layout
from fedcl.core.errors import InputError
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors, map_tensors


class _Copies(threading.local):
    """Running a module changes it for the moment, so each thread has its own."""

    def __init__(self) -> None:
        self.modules: dict[bool, nn.Module] = {}


class Net:
    """`sample` is a few inputs to try the model on. `reference` asks for torch's own layers."""

    def __init__(self, layout: Layout, sample: Tensor, reference: bool = False) -> None:
        self.layout = layout
        self._copies, self.single = _Copies(), Single(layout)
        layers = list(layout.module.modules())
        self.least_rows = 1 + any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in layers)
        """The smallest batch that can be trained on: BatchNorm needs two rows."""
        self.row_bytes = self._measure(sample)
        """The size of one row's activations."""
        self.obstacle = seam.obstacle(layout.module)
        """Why clients must run one at a time, if so."""
        if self.obstacle is None and not layout.model.rowwise:
            self.obstacle = self._probe(sample)
        self.batched = self.obstacle is None and not reference
        self.simple_dense = self._simple_dense(sample)
        """Those of `dense` that see each example exactly once, as one vector."""
        self.reads_data = self._reads_data(sample)
        """Those of `simple_dense` whose input in training is the example itself."""

    def __call__(self, sweep: Sweep, x: Tensor) -> Tensor:
        return self._run(sweep, x, self.batched)

    @cached_property
    def dense(self) -> dict[str, frozenset[str]]:
        """The trainable dense weights that can be tapped, each with its layer's trainable names.

        A tensor that is tied to another layer is left to autograd.
        """
        if not self.batched:
            return {}
        forms = [m for m in self._module(False).modules() if isinstance(m, Form)]
        uses = Counter(name for form in forms for name in form.names.values())
        own = {
            form.names["weight"]: frozenset(form.names.values()) - self.layout.fixed
            for form in forms
            if isinstance(form, Dense) and all(uses[name] == 1 for name in form.names.values())
        }
        return {weight: names for weight, names in own.items() if weight in names}

    def _simple_dense(self, sample: Tensor) -> dict[str, frozenset[str]]:
        if not self.dense:
            return {}
        sweep = Sweep(alone(self.layout.initial()), tapped=frozenset(self.dense))
        with torch.enable_grad():
            self(sweep, sample[:1])
        seen: Counter[str] = Counter()
        for tap in sweep.taps:
            seen[tap.weight] += tap.inputs.shape[1]
        return {name: own for name, own in self.dense.items() if seen[name] == 1}

    def _reads_data(self, sample: Tensor) -> frozenset[str]:
        if not self.simple_dense:
            return frozenset()
        x, keys = sample.clone(), sample.new_ones(1, dtype=torch.int32)
        weights = alone(map_tensors(Tensor.clone, self.layout.initial()))
        sweep = Sweep(weights, True, keys=keys, tapped=frozenset(self.simple_dense))
        with torch.enable_grad():
            self(sweep, x)
        return frozenset(
            tap.weight
            for tap in sweep.taps
            if tap.inputs.data_ptr() == x.data_ptr()
            and torch.equal(tap.inputs[0], sample.flatten(1))
        )

    def _run(self, sweep: Sweep, x: Tensor, batched: bool) -> Tensor:
        if not batched:
            return self.single(sweep, x)
        current.sweep = sweep
        try:
            return cast(Tensor, self._module(sweep.training)(x))
        finally:
            del current.sweep

    def _module(self, training: bool) -> nn.Module:
        modules, layout = self._copies.modules, self.layout
        if training not in modules:
            modules[training] = seam.batched(layout.module, layout.canonical).train(training)
        return modules[training]

    @torch.no_grad()
    def _measure(self, sample: Tensor) -> int:
        sizes: list[int] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, out: sizes.append(getattr(out, "nbytes", 0)))
            for layer in self.single.copy(False)[0].modules()
            if next(layer.children(), None) is None
        ]
        try:
            outputs = self._run(Sweep(alone(self.layout.initial())), sample, batched=False)
        except Exception as error:
            raise InputError(
                f"the model fails on a batch of the shape {tuple(sample.shape)}: {error}", "model"
            ) from error
        for hook in hooks:
            hook.remove()
        wanted = (len(sample), self.layout.catalog.outputs)
        given = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if self.layout.model.objective.supervised and given != wanted:
            raise InputError(
                f"the model must give logits of the shape {wanted}, not {given}", "model"
            )
        return (sum(sizes) + sample.nbytes) // len(sample)

    @torch.no_grad()
    def _probe(self, sample: Tensor) -> str | None:
        """Run two different clients together and apart, and see whether they agree."""
        initial = self.layout.initial()
        pair = [initial, initial | {name: initial[name] * 0.75 for name in self.layout.trainable}]
        keys = torch.tensor([1, 2], dtype=torch.int32, device=sample.device)
        halves = sample.unflatten(0, (2, -1))
        together = {name: torch.stack([own[name] for own in pair]) for name in initial}
        apart = [{name: own[name][None].clone() for name in initial} for own in pair]
        with seeded(0, sample.device):
            try:
                both = self._run(Sweep(together, True, keys=keys), sample, batched=True)
            except Exception as error:
                return f"it fails as a batch ({error})"
            each = [
                self._run(Sweep(apart[c], True, keys=keys[c : c + 1]), halves[c], batched=False)
                for c in range(2)
            ]
        pairs = [(both, torch.cat(each))]
        pairs += [(together[n], torch.cat([own[n] for own in apart])) for n in self.layout.buffers]
        if all(torch.allclose(a, b, rtol=1e-2, atol=1e-4) for a, b in pairs):
            return None
        return "it mixes the rows of a batch, keeps statistics or draws random numbers of its own"


def alone(weights: Tensors) -> Tensors:
    """One client's weights as a cohort of one."""
    return {name: value.unsqueeze(0) for name, value in weights.items()}
