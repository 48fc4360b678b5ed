"""Learners that hold on to what past tasks need, with no stored examples."""

from fedcl.client.learners.regularization.imm import IMM
from fedcl.client.learners.regularization.lwf import LwF
from fedcl.client.learners.regularization.mas import MAS
from fedcl.client.learners.regularization.si import SI
from fedcl.client.learners.regularization.xdg import XdG
from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {"si": SI, "mas": MAS, "imm": IMM, "lwf": LwF, "xdg": XdG}
