"""Learners whose network grows."""

from fedcl.client.learners.growth.den import DEN
from fedcl.client.learners.growth.dnc import DNC
from fedcl.client.learners.growth.gradmax import GradMax
from fedcl.client.learners.growth.pnn import PNN
from fedcl.client.learners.growth.senn import SENN
from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {
    "pnn": PNN,
    "dnc": DNC,
    "den": DEN,
    "gradmax": GradMax,
    "senn": SENN,
}
