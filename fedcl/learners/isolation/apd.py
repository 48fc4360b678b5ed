"""APD (Yoon et al. 2020): the decomposition on one client, with no one to borrow from."""

from typing import ClassVar

from fedcl.learners.shared.decomposition import Decomposition
from fedcl.methods import Learner


class APD(Decomposition, Learner):
    """A shared base, and a mask and a sparse addition for each task. Only the base travels."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
