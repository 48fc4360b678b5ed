import pytest
from pydantic import ValidationError

from fedcl.core.errors import InputError, suggest
from fedcl.core.importing import import_object
from fedcl.core.options import Component
from fedcl.core.registry import Registry


class Circle(Component):
    radius: float = 1


SHAPES = Registry("shapes", Component, {"circle": Circle})


def test_a_word_a_mapping_and_an_object_are_the_same_component():
    built = [SHAPES.build(given) for given in ("circle", {"kind": "circle"}, Circle())]
    assert built == [Circle(kind="circle")] * 3


def test_a_near_miss_is_named_and_a_far_one_lists_the_choices():
    with pytest.raises(InputError, match="Did you mean 'circle'"):
        SHAPES.build("Cirlce")
    assert suggest("zzz", ["b", "a"]) == "Choose from: a, b."


@pytest.mark.parametrize("radius", [True, float("nan")])
def test_true_and_nan_are_not_numbers(radius):
    with pytest.raises(ValidationError):
        SHAPES.build({"kind": "circle", "radius": radius})


def test_modules_of_one_name_in_two_folders_stay_apart(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "own.py").write_text(f"value = '{name}'")
    assert [import_object("own:value", tmp_path / name) for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("code", "message"),
    [("1 / 0", "ZeroDivisionError"), ("Squar = 1", "mean 'Squar'"), ("Square = 1", "subclass")],
)
def test_own_code_that_does_not_fit_says_why(tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(InputError, match=message):
        SHAPES.build("own:Square", {"base": tmp_path})
