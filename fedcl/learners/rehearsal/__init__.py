"""Learners that train on past tasks again, from stored or generated examples."""

from fedcl.learners.rehearsal.dgr import DGR
from fedcl.learners.rehearsal.gem import AGEM, GEM
from fedcl.learners.rehearsal.icarl import ICaRL
from fedcl.learners.rehearsal.replay import Replay
from fedcl.methods import Learner

KINDS: dict[str, type[Learner]] = {
    "replay": Replay,
    "dgr": DGR,
    "icarl": ICaRL,
    "gem": GEM,
    "agem": AGEM,
}
