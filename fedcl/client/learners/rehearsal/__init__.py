"""Learners that train on past tasks again, from stored or generated examples."""

from fedcl.client.learners.rehearsal.dgr import DGR
from fedcl.client.learners.rehearsal.gem import AGEM, GEM
from fedcl.client.learners.rehearsal.icarl import ICaRL
from fedcl.client.learners.rehearsal.replay import Replay
from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {
    "replay": Replay,
    "dgr": DGR,
    "icarl": ICaRL,
    "gem": GEM,
    "agem": AGEM,
}
