"""Learners that hold on to what past tasks need, with no stored examples."""
