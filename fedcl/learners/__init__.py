"""The learners that a scenario can name."""

from fedcl.core.registry import Registry
from fedcl.learners import growth, isolation, regularization, rehearsal, unsupervised
from fedcl.learners.baselines import Cumulative, Finetune, Joint, SingleTask
from fedcl.learners.combined import Combined
from fedcl.learners.isolation.apd import APD
from fedcl.learners.regularization.ewc import EWC, OnlineEWC
from fedcl.learners.regularization.stable_sgd import StableSGD
from fedcl.methods import Learner

LEARNERS = Registry(
    "learners",
    Learner,
    {
        "finetune": Finetune,
        "cumulative": Cumulative,
        "joint": Joint,
        "single-task": SingleTask,
        "ewc": EWC,
        "online-ewc": OnlineEWC,
        "stable-sgd": StableSGD,
        "apd": APD,
        **regularization.KINDS,
        **rehearsal.KINDS,
        **isolation.KINDS,
        **growth.KINDS,
        **unsupervised.KINDS,
    },
    combine=Combined.of,
)
