"""Learners whose network grows."""

from fedcl.learners.growth.den import DEN
from fedcl.learners.growth.dnc import DNC
from fedcl.learners.growth.gradmax import GradMax
from fedcl.learners.growth.pnn import PNN
from fedcl.learners.growth.senn import SENN
from fedcl.methods import Learner

KINDS: dict[str, type[Learner]] = {
    "pnn": PNN,
    "dnc": DNC,
    "den": DEN,
    "gradmax": GradMax,
    "senn": SENN,
}
