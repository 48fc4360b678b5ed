"""The options that every source has."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.randomness import generator
from fedcl.data.cuts import hold_back
from fedcl.data.encoder import Encoder
from fedcl.data.examples import Examples
from fedcl.data.period_rules import PeriodRules

EncoderOption = Annotated[Encoder, BeforeValidator(lambda value: value, json_schema_input_type=str)]
"""A bare word may stand for the section."""


class Source(Component):
    """A data set, and how it is prepared."""

    published: ClassVar[bool] = False
    """Whether anyone can get these rows, so that a private site may send their hash. It is not
    inherited."""

    validation_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of each client's training rows that is held back for validation. Set it to tune
    without touching the test rows."""
    server_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of the training rows that no client gets. Set it for a strategy that uses data on
    the server, such as `feddf`."""
    test_fraction: float | None = Field(default=None, gt=0, lt=1)
    """Pools all rows and cuts this share off for testing. Default: the publisher's split."""
    binarize: bool = False
    """Whether values over half the range (pixels over 127) become 1, and the others 0. `made` needs
    that."""
    standardize: bool = False
    """Whether each channel gets mean 0 and variance 1, as measured on the training rows. It helps
    where the inputs differ widely in scale."""
    encoder: EncoderOption | None = None
    """A frozen, pretrained model that turns each image into features, which are then the inputs. A
    bare word is its `weights`."""

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encodes_rows and self.standardize:
            raise InputError(
                "an encoder scales its inputs by itself. Leave this out.", "standardize"
            )
        return self

    @property
    def encodes_rows(self) -> bool:
        """Whether the encoder's features take the place of whole rows."""
        return self.encoder is not None

    @property
    def declared_rows(self) -> int | None:
        """For privacy, the public number of rows of a client in a task, where one is declared."""
        return None

    @property
    def repeats_rows(self) -> bool:
        """Whether a row may be in several tasks, whatever the scenario's `tasks`."""
        return False

    def read(self) -> Examples:
        """The data as its publisher split it."""
        raise NotImplementedError

    @property
    def has_validation(self) -> bool:
        """Whether there may be validation rows."""
        return self.validation_fraction > 0

    def implied(self) -> dict[str, Any]:
        """The defaults of other sections that follow from these options, as a partial scenario."""
        return {}

    def load_under(
        self, rules: PeriodRules, seed: int, agreed: dict[str, Any] | None, site: str | None
    ) -> Examples:
        """As `load`. Only a source whose periods open one after another needs the `rules`."""
        return self.load(seed, agreed, site)

    def load(
        self, seed: int, agreed: dict[str, Any] | None = None, site: str | None = None
    ) -> Examples:
        """The data with `test_fraction`, `server_fraction` and `binarize` applied.

        `agreed` and `site` are for sources whose rows differ between sites or grow between runs.
        """
        examples = self.read()
        # A collection's data sets are each cut on their own.
        parts = examples.groupings.get("dataset")
        groups = parts.codes if parts else np.zeros_like(examples.labels)
        if self.test_fraction is not None:
            rng = generator(seed, "test-rows")
            is_test = hold_back(groups, examples.labels, self.test_fraction, rng)
            if not is_test.any():
                raise InputError(
                    f"{self.test_fraction} of {len(examples):,} rows leaves none to test on",
                    "data.test_fraction",
                )
            examples = replace(examples, is_test=is_test)
        if self.server_fraction:
            train = ~examples.is_test
            rng = generator(seed, "server-rows")
            is_server = np.zeros_like(train)
            is_server[train] = hold_back(
                groups[train], examples.labels[train], self.server_fraction, rng
            )
            examples = replace(examples, is_server=is_server)
        if self.binarize and not examples.binary:
            bits = (np.asarray(examples.inputs) > examples.full_scale / 2).view(np.uint8)
            examples = replace(examples, inputs=bits, full_scale=1, binary=True)
        return examples
