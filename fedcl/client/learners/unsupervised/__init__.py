"""Learners of a VAE, with no labels of classes or tasks."""

from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {}
