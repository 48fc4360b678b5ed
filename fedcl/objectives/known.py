"""The objectives that there are: which one a run has, and the counts that each one sends.

A new objective is a module of this package, an entry here, and its score and metrics in
`fedcl.metrics.names`.
"""

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.objectives.base import Objective
from fedcl.objectives.classification import Classification
from fedcl.objectives.confusion import ConfusionCounts
from fedcl.objectives.density import BinaryDensity, Bound
from fedcl.objectives.errors import ErrorSums
from fedcl.objectives.regression import Regression

FinalCounts = ConfusionCounts | ErrorSums
"""What clients add to their scores in the last evaluation."""
BY_SCORE: dict[str, Objective] = {
    objective.score: objective for objective in (Bound(), BinaryDensity(), Classification())
}
"""The objectives for a server that knows only the name of its nodes' score."""


def for_data(default: Objective, catalog: Catalog, model: str) -> Objective:
    """The objective on this data of the model of this name, whose own is `default`."""
    if catalog.targets is None:
        return default
    if not default.has_head:
        raise InputError(f"'{model}' predicts no target. Use 'mlp'.", "model")
    return Regression(catalog.targets, catalog)
