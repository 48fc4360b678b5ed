"""A text model of Hugging Face `transformers`, by its name, with LoRA adapters from `peft`."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveFloat, PositiveInt, PrivateAttr, model_validator
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.options import Options
from fedcl.data import Catalog
from fedcl.data.encoder.checkpoint import WEIGHTS, Checkpoint
from fedcl.data.encoder.tokens import PADDING, spelled
from fedcl.models.freezing import freeze
from fedcl.models.model import Model, Patterns, Shape
from fedcl.objectives.base import Objective
from fedcl.objectives.next_token import NextToken

_KEY = "model.weights"
_TRIAL_TOKENS = 8


class Lora(Options):
    """Low-rank adapters, which are trained and sent in place of the model's own weights."""

    rank: PositiveInt = 8
    """The rank of each adapter. A message grows in proportion to it."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. By default it is the rank."""
    layers: Patterns = ()
    """The last parts of the names of the layers to adapt, such as `[q_proj, v_proj]`, or
    `all-linear`. By default peft's choice for the architecture."""


class Transformers(Model):
    """A pretrained text model. It predicts a label or targets, or else each next token."""

    standard_layers: ClassVar[bool] = True
    batchable: ClassVar[bool] = False
    rows_at_once: ClassVar[int] = 8

    lora: Lora | None = None
    """Train adapters alone, such as `{rank: 8}`, and a classifier's head. The rest is then held
    once, and is neither sent nor saved. By default all weights are trained."""

    _has_targets: bool = PrivateAttr(default=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights is None or Checkpoint.beside(self.weights, _KEY) is None:
            cause = f"name a model on the Hugging Face hub, or a folder with its {WEIGHTS}"
            raise InputError(cause, "weights")
        return self

    @property
    def checkpoint(self) -> Checkpoint:
        """The model's files."""
        found = Checkpoint.beside(self.weights or "", _KEY)
        assert found is not None
        return found

    @property
    def tokeniser(self) -> str:
        return self.checkpoint.name

    @property
    def objective(self) -> Objective:
        if self._has_targets:
            return super().objective
        return NextToken(kind="next-token").spelled_by(partial(spelled, self.checkpoint))

    def for_data(self, catalog: Catalog) -> Self:
        fitted = self.model_copy()
        fitted._has_targets = catalog.outputs > 0
        return fitted

    def for_saved(self, shapes: dict[str, Shape]) -> Self:
        return self  # A run saves only what it has trained.

    def check_outputs(self, shape: Shape) -> None:
        if self._has_targets:
            super().check_outputs(shape)

    def trial_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], min(input_shape[-1], _TRIAL_TOKENS))

    def create(self, input_shape: Shape, outputs: int) -> nn.Module:
        module = self.build(input_shape, outputs)
        if self.freeze:
            freeze(module, self.freeze)
        return module

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        network, fresh = _pretrained(self.checkpoint, outputs)
        if not outputs and _looks_ahead(network):
            raise InputError(
                f"'{self.checkpoint.name}' reads a whole text at once, so it cannot predict the "
                "next token. Name data.label, or take a model such as GPT-2.",
                _KEY,
            )
        if self.lora:
            _add_adapters(network, self.lora, fresh)
            _hold_frozen_as_constants(network)
        return TokenModel(network, next_token=not outputs)


class TokenModel(nn.Module):
    """Takes rows of token numbers that end in padding, and gives the network's logits.

    Its dropout is always off. Attention would draw from torch's own generator, and a run would
    then not repeat.
    """

    def __init__(self, network: Any, next_token: bool) -> None:
        super().__init__()
        self.network = network.eval()
        self.next_token = next_token

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(1).long()
        is_mapped = torch._C._are_functorch_transforms_active()
        if not (is_mapped or torch.compiler.is_exporting()):
            tokens = tokens[:, : int((tokens != PADDING).sum(1).max())]
        is_text = tokens != PADDING
        tokens = tokens.where(is_text, self.network.config.pad_token_id or 0)
        # Padding comes last, so a model that looks only backwards needs no mask.
        mask = None if self.next_token else is_text.long()
        logits: Tensor = self.network(input_ids=tokens, attention_mask=mask).logits
        return logits


def _pretrained(checkpoint: Checkpoint, outputs: int) -> tuple[Any, set[str]]:
    """The network with so many outputs, or for the next token, and the names of its new head."""
    checkpoint.file("config.json")
    folder = checkpoint.folder
    with checkpoint.loading():
        from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

        loader: Any = AutoModelForSequenceClassification if outputs else AutoModelForCausalLM
        head = {"num_labels": outputs, "ignore_mismatched_sizes": True} if outputs else {}
        network, found = loader.from_pretrained(
            folder,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            dtype=torch.float32,
            **head,
        )
    base = f"{network.base_model_prefix}."
    names = dict(network.named_parameters())
    fresh = {name for name in names if outputs and not name.startswith(base)}
    fresh |= {name for name in found["missing_keys"] if outputs and "pooler" in name}
    if missing := sorted(set(found["missing_keys"]) - fresh):
        raise checkpoint.unusable(f"its {WEIGHTS} has no tensor '{missing[0]}'")
    _fuse_activations(network)
    config = network.config
    config.use_cache = False
    if not outputs:
        config.pad_token_id = None  # Or else it asks for a mask, which it does not need.
    elif getattr(config, "pad_token_id", None) is None:  # as in GPT-2, whose head looks for it
        config.pad_token_id = int(torch.tensor(config.eos_token_id or 0).flatten()[0])
    return network, fresh


def _fuse_activations(network: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. Torch has one for the same function."""
    for name, layer in list(network.named_modules()):
        if type(layer).__name__ == "NewGELUActivation":
            network.set_submodule(name, nn.GELU("tanh"))


@torch.no_grad()
def _looks_ahead(network: Any) -> bool:
    first, second = network.eval()(input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]])).logits[:, 0]
    return not torch.allclose(first, second, rtol=0, atol=1e-6 * float(first.abs().max()))


def _add_adapters(network: nn.Module, lora: Lora, head: Collection[str]) -> None:
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ModuleNotFoundError:
        raise InputError("it needs peft: pip install 'fedcl[encoders]'", "model.lora") from None
    layers = "all-linear" if lora.layers == ("all-linear",) else list(lora.layers) or None
    trained = [network.get_parameter(name) for name in head]
    try:
        with warnings.catch_warnings(action="ignore"):  # It tells of settings that it corrects.
            alpha: Any = lora.alpha or lora.rank
            config = LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=layers)
            inject_adapter_in_model(config, network)
    except ValueError as error:
        raise InputError(str(error)[:300], "model.lora.layers") from None
    for parameter in trained:
        parameter.requires_grad_()


def _hold_frozen_as_constants(network: nn.Module) -> None:
    """As buffers outside the `state_dict`, the frozen weights are in no message and in no file."""
    constants = {id(p): p.detach() for p in network.parameters() if not p.requires_grad}
    for layer in network.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if id(parameter) in constants:
                delattr(layer, name)
                layer.register_buffer(name, constants[id(parameter)], persistent=False)
