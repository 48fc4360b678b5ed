"""The learners that a scenario can name."""

from fedcl.client.learners import growth, isolation, regularization, rehearsal, unsupervised
from fedcl.client.learners.apd import APD
from fedcl.client.learners.combined import Combined
from fedcl.client.learners.ewc import EWC, OnlineEWC
from fedcl.client.learners.simple import Cumulative, Finetune, Joint, SingleTask
from fedcl.client.learners.stable_sgd import StableSGD
from fedcl.client.method import Learner
from fedcl.core.registry import Registry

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
