"""A private run's guarantee in words, for every output that shows its results."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedcl.privacy.options import GUARANTEES

if TYPE_CHECKING:
    from fedcl.privacy.mechanism import Mechanism

NO_PRIVACY = (
    "A simulation shows what privacy costs, and gives none: its noise follows from the seed, and "
    "its scores, losses and counts are exact."
)


def statement(privacy: Mapping[str, Any]) -> str:
    """What a summary's `privacy` guarantees, or that a simulation guarantees nothing."""
    spent = f"epsilon {privacy['epsilon']:.3g} at delta {privacy['delta']:g}"
    terms = f"{_terms(privacy['unit'], spent)} You must trust {privacy['trust']}."
    if privacy["simulated"]:
        return f"{NO_PRIVACY} Real sites would have differential privacy {terms}"
    withheld = "The sites have sent no score, loss or count of their rows."
    if share := privacy.get("score_share"):
        withheld = f"{100 * share:g}% of the budget is for scores with noise. No count is exact."
    return f"Differential privacy {terms} {withheld}"


def model_statement(mechanism: "Mechanism") -> str:
    """What a model's file says of privacy. A site knows the limit, and not what others spent."""
    if not mechanism.real:
        return f"This model is from a simulation, and is not private. {NO_PRIVACY}"
    options = mechanism.options
    limit = f"epsilon at most {mechanism.limit:.3g}"
    terms = _terms(options.unit, f"{limit} at delta {options.delta:g}")
    trust = f" You must trust {mechanism.trusts}." if mechanism.is_distributed else ""
    return f"Differential privacy {terms}{trust}"


def _terms(unit: str, spent: str) -> str:
    return f"for {GUARANTEES[unit].protects}, over all tasks: {spent}."
