"""Every option of every built-in method is set for that method by a test, a preset or a scenario.

A test sets an option with `{"kind": "ewc", "strength": 1}`, with `EWC(strength=1)`, or with a call
such as `learner("ewc", strength=1)`. A variable called `kind` stands for each kind that its test
is parametrised with.
"""

import ast
from pathlib import Path

import yaml
from pydantic import BaseModel

from fedcl.learners import LEARNERS
from fedcl.strategies import STRATEGIES

ROOT = Path(__file__).parents[2]
METHODS = LEARNERS.kinds | STRATEGIES.kinds


def set_in_yaml(tree):
    """Pairs of a kind and an option that a mapping in the tree sets for it."""
    if isinstance(tree, dict):
        yield from ((str(tree.get("kind")), key) for key in tree)
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from set_in_yaml(branch)


def set_in_python(source):
    """Pairs of a kind or a class's name, and an option that the source sets for it."""
    constants = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.List):
            constants[ast.unparse(statement.targets[0])] = texts([statement.value], constants)
        parameters = texts(getattr(statement, "decorator_list", []), constants)
        for subject, options in settings(statement):
            names = [getattr(subject, "id", None) or getattr(subject, "value", None)]
            if names == ["kind"]:
                names = parameters
            yield from ((name, option) for name in names for option in options)


def settings(statement):
    """For each mapping and call, the node that may name a method, and the keys beside it."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Dict):
            keys = [getattr(key, "value", None) for key in node.keys]
            if "kind" in keys:
                yield node.values[keys.index("kind")], keys
        if isinstance(node, ast.Call):
            for subject in [node.func, *node.args[:1]]:
                yield subject, [keyword.arg for keyword in node.keywords]


def texts(trees, constants):
    """The strings in these trees, and in the module's lists that they refer to."""
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Constant):
            found.add(node.value)
        if isinstance(node, ast.Name):
            found |= constants.get(node.id, set())
    return found


def unnamed(kind, options, named):
    """The options of a class, and of its groups of options, that are not among the `named`."""
    for option, field in options.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from unnamed(f"{kind}.{option}", type(field.default), named)
        elif option != "kind" and not {(kind, option), (options.__name__, option)} & named:
            yield f"{kind}.{option}"


def test_every_option_is_set_somewhere_for_its_method():
    named = set()
    for file in [*ROOT.glob("strategies/*.yaml"), *ROOT.glob("scenarios/**/*.yaml")]:
        named.update(set_in_yaml(yaml.safe_load(file.read_text("utf-8"))))
    for file in ROOT.glob("tests/**/*.py"):
        named.update(set_in_python(file.read_text("utf-8")))
    missing = [name for kind, cls in METHODS.items() for name in unnamed(kind, cls, named)]
    assert not missing, f"Add a test of what each of these options changes: {', '.join(missing)}"


def test_an_option_that_is_set_only_for_another_method_is_reported():
    class Method(BaseModel):
        kind: str = ""
        first: int = 0
        second: int = 0

    source = 'run({"kind": "new", "first": 1}, {"kind": "old", "second": 1}, second=1)'
    assert list(unnamed("new", Method, set(set_in_python(source)))) == ["new.second"]
