"""Learners of a VAE, with no labels of classes or tasks."""

from fedcl.learners.unsupervised.curl import CURL
from fedcl.learners.unsupervised.vase import VASE
from fedcl.methods import Learner

KINDS: dict[str, type[Learner]] = {"curl": CURL, "vase": VASE}
