"""What is safe follows from what a component's own class declares, and never from its name."""

from typing import ClassVar

import pytest

import fedcl
from fedcl.data.sources.digits import Digits
from fedcl.models.mlp import MLP
from fedcl.scenario.private import check_private_choices
from fedcl.schedule.sampling import UniformSampler
from fedcl.sites.deployable import check_deployable


class SilentSampler(UniformSampler):
    pass


class DeclaringSampler(UniformSampler):
    privacy_units: ClassVar[tuple[str, ...]] = ("example",)


class SilentSource(Digits):
    __module__ = "fedcl.data.sources.digits"


class PublishedSource(Digits):
    published: ClassVar[bool] = True


def private(unit="example"):
    return fedcl.load_scenario({"data": "digits", "privacy": {"unit": unit, "epsilon": 3}})


def check_sampler(sampler, unit):
    scenario = private(unit)
    clients = scenario.clients.model_copy(update={"sampling": sampler})
    check_private_choices(scenario.model_copy(update={"clients": clients}), clients.count)


def test_a_sampler_is_accepted_only_for_the_units_that_its_own_class_declares():
    check_sampler(DeclaringSampler(), "example")
    for sampler, unit in [(DeclaringSampler(), "client"), (SilentSampler(), "example")]:
        with pytest.raises(fedcl.InputError, match=r"clients\.sampling"):
            check_sampler(sampler, unit)


def test_private_sites_share_a_data_set_only_if_it_is_declared_as_published():
    check_deployable(private().model_copy(update={"data": PublishedSource()}))
    with pytest.raises(fedcl.InputError, match="would send their hash"):
        check_deployable(private().model_copy(update={"data": SilentSource()}))


def test_a_subclass_of_a_shipped_model_is_examined_wherever_it_is_defined():
    class Changed(MLP):
        __module__ = "fedcl.models.mlp"

    assert Changed().custom
    assert not MLP().custom
