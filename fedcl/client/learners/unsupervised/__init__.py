"""Learners of a VAE, with no labels of classes or tasks."""

from fedcl.client.learners.unsupervised.curl import CURL
from fedcl.client.learners.unsupervised.vase import VASE
from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {"curl": CURL, "vase": VASE}
