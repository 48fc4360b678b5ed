"""Learners of a VAE, with no labels of classes or tasks."""
