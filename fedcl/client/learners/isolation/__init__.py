"""Learners that give each task parameters or units of its own."""

from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {}
