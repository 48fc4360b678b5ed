"""The options that every source has."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.randomness import generator
from fedcl.data.cuts import hold_back
from fedcl.data.examples import Examples


class Source(Component):
    """A data set, and how it is prepared."""

    validation_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of each client's training rows that is held back for validation."""
    test_fraction: float | None = Field(default=None, gt=0, lt=1)
    """Pools all rows and cuts this share off for testing. Default: the publisher's split."""
    binarize: bool = False
    """Whether values over half the range (pixels over 127) become 1, and the others 0."""
    standardize: bool = False
    """Whether each channel gets mean 0 and variance 1, as measured on the training rows."""

    def read(self) -> Examples:
        """The data as its publisher split it."""
        raise NotImplementedError

    def load(self, seed: int) -> Examples:
        """The data with `test_fraction` and `binarize` applied."""
        examples = self.read()
        if self.test_fraction is not None:
            # A collection's data sets are each cut on their own.
            parts = examples.groupings.get("dataset")
            groups = parts.codes if parts else np.zeros_like(examples.labels)
            rng = generator(seed, "test-rows")
            is_test = hold_back(groups, examples.labels, self.test_fraction, rng)
            if not is_test.any():
                raise InputError(
                    f"{self.test_fraction} of {len(examples):,} rows leaves none to test on",
                    "data.test_fraction",
                )
            examples = replace(examples, is_test=is_test)
        if self.binarize and not examples.binary:
            bits = (examples.inputs > examples.full_scale / 2).view(np.uint8)
            examples = replace(examples, inputs=bits, full_scale=1, binary=True)
        return examples
