"""Learners that give each task parameters or units of its own."""
