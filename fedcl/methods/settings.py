"""The scenario's `training` section: how a client trains in a round."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedcl.core.errors import InputError
from fedcl.core.gpu import repeatable_kernels
from fedcl.core.options import Options
from fedcl.methods.augmentation import AUGMENTATIONS, Augmentation
from fedcl.methods.lr_schedules import LR_SCHEDULES, LrSchedule

_RATES = {"sgd": 0.05, "adam": 0.001, "adamw": 0.001}


class Training(Options):
    """A client's work in one round."""

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The update rule. Try `adam` where no single rate of SGD suits all layers. `adamw` is Adam
    with decoupled weight decay, as transformers are usually trained."""
    lr: PositiveFloat = Field(default_factory=lambda given: _RATES[given.get("optimizer", "sgd")])
    """The learning rate: by default 0.05 for SGD and 0.001 for Adam and AdamW. Lower it if training
    diverges, and raise it if the loss falls too slowly."""
    lr_schedule: Annotated[LrSchedule, LR_SCHEDULES] | None = None
    """How the rate changes from step to step, such as `{kind: cosine, over: task}`. By default it
    stays at `lr`. A falling rate usually gives a deep network a better final score."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The momentum of SGD. 0.9 is usual for convolutional networks; lower `lr` with it."""
    weight_decay: NonNegativeFloat = 0.0
    """Adds this times each weight to its gradient. `adamw` instead shrinks each weight by this
    times the rate, and takes 0.01 by default, as in torch. Raise it if the model overfits."""
    clip_norm: PositiveFloat | None = None
    """The largest norm of a step's gradient, over all of a client's trained weights. A longer one
    is scaled down to it. Try 1 if the loss has sudden jumps."""
    augment: tuple[Annotated[Augmentation, AUGMENTATIONS], ...] = ()
    """Random changes to each training row, in order. Replayed rows get them too, and scored rows
    never do. `[crop, flip]` is usual for small photographs."""
    batch_size: PositiveInt | Literal["full"] = 32
    """The rows in each step, or `full` for all of a client's rows. Larger batches make a round
    faster, and give it fewer steps."""
    epochs: PositiveInt = 1
    """The passes over a client's rows in each round. More of them save rounds, but let clients
    with different data drift further apart."""
    steps: PositiveInt | None = None
    """The steps in each round, in place of `epochs`. Set it to give all clients the same work,
    whatever their numbers of rows."""
    optimizer_state: Literal["round", "task", "run"] = "round"
    """How long a client keeps its momentum or Adam's moments. Choose `task` or `run` if rounds are
    too short for them to build up; each client then stores them."""
    class_weights: Literal["none", "balanced", "per-client"] = "none"
    """`balanced` weighs the rows so that each label counts the same in the whole federation's loss.
    Use it if a rare label is never predicted. Plain accuracy then tends to fall. Sites tell the
    server their rows of each label for it. `per-client` balances each client's own labels."""
    dtype: Literal["float32", "float64"] = "float32"
    """The type of weights and inputs. Use `float64` to check a method, not for speed."""
    precision: Literal["full", "tf32", "bfloat16"] = "full"
    """Trades the last bits of float32 products for speed: `tf32` on a GPU that has it, or
    `bfloat16` products in training, with weights and statistics kept in float32."""

    @model_validator(mode="before")
    @classmethod
    def _decay_of_adamw(cls, given: Any) -> Any:
        adamw = isinstance(given, dict) and given.get("optimizer") == "adamw"
        return {"weight_decay": 0.01} | given if adamw else given

    @field_validator("augment", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given] * (given is not None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.optimizer != "sgd" and self.momentum:
            raise InputError("only SGD takes a momentum; Adam has moments of its own", "momentum")
        if self.dtype == "float64" and self.precision != "full":
            raise InputError(f"'{self.precision}' only applies to float32", "precision")
        return self

    @property
    def torch_dtype(self) -> torch.dtype:
        """`dtype` as torch names it."""
        return torch.float64 if self.dtype == "float64" else torch.float32

    def products(self, device: torch.device) -> AbstractContextManager[object]:
        """A context in which layers compute in the chosen precision."""
        if self.precision != "bfloat16":
            return nullcontext()
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    def switches(self, device: torch.device) -> AbstractContextManager[None]:
        """A context in which a GPU computes repeatably, and in TF32 only if that was chosen."""
        if device.type != "cuda":
            return nullcontext()
        return repeatable_kernels(tf32=self.precision != "full")

    def batch_rows(self, rows: int) -> int:
        """The size of a full batch for a client with so many rows."""
        return rows if self.batch_size == "full" else min(rows, self.batch_size)

    def examples(self, rows: int) -> int:
        """How many examples a round on `rows` rows goes through."""
        return self.steps * self.batch_rows(rows) if self.steps else self.epochs * rows
