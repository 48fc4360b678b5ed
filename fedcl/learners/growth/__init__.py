"""Learners whose network grows."""
