"""Learners whose network grows."""

from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {}
