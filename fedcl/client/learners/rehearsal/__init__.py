"""Learners that train on past tasks again, from stored or generated examples."""

from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {}
