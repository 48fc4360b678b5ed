import pytest

from fedcl import InputError, load_scenario

BASE = {"data": "digits", "tasks": {"kind": "permuted", "count": 100}}


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("clients.count", 200_000),
        ("tasks.count", 1000),
        ("schedule.rounds_per_task", 100_000),
        ("training.epochs", 100_000),
        ("training.steps", 10_000_000),
        ("training.batch_size", 10**15),
    ],
)
def test_a_limit_is_allowed_and_one_more_is_not(key, most):
    load_scenario(BASE, overrides={key: most})
    with pytest.raises(InputError) as caught:
        load_scenario(BASE, overrides={key: most + 1})
    assert caught.value.key == key


def test_a_mapping_that_holds_itself_is_refused():
    loop = {}
    loop["training"] = loop
    with pytest.raises(InputError, match="nests more than"):
        load_scenario({"data": "digits", "training": loop})
