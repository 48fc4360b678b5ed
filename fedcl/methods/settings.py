"""How a client trains."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Options

_RATES = {"sgd": 0.05, "adam": 0.001}


class Training(Options):
    """A client's work in one round."""

    optimizer: Literal["sgd", "adam"] = "sgd"
    """The update rule."""
    lr: PositiveFloat = Field(default_factory=lambda given: _RATES[given.get("optimizer", "sgd")])
    """The learning rate: by default 0.05 for SGD and 0.001 for Adam."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """Adds this times each weight to its gradient."""
    batch_size: PositiveInt | Literal["full"] = 32
    """Rows per step, or `full` for all of a client's rows."""
    epochs: PositiveInt = 1
    """Passes over the client's rows per round."""
    steps: PositiveInt | None = None
    """Steps per round. Replaces `epochs`."""
    optimizer_state: Literal["round", "task", "run"] = "round"
    """How long momentum and Adam's moments live."""
    dtype: Literal["float32", "float64"] = "float32"
    """The type of weights and inputs."""
    precision: Literal["full", "tf32", "bfloat16"] = "full"
    """Trades the last bits of float32 products for speed: `tf32` on a GPU that has it, or
    `bfloat16` products in training, with weights and statistics kept in float32."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.optimizer == "adam" and self.momentum:
            raise InputError("only SGD takes a momentum; Adam has moments of its own", "momentum")
        if self.dtype == "float64" and self.precision != "full":
            raise InputError(f"'{self.precision}' only applies to float32", "precision")
        return self

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == "float64" else torch.float32

    def products(self, device: torch.device) -> AbstractContextManager[object]:
        """A context in which layers compute in the chosen precision."""
        if self.precision != "bfloat16":
            return nullcontext()
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    def batch_rows(self, rows: int) -> int:
        return rows if self.batch_size == "full" else min(rows, self.batch_size)

    def examples(self, rows: int) -> int:
        """How many examples a round on `rows` rows goes through."""
        return self.steps * self.batch_rows(rows) if self.steps else self.epochs * rows
