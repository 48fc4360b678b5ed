"""The hash of code in memory changes with the code and with all that it reads, and with no more."""

import pytest

from fedcl.core.code_hash import hash_code

CELLS = """
import functools, threading
import pandas as pd, torch
from torch import nn

WIDTH = 4
ACTIVATION = torch.relu
SETTINGS = {"dropout": 0.1}
PRIOR = torch.tensor([1.0, 2.0])
FRAME = pd.DataFrame({"a": [1.5, 2.5], "b": ["x", "y"]})
calls = 0

class Block(nn.Module):
    def forward(self, x):
        return ACTIVATION(x) + 1

@torch.no_grad()
def initialised(layer, gain=1.0):
    return layer

def outer(depth):
    def build(shape, outputs, bias):
        global calls
        calls += 1
        print(SETTINGS, PRIOR, FRAME, depth)
        return nn.Sequential(*[Block() for _ in "ab"], initialised(nn.Linear(WIDTH, outputs)))
    return build

model = functools.partial(outer(depth=2), bias=True)
"""


def hashed(cells, then=""):
    names = {"__name__": "__main__"}
    exec(cells + then, names)  # noqa: S102
    return hash_code(names["model"])


def test_the_same_code_has_the_same_hashes_wherever_its_lines_stand():
    first = hashed(CELLS)
    assert first.whole is not None
    assert hashed("\n\nunrelated = 3" + CELLS.replace("class", "# A comment.\nclass")) == first


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 4", "WIDTH = 5"),
        ("torch.relu", "torch.tanh"),
        ("(x) + 1", "(x) - 1"),
        ("gain=1.0", "gain=2.0"),
        ("return layer", "return layer.eval()"),
        ("depth=2", "depth=3"),
        ("bias=True", "bias=False"),
        ("nn.Linear", "nn.LazyLinear"),
    ],
)
def test_other_code_or_another_constant_is_another_definition(old, new):
    before, after = hashed(CELLS), hashed(CELLS.replace(old, new))
    assert before.definition != after.definition
    assert before.whole != after.whole


@pytest.mark.parametrize(
    "change",
    ["SETTINGS['dropout'] = 0.2", "PRIOR[1] = 3", "FRAME.loc[1, 'b'] = 'z'", "model((4,), 2)"],
)
def test_other_state_changes_only_the_whole(change):
    before, after = hashed(CELLS), hashed(CELLS, change)
    assert before.definition == after.definition
    assert after.whole not in (None, before.whole)


def test_code_that_reads_something_opaque_has_no_whole_hash():
    assert hashed(CELLS, "SETTINGS['lock'] = threading.Lock()").whole is None
