"""Where examples come from."""

from fedcl.core.registry import Registry
from fedcl.data.sources.base import Source
from fedcl.data.sources.cifar import Cifar10, Cifar100
from fedcl.data.sources.debd import Debd
from fedcl.data.sources.digits import Digits
from fedcl.data.sources.files import Files, adapt
from fedcl.data.sources.mnist import FashionMnist, Mnist

SOURCES = Registry(
    "datasets",
    Source,
    {
        "digits": Digits,
        "mnist": Mnist,
        "fashion-mnist": FashionMnist,
        "cifar10": Cifar10,
        "cifar100": Cifar100,
        "debd": Debd,
        "files": Files,
    },
    adapt,
)

__all__ = ["SOURCES", "Source"]
