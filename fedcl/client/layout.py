"""A network's tensors: their names, their roles and their first values."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import nn

from fedcl.client.cohort import dropout
from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog
from fedcl.models import MaskedLinear, Model

KERNEL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Layout:
    """Built alike on the server and on every client, from the seed.

    Weights are dicts under `state_dict` names, in which a tied tensor has its first name only.
    """

    def __init__(
        self, model: Model, catalog: Catalog, seed: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        _check_data(model, catalog)
        self.model, self.catalog, self.seed = model, catalog, seed
        self.device, self.dtype = device, dtype
        with seeded(address(seed, "initial weights")):
            module = model.create(catalog.input_shape, catalog.outputs)
        constants = model.constants(catalog.input_shape, seed, None)
        module.load_state_dict(constants, strict=False)
        self.module = module.to(device, dtype)

        first: dict[int, str] = {}
        named = dict(
            chain(
                module.named_parameters(remove_duplicate=False),
                module.named_buffers(remove_duplicate=False),
            )
        )
        self.canonical = {name: first.setdefault(id(t), name) for name, t in named.items()}
        self._saved = [name for name in module.state_dict() if name in named]
        self._initial = {name: named[name].detach() for name in first.values()}
        self._personal: dict[int, Tensors] = {}

        parameters = dict(module.named_parameters())
        self.trainable = tuple(name for name, p in parameters.items() if p.requires_grad)
        """Parameters that the optimiser steps."""
        self.buffers = tuple(
            name
            for name, _ in module.named_buffers()
            if name in self._saved and name not in constants
        )
        """Statistics that training changes without a gradient."""
        self.fixed = frozenset(self._initial) - {*self.trainable, *self.buffers}
        """Frozen parameters and constants. They are neither sent nor stored."""
        if not self.trainable:
            raise InputError("the model has no parameter to train", "model")

        weights = {
            self.canonical[f"{path}.weight".lstrip(".")]: layer
            for path, layer in module.named_modules()
            if isinstance(layer, KERNEL_LAYERS) and isinstance(layer.weight, nn.Parameter)
        }
        self.head = list(weights)[-1] if weights and model.objective.supervised else None
        """The weight of a classifier's last layer."""
        self.kernels = tuple(n for n in weights if n in self.trainable and n != self.head)
        """The weights of the linear and convolution layers, without a classifier's head."""
        self.alive = {
            name: layer.mask.bool().any(0)
            for name, layer in weights.items()
            if isinstance(layer, MaskedLinear)
        }
        """For each masked kernel, the entries that any of the shared masks leaves alive."""
        self.drops = any(isinstance(layer, dropout.KINDS) for layer in module.modules())
        self.added: tuple[str, ...] = ()
        """The tensors that methods have added. The module does not hold them."""
        self._settles: dict[str, int] = {}

    def include(self, added: Tensors, settles: Mapping[str, int]) -> None:
        """Take in a method's added and settled tensors, before anything is built on this."""
        for name, first in added.items():
            if name in self._initial or name in self.canonical:
                raise InputError(f"it adds a tensor '{name}', and that name is taken", "learner")
            if isinstance(first, nn.Buffer) or not first.is_floating_point():
                self.buffers += (name,)
            else:
                self.trainable += (name,)
            dtype = self.dtype if first.is_floating_point() else first.dtype
            self._initial[name] = first.detach().to(self.device, dtype)
        self.added += tuple(added)
        self._settles |= settles
        self._personal.clear()

    def settled(self, position: int) -> frozenset[str]:
        """The tensors that no longer travel in the task at `position`."""
        return frozenset(name for name, since in self._settles.items() if since <= position)

    def initial(self, client: int | None = None) -> Tensors:
        """The untrained weights. Like all weights they are shared, and never changed in place."""
        if client is None or not self.model.personal_constants:
            return self._initial
        if client not in self._personal:
            own = self.model.constants(self.catalog.input_shape, self.seed, client)
            self._personal[client] = self._initial | {
                name: value.to(self._initial[name]) for name, value in own.items()
            }
        return self._personal[client]

    def state_dict(self, weights: Tensors, client: int | None = None) -> Tensors:
        """`weights` completed to what the module's `load_state_dict` takes, and the `added`."""
        whole = self.initial(client) | weights
        return {name: whole[self.canonical.get(name, name)] for name in (*self._saved, *self.added)}

    @property
    def parameters(self) -> int:
        return sum(self._initial[name].numel() for name in self.trainable)


def _check_data(model: Model, catalog: Catalog) -> None:
    objective, scaling = model.objective, catalog.record["scaling"]
    if objective.supervised and catalog.outputs == 0:
        raise InputError(
            f"this data has no labels for '{model.kind}' to learn. Use 'made' or 'vae'.", "model"
        )
    if objective.probe and catalog.outputs == 0:
        raise InputError("this data has no labels to score by. Use 'elbo'.", "model.score")
    if objective.inputs == "binary" and not catalog.binary:
        raise InputError(
            f"'{model.kind}' models inputs of 0 and 1, and these are not. Set data.binarize: true "
            "and leave them unscaled and unrotated.",
            "model",
        )
    pixels = scaling["divisor"] != 1 and not scaling["std"]
    if objective.inputs == "unit" and not (catalog.binary or pixels):
        raise InputError(
            f"'{model.kind}' models pixels between 0 and 1, or zeros and ones, and these are "
            "neither. Leave them unstandardised, or set data.binarize: true.",
            "model",
        )
