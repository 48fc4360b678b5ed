"""Learners that hold on to what past tasks need, with no stored examples."""

from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {}
