"""Partitions: which of a task's clients holds each of its rows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.data.catalog import Indices
from fedcl.data.cuts import apportion, ranks, runs


@dataclass(frozen=True)
class Pool:
    """The training rows or the test rows of one task, in random order."""

    rows: Indices
    labels: Indices

    def __len__(self) -> int:
        return len(self.rows)


class Partition(Component):
    """How a task's rows are dealt to the clients that have the task."""

    needs_labels: ClassVar[bool] = False
    by_column: ClassVar[bool] = False
    """Whether the data names the clients and their rows, so that nothing is dealt."""
    copies: ClassVar[bool] = False
    """Whether the rows are dealt to one client, and each of the others gets a copy of them."""

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        """The owner, from 0 to `clients` - 1, of each training row, or -1 for none."""
        raise NotImplementedError

    def deal_test(
        self, test: Pool, train: Pool, owners: Indices, clients: int, rng: Generator
    ) -> Indices:
        """The owner of each test row: each label is shared out as its training rows were."""
        dealt = np.empty(len(test), dtype=np.int64)
        for label in np.unique(test.labels):
            rows = test.labels == label
            holders = owners[train.labels == label]
            shares = np.bincount(holders if len(holders) else owners)
            dealt[rows] = runs(apportion(int(rows.sum()), shares, rng))
        return dealt


class Iid(Partition):
    """Equal shares of every label."""

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        return _in_turn(train.labels, rng.permutation(clients))

    def deal_test(
        self, test: Pool, train: Pool, owners: Indices, clients: int, rng: Generator
    ) -> Indices:
        # Rounding label by label would leave equal clients with unequal totals.
        return _in_turn(test.labels, rng.permutation(np.unique(owners)))


class Dirichlet(Partition):
    """Label skew: each label's shares are drawn from Dirichlet(alpha) (Hsu et al. 2019)."""

    needs_labels = True

    alpha: float = Field(default=0.5, ge=1e-12, le=1e12)
    """The concentration. Near 0 each label goes to one client; at 100 shares are nearly equal."""
    min_size: int = Field(default=0, ge=0)
    """The fewest training rows that a client gets in a task, its validation rows included."""

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        _check_min_size(self.min_size, len(train), clients)
        owners = np.empty(len(train), dtype=np.int64)
        for label in np.unique(train.labels):
            rows = train.labels == label
            owners[rows] = runs(apportion(int(rows.sum()), _shares(self.alpha, clients, rng), rng))
        # Drawing again until every client has enough never ends at a small alpha. Move spare
        # rows instead, in runs of one label so that the skew survives.
        lacking = np.maximum(self.min_size - np.bincount(owners, minlength=clients), 0)
        if lacking.any():
            mixed = rng.permutation(len(train))
            spare = mixed[ranks(owners[mixed]) >= self.min_size]
            moved = rng.choice(spare, int(lacking.sum()), replace=False)
            owners[moved[np.argsort(train.labels[moved], kind="stable")]] = runs(lacking)
        return owners


class Shards(Partition):
    """Rows sorted by label are cut into equal shards, dealt at random (McMahan et al. 2017)."""

    needs_labels = True

    per_client: int = Field(default=2, ge=1)
    """How many shards each client gets."""

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        shards = clients * self.per_client
        if shards > len(train):
            raise InputError(
                f"{clients:,} clients with {self.per_client:,} shards each need {shards:,} "
                f"training rows, and a task has {len(train):,}. Use fewer shards or clients.",
                "clients.partition.per_client",
            )
        shard = np.arange(len(train)) * shards // len(train)
        return _along(train.labels, rng.permutation(shards)[shard] // self.per_client)


class Quantity(Partition):
    """Quantity skew: sizes are drawn from Dirichlet(alpha), and all have the same label mix."""

    alpha: float = Field(default=0.5, ge=1e-12, le=1e12)
    """The concentration. Near 0 one client holds everything; at 100 sizes are nearly equal."""
    min_size: int = Field(default=0, ge=0)
    """The fewest training rows that a client gets in a task, its validation rows included."""

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        _check_min_size(self.min_size, len(train), clients)
        spare = len(train) - self.min_size * clients
        sizes = self.min_size + apportion(spare, _shares(self.alpha, clients, rng), rng)
        return _in_blocks(train.labels, sizes, rng)

    def deal_test(
        self, test: Pool, train: Pool, owners: Indices, clients: int, rng: Generator
    ) -> Indices:
        return _in_blocks(test.labels, apportion(len(test), np.bincount(owners), rng), rng)


class Replicated(Iid):
    """Each client that has a task holds all of its rows, as in some papers' protocols."""

    copies = True


class Column(Partition):
    """Each row belongs to the client that its `data.client` column names."""

    by_column = True


def _along(keys: Indices | NDArray[np.float64], owners: Indices) -> Indices:
    """Gives the row with the i-th smallest key to `owners[i]`."""
    dealt = np.empty(len(keys), dtype=np.int64)
    dealt[np.argsort(keys, kind="stable")] = owners
    return dealt


def _in_turn(labels: Indices, turns: Indices) -> Indices:
    """Deals rows sorted by label like cards, so totals and label counts differ by at most one."""
    return _along(labels, turns[np.arange(len(labels)) % len(turns)])


def _in_blocks(labels: Indices, sizes: Indices, rng: Generator) -> Indices:
    """Spreads each label evenly along a line, so that any stretch of it has the overall mix."""
    counts = np.bincount(labels)
    place = (ranks(labels) + rng.random(len(counts))[labels]) / counts[labels]
    return _along(place, runs(sizes))


def _shares(alpha: float, clients: int, rng: Generator) -> NDArray[np.float64]:
    """A Dirichlet draw, unnormalised. In logarithms, because at a small alpha all underflow."""
    logs = np.log(rng.standard_gamma(alpha + 1, clients)) - rng.exponential(size=clients) / alpha
    shares: NDArray[np.float64] = np.exp(logs - logs.max())
    return shares


def _check_min_size(min_size: int, rows: int, clients: int) -> None:
    if min_size * clients > rows:
        raise InputError(
            f"{clients:,} clients cannot each have {min_size:,} of a task's {rows:,} training "
            f"rows. It can be at most {rows // clients:,}.",
            "clients.partition.min_size",
        )
