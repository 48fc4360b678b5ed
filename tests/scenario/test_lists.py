import pytest

from fedcl import InputError, load_scenario
from fedcl.scenario import dump_scenario

TEXT = """
    data: digits
    learner:
      - ewc
      - kind: stable-sgd
        gamma: 0.5
"""


def test_a_list_of_learners_is_combined_and_written_back_as_a_list(write):
    scenario = load_scenario(write(TEXT))
    assert [part["kind"] for part in scenario.model_dump()["learner"]] == ["ewc", "stable-sgd"]
    assert load_scenario(write(dump_scenario(scenario), "dump.yaml")) == scenario


def test_a_list_of_one_is_that_one():
    listed, bare = (load_scenario({"data": "digits", "learner": x}) for x in (["ewc"], "ewc"))
    assert listed == bare


def test_an_entry_is_set_by_its_place(write):
    settings = ["learner.0.strength=1", "learner.1.floor=0.25"]
    for source in (write(TEXT), load_scenario(write(TEXT))):
        first, second = load_scenario(source, overrides=settings).learner.parts
        assert (first.strength, second.gamma, second.floor) == (1, 0.5, 0.25)
    assert load_scenario(write(TEXT), overrides=["learner=joint"]).learner.kind == "joint"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learner.1.gama=1", r"learner\.1\.gama: unknown key\. Did you mean 'gamma'"),
        ("learner.2.gamma=1", r"learner\.2: the list has 2 entries"),
        ("learner.strength=1", r"learner\.strength: .* as in '0\.strength'"),
        ("learner=[]", "learner: the list is empty"),
    ],
)
def test_a_wrong_setting_is_named(write, setting, message):
    with pytest.raises(InputError, match=message) as caught:
        load_scenario(write(TEXT), overrides=[setting])
    assert str(caught.value).startswith(f"--set {setting}: ")


def test_a_mistake_in_an_entry_has_its_line(write):
    with pytest.raises(InputError, match=r"mine\.yaml:5: learner\.1\.gamma: expected"):
        load_scenario(write(TEXT.replace("0.5", "2")))
