"""What the rest of a scenario means for the periods of a user's own files."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PeriodRules:
    """When a period opens, and what it can take in. The scenario's other sections decide that."""

    quorum: int = 1
    """The fewest clients that must hold rows of a period."""
    majority: bool = True
    """Whether they must also be most of the clients that have begun."""
    in_step: bool = True
    """Whether all clients train each period as it opens, so that one who did not has missed it."""
    shared_outputs: bool = False
    """Whether a task can learn any label that was known when it opened."""
    once: bool = False
    """Whether each task has a privacy budget of its own, so that no row may be trained in two."""
    by_group: bool = False
    """Whether privacy covers each `data.group`, so that no group may bear on another's rows."""
    growing_inputs: bool = True
    """Whether the model and the methods can take further inputs, as a new category needs."""
