"""How a round's updates reach a strategy: folded into a sum as they come, or all at once."""

import heapq
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Literal, cast

from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.methods.averaging import RunningMean
from fedcl.methods.method import returned
from fedcl.methods.server import Server, Update
from fedcl.methods.strategy import BaseStrategy


class SummingStrategy(BaseStrategy):
    """A strategy whose merge is a weighted sum of what each update contributes by itself.

    The server then folds updates in as they arrive, and does not keep them. A subclass that
    writes a `merge` of its own is given all of a round's updates, like any other strategy.
    """

    @property
    def precise_sums(self) -> Mapping[str, Literal[64, 128]]:
        """The float32 contributions that are solved or divided by, each with the most bits that a
        secure sum may spend on a value. A key is a name, or its part before the first slash."""
        return {}

    @abstractmethod
    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        """The tensors that this update adds to the sum, and their weight."""

    @abstractmethod
    def apply_total(self, server: Server, total: RunningMean) -> Server:
        """The server after the merge. `total` is the sum, divided by the sum of the weights."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        total = RunningMean()
        for update in updates:
            total.add(*self.contribution(server, update))
        return self.apply_total(server, total)


def merges_as_sum(strategy: BaseStrategy) -> bool:
    """Whether the server needs nothing of a round's updates but the sum of their contributions."""
    return type(strategy).merge is SummingStrategy.merge


class HasSummedForm:
    """For a strategy that reads single updates to save work, and can do without them."""

    @abstractmethod
    def summed(self) -> SummingStrategy | None:
        """A strategy with the same results that merges as a sum, if this one's options allow it."""


def summed_form(strategy: BaseStrategy) -> SummingStrategy | None:
    """The strategy as one that merges as a sum. None if it needs single updates."""
    if merges_as_sum(strategy):
        return cast(SummingStrategy, strategy)
    # A subclass may have changed any hook, and its parent's summed form would lack the change.
    if isinstance(strategy, HasSummedForm) and "summed" in vars(type(strategy)):
        return strategy.summed()
    return None


class Aggregator:
    """Takes in one round's accepted updates, and merges them in client order.

    The order fixes the result's last bits, whichever update arrives first. So a sum takes in an
    update only once no update of a lower client can still come, and holds it until then.
    """

    def __init__(self, strategy: BaseStrategy, server: Server) -> None:
        self._strategy = strategy
        self._server = server
        self._summing = cast(SummingStrategy, strategy) if merges_as_sum(strategy) else None
        self._total = RunningMean()
        self._held: list[tuple[int, int, Update]] = []
        self._arrivals = count()

    def add(self, update: Update, lowest_awaited: float) -> None:
        """Take in an update. `lowest_awaited` is the lowest client that may still send one."""
        heapq.heappush(self._held, (update.client, next(self._arrivals), update))
        self._fold(lowest_awaited)

    def add_mean(self, mean: Tensors, weight: float, clients: int) -> None:
        """Take in the mean of so many clients' contributions, with their total weight."""
        self._total.add(mean, weight)

    def merged(self) -> Server:
        """The server after the merge of all updates that were added."""
        if self._summing:
            self._fold(math.inf)
            return self._summing.apply_total(self._server, self._total)
        updates = [update for *_, update in sorted(self._held)]
        return returned(
            self._strategy.merge(self._server, updates), Server, self._strategy, "merge"
        )

    def _fold(self, below: float) -> None:
        while self._summing and self._held and self._held[0][0] < below:
            update = heapq.heappop(self._held)[-1]
            self._total.add(*self._summing.contribution(self._server, update))


def prepared(strategy: BaseStrategy, server: Server) -> Server:
    """The server at the start of a round, after the strategy's `prepare`."""
    ready = returned(strategy.prepare(server), Server, strategy, "prepare")
    if ready.weights is not server.weights:
        raise RunError(
            f"the hook 'prepare' of '{strategy.kind}' changed the weights. Only 'merge' may."
        )
    return ready
