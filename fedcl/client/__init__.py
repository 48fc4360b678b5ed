"""What happens on a client: methods' hooks, and the trainer that runs them for many at once."""

from fedcl.client.layout import Layout
from fedcl.client.learners import LEARNERS
from fedcl.client.method import Client, Learner
from fedcl.client.penalty import Penalty
from fedcl.client.step import Step
from fedcl.client.training import Training

__all__ = ["LEARNERS", "Client", "Layout", "Learner", "Penalty", "Step", "Training"]
