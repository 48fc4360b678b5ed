"""Learners that hold on to what past tasks need, with no stored examples."""

from fedcl.learners.regularization.imm import IMM
from fedcl.learners.regularization.lwf import LwF
from fedcl.learners.regularization.mas import MAS
from fedcl.learners.regularization.si import SI
from fedcl.learners.regularization.xdg import XdG
from fedcl.methods import Learner

KINDS: dict[str, type[Learner]] = {"si": SI, "mas": MAS, "imm": IMM, "lwf": LwF, "xdg": XdG}
