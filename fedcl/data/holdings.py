"""Who holds which rows of one task."""

from dataclasses import dataclass

import numpy as np

from fedcl.core.randomness import generator
from fedcl.data.catalog import Indices, Split
from fedcl.data.cuts import draw_lots, hold_back, ranks
from fedcl.data.examples import Examples, Mask
from fedcl.data.partitions import Partition, Pool


@dataclass(frozen=True)
class Shares:
    """Rows grouped by client: client c holds `rows[offsets[c] : offsets[c + 1]]`."""

    rows: Indices
    offsets: Indices

    @classmethod
    def of(cls, rows: Indices, owners: Indices, clients: int) -> "Shares":
        """Groups `rows` by their `owners`, and keeps the order of each client's rows."""
        offsets = np.zeros(clients + 1, dtype=np.int64)
        np.cumsum(np.bincount(owners, minlength=clients), out=offsets[1:])
        return cls(rows[np.argsort(owners, kind="stable")], offsets)

    def __getitem__(self, client: int) -> Indices:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]

    def gather(self, clients: Indices) -> tuple[Indices, Indices]:
        """These clients' rows one after another, and how many each has."""
        starts = self.offsets[clients]
        sizes = self.offsets[clients + 1] - starts
        shifts = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        return self.rows[shifts + np.arange(len(shifts))], sizes

    def copied(self, holders: Indices) -> "Shares":
        """All the rows, for each of these clients."""
        rows = np.tile(self.rows, len(holders))
        owners = np.repeat(holders, len(self.rows))
        return Shares.of(rows, owners, len(self.offsets) - 1)

    @property
    def sizes(self) -> Indices:
        """How many rows each client holds."""
        return np.diff(self.offsets)


Holdings = dict[Split, Shares]


@dataclass(frozen=True)
class Dealer:
    """Deals the rows of one task after another, each from its own random address."""

    examples: Examples
    partition: Partition
    validation_fraction: float
    clients: int
    seed: int

    def deal(self, rows: Indices, holders: Indices, place: int) -> Holdings:
        """Shares `rows` out among the clients in `holders`."""
        if self.partition.copies and len(holders) > 1:
            alone = self.deal(rows, holders[:1], place)
            return {split: shares.copied(holders) for split, shares in alone.items()}
        examples = self.examples
        if examples.is_server is not None:
            rows = rows[~examples.is_server[rows]]
        if self.partition.by_column:
            return self._as_named(rows, holders)
        validation = None
        if examples.is_validation is not None:
            chosen = examples.is_validation[rows]
            validation = rows[chosen]
            rows = rows[~chosen]
        is_test = examples.is_test[rows]
        rng = generator(self.seed, "partition", place)
        train = self._shuffled(rows[~is_test], rng)
        owners = self.partition.deal(train, len(holders), rng)
        used = owners >= 0
        train = Pool(train.rows[used], train.labels[used])
        owners = owners[used]

        rng = generator(self.seed, "partition-test", place)
        test = self._shuffled(rows[is_test], rng)
        test_owners = self.partition.deal_test(test, train, owners, len(holders), rng)

        held = np.zeros(len(train), dtype=np.bool_)
        rng = generator(self.seed, "validation", place)
        if validation is not None:
            pool = self._shuffled(validation, rng)
            dealt = self.partition.deal_test(pool, train, owners, len(holders), rng)
            held = np.r_[held, np.ones(len(pool), dtype=np.bool_)]
            train = Pool(np.r_[train.rows, pool.rows], np.r_[train.labels, pool.labels])
            owners = np.r_[owners, dealt]
        elif self.validation_fraction:
            held = hold_back(owners, train.labels, self.validation_fraction, rng)
        return {
            "train": Shares.of(train.rows[~held], holders[owners[~held]], self.clients),
            "validation": Shares.of(train.rows[held], holders[owners[held]], self.clients),
            "test": Shares.of(test.rows, holders[test_owners], self.clients),
        }

    def _as_named(self, rows: Indices, holders: Indices) -> Holdings:
        """A client's rows and their order owe nothing to other clients', which a site lacks."""
        examples = self.examples
        owners = examples.groupings["client"].codes
        rows = rows[np.isin(owners[rows], holders)]
        rows = rows[np.argsort(draw_lots(ranks(owners[rows]), self.seed, "row order"))]
        test = examples.is_test[rows]
        held = (
            np.zeros_like(test) if examples.is_validation is None else examples.is_validation[rows]
        )
        masks: dict[Split, Mask] = {"train": ~test & ~held, "validation": held, "test": test}
        return {s: Shares.of(rows[m], owners[rows[m]], self.clients) for s, m in masks.items()}

    def _shuffled(self, rows: Indices, rng: np.random.Generator) -> Pool:
        rows = rng.permutation(rows)
        return Pool(rows, self.examples.labels[rows])
