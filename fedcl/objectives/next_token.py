"""A language model: each token is predicted from those before it, and scored by perplexity."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.data.encoder.tokens import PADDING
from fedcl.data.record import TargetKind
from fedcl.objectives.base import Objective, Table

_LOGITS_AT_ONCE = 1 << 20


class NextToken(Objective):
    """The inputs are tokens, and are the targets too. Outputs are logits by row, place and token.

    The model may leave out the places after the longest text of a batch.
    """

    score: ClassVar[str] = "perplexity"
    takes: ClassVar[tuple[TargetKind, ...]] = ()
    has_head: ClassVar[bool] = False

    _spell: Callable[[list[int]], list[str]] = PrivateAttr()

    def spelled_by(self, spell: Callable[[list[int]], list[str]]) -> Self:
        """The objective that gives its predictions as the texts which `spell` has for tokens."""
        spelling = self.model_copy()
        spelling._spell = spell
        return spelling

    @property
    def targets(self) -> tuple[str, ...]:
        return ("next token",)

    @property
    def predicts_arrays(self) -> bool:
        return False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return 0, 0  # The model knows its vocabulary, and the data does not.

    @property
    def target_bytes(self) -> int:
        return 0

    def blank_rows(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        return torch.zeros(rows, 2, 1), torch.zeros(rows, 1, 2), torch.zeros(rows)

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The mean over each row's tokens. With `row_weights`, all tokens count the same."""
        return _sums_of_losses(outputs, x) / self.row_weights(x, y).clamp_min(1)

    def row_weights(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.flatten(1)[:, 1:] != PADDING).sum(1).to(x.dtype)

    def blind_loss(self, targets: np.ndarray) -> float:
        return math.log(1 << 18)  # Few vocabularies are larger.

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The sum of the tokens' losses, and their number."""
        sums = _sums_of_losses(outputs, x), self.row_weights(x, y)
        return torch.stack([each.double().sum() for each in sums])

    def score_of(self, statistics: Tensor) -> float | None:
        loss, tokens = statistics
        return float((loss / tokens).exp()) if tokens else None

    def in_user_units(self, outputs: Tensor) -> Tensor:
        return outputs

    def predicted_values(self, returned: Tensor, x: Tensor) -> Tensor:
        """The likeliest token after each row's last."""
        last = (x.flatten(1) != PADDING).sum(1) - 1
        return returned[torch.arange(len(x)), last.to(returned.device)].argmax(1, keepdim=True)

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        return self._spell(values[:, 0].long().tolist())

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        if probabilities:
            raise InputError("--probabilities needs labels, and this model predicts a token")
        by_block = (self.predicted_answers(torch.from_numpy(block), ()) for block in blocks)
        return ["prediction"], ([text] for texts in by_block for text in texts)

    def distillation_losses(
        self,
        student: Tensor,
        teacher: Tensor,
        x: Tensor,
        heads: Tensor,
        temperature: float,
        *,
        over_all: bool = False,
    ) -> Tensor:
        """The mean over each row's tokens of the KL between the two guesses at the next."""
        log_q = (student / temperature).log_softmax(-1)
        log_p = (teacher / temperature).log_softmax(-1)
        each = functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
        is_text = x.flatten(1)[:, : student.shape[1]] != PADDING
        return (each * is_text).sum(1) / is_text.sum(1)

    def checked(self, outputs: Tensor, rows: int, training: bool) -> Tensor:
        return outputs


def _sums_of_losses(logits: Tensor, x: Tensor) -> Tensor:
    """The targets are shifted and not the logits, which would have to be copied."""
    following = functional.pad(x.flatten(1).long()[:, 1:], (0, 1), value=PADDING)
    targets = following[:, : logits.shape[1]]
    return _token_losses(logits.flatten(0, 1), targets.flatten()).view(targets.shape).sum(1)


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    if torch._C._are_functorch_transforms_active():
        return functional.cross_entropy(logits, targets, ignore_index=PADDING, reduction="none")
    places = targets.clamp_min(0)[:, None]
    losses: Tensor = _LeanCrossEntropy.apply(logits, places)  # type: ignore[no-untyped-call]
    return losses * (targets != PADDING)


class _LeanCrossEntropy(torch.autograd.Function):
    """Torch's own makes three tensors as large as the logits. This makes only their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        blocks = logits.split(max(1, _LOGITS_AT_ONCE // logits.shape[1]))
        peaks = logits.amax(1, keepdim=True).to(dtype)
        pairs = zip(blocks, peaks.split(len(blocks[0])), strict=True)
        totals = torch.cat([(block - peak).exp_().sum(1, keepdim=True) for block, peak in pairs])
        ctx.save_for_backward(logits, targets, peaks, totals)
        return (totals.log() - (logits.gather(1, targets) - peaks))[:, 0]

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, None]:
        logits, targets, peaks, totals = ctx.saved_tensors
        delta = delta[:, None]
        return (logits - peaks).exp_().mul_(delta / totals).scatter_add_(1, targets, -delta), None
