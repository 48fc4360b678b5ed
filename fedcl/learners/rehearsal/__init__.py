"""Learners that train on past tasks again, from stored or generated examples."""
