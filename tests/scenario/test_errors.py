import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcl import InputError, load_scenario
from fedcl.scenario import located


def refusal(source, **options):
    with pytest.raises(InputError) as caught:
        load_scenario(source, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("traning: {}", "2: traning", "Did you mean 'training'?"),
        ("clients:\n  count: 2\n  cuont: 3", "4: clients.cuont", "Did you mean 'count'?"),
        ("strategy: fedprx", "2: strategy.kind", "Did you mean 'fedprox'?"),
        ("learner:\n  kind: ewc\n  strenght: 1", "4: learner.strenght", "mean 'strength'?"),
        ("learner:\n  kind: ewc\n  strength: -1", "4: learner.strength", "equal to 0, not -1."),
        ("training:\n  optimizer: Adam", "3: training.optimizer", "Did you mean 'adam'?"),
        ("training:\n  lr: 0,01", "3: training.lr", "Write decimals with a point."),
        ("training:\n  lr: .nan", "3: training.lr", "a finite number, not nan."),
        ("training:\n  batch_size: 0", "3: training.batch_size", "than 0, or 'full', not 0."),
        ("evaluation:\n  every: rond", "3: evaluation.every", "not 'rond'. Did you mean 'round'?"),
        ("model:\n  hidden:\n  - 8\n  - x", "5: model.hidden.1", "a whole number, not 'x'."),
        ("compression:\n  up: tpok", "3: compression.up.kind", "Did you mean 'topk'?"),
        ("network:\n  up: {kind: uniform}", "3: network.up.low", "this key is required"),
        ("clients: 5", "2: clients", "expected a mapping, not 5."),
        ("name: 2024", "2: name", "Put it in quotes."),
        ("method: gaurd", "2: method", "Did you mean 'guard'?"),
        ("method: a\nmethods:\n  a: {method: a}", "4: method", "a -> a"),
        ("method: a\nmethods:\n  a:\n    seed: x", "5: seed", "a whole number, not 'x'."),
    ],
)
def test_a_mistake_names_its_file_line_and_key(write, preset, text, place, advice):
    path = write(f"data: digits\n{text}")
    message = refusal(path)
    assert message.startswith(f"{path}:{place}: ")
    assert message.endswith(advice)
    assert "\n" not in message


def test_data_is_required(write):
    path = write("seed: 1")
    assert refusal(path) == f"{path}: data: this key is required"


def test_a_mistake_is_laid_at_the_layer_that_made_it(write, preset):
    path = write("data: digits\nlearner:\n  kind: ewc\n  strenght: 1\ntraining: {lr: 1}")
    assert refusal(path, overrides=["learner=online-ewc"]).startswith(f"{path}:4: learner.strenght")
    assert refusal(path, overrides=["learner=ewx"]).startswith("--set learner=ewx: learner.kind")
    assert refusal(path, seed=-1).startswith("--seed -1: seed")
    assert refusal(path, method="gard").startswith("--method gard: method")
    preset.write_text("learner: ewc\ntraining:\n  lr: -1")
    assert refusal(path, method="guard").startswith(f"{preset}:3: training.lr")


@pytest.mark.parametrize("setting", ["seed", "seed=", "=1", "a..b=1", "model.hidden=[1"])
def test_a_malformed_set_is_quoted(setting):
    assert refusal({"data": "digits"}, overrides=[setting]).startswith(f"--set {setting}: ")


def test_a_missing_scenario_suggests_a_shipped_one_or_a_neighbour(write, preset):
    write("data: digits", "shipped/scenarios/first-steps.yaml")
    assert load_scenario("first-steps").name == "first-steps"
    assert refusal("firststeps").endswith("Did you mean 'first-steps'?")
    path = write("data: digits")
    assert refusal(path.with_suffix("")).endswith(f"Did you mean '{path}'?")
    assert "is a folder" in refusal(path.parent)


def test_a_later_error_gains_its_line_only_if_it_is_about_a_key(write):
    path = write("data: digits\nclients:\n  count: 5000")
    expected = {"clients.count": f"{path}:3: clients.count: no", "--out": "--out: no", "": "no"}
    for key, message in expected.items():
        with pytest.raises(InputError) as caught, located(path):
            raise InputError("no", key)
        assert (str(caught.value), caught.value.key) == (message, key)


WORDS = st.sampled_from(["kind", "count", "up", "ewc", "split", "guard", "method", "x", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(WORDS | st.none(), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = st.sampled_from(
    [
        "base",
        "method",
        "methods",
        "data",
        "tasks",
        "tasks.order",
        "clients",
        "clients.sampling",
        "model",
        "strategy",
        "learner",
        "training",
        "schedule",
        "network",
        "network.up",
        "compression.up",
        "evaluation.also",
    ]
)


@settings(deadline=None, max_examples=150, database=None, derandomize=True)
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
def test_any_value_is_taken_or_refused_with_a_key(overrides):
    try:
        load_scenario({"data": "digits"}, overrides=overrides)
    except InputError as error:
        assert error.key
