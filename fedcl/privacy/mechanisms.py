"""The mechanisms of differential privacy. A new one gets a line in this table."""

from collections.abc import Callable

from fedcl.privacy import dp_fedavg, dp_sgd
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.options import Unit
from fedcl.privacy.protection import Protection

MECHANISMS: dict[Unit, Callable[[Mechanism], Protection]] = {
    "example": dp_sgd.protection,
    "group": dp_sgd.protection,
    "client": dp_fedavg.protection,
}


def protection_of(mechanism: Mechanism | None) -> Protection:
    """The parts of a run that has this calibration of noise, or that has no privacy."""
    return Protection() if mechanism is None else MECHANISMS[mechanism.options.unit](mechanism)
