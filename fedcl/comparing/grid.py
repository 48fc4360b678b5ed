"""What is compared: each method under each combination of the varied keys."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from fedcl.core.errors import InputError

# As in YAML, a quote only opens where a value starts, so that `it's` is a plain word.
_TOKEN = re.compile(r"""(?:^|(?<=[,:\[{]))\s*(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)
_OWN_OPTIONS = {"method": "--method", "seed": "--seeds"}


@dataclass(frozen=True)
class Variant:
    """One method under one value of each varied key. It becomes one row of the table."""

    method: str | None
    """None for the scenario as it is."""
    variation: tuple[tuple[str, str], ...] = ()
    """(dotted key, YAML text) for each varied key."""

    @property
    def overrides(self) -> list[str]:
        """The varied keys in the form of `--set`: `KEY=VALUE`."""
        return [f"{key}={value}" for key, value in self.variation]

    def values_of(self, keys: Iterable[str]) -> dict[str, str]:
        """The text of each of these keys. A row without privacy has none of that section's."""
        return {key: dict(self.variation).get(key, "none") for key in keys}

    def label(self, method: str) -> str:
        """What messages and `--baseline` call the row: the method's name and the varied keys."""
        return " ".join((method, *self.overrides)).strip()


def variants(methods: Sequence[str], varied: Sequence[str]) -> list[Variant]:
    """The product of `--method` and each `--vary`, in the order given."""
    names = method_names(methods)
    axes = [_axis(text) for text in varied]
    _refuse_repeats("--vary", (axis[0][0] for axis in axes))
    chosen: Sequence[str | None] = names or (None,)
    return [Variant(method, variation) for method in chosen for variation in product(*axes)]


def method_names(given: Sequence[str]) -> list[str]:
    """The names in each `--method`, which may hold several with commas between them."""
    names = [name.strip() for text in given for name in text.split(",")]
    if not all(names):
        raise InputError("--method: expected names, such as fedavg,fedprox")
    _refuse_repeats("--method", names)
    return names


def split_values(text: str) -> list[str]:
    """Split at the commas that stand outside brackets, braces and quotes.

    >>> split_values("none, {kind: topk, fraction: 0.01}")
    ['none', '{kind: topk, fraction: 0.01}']
    """
    values = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _axis(text: str) -> list[tuple[str, str]]:
    key, _, rest = text.partition("=")
    key = key.strip()
    values = split_values(rest)
    if not key or not all(values):
        raise InputError(f"--vary {text}: expected KEY=V1,V2, such as training.lr=0.1,0.01")
    if key in _OWN_OPTIONS:
        raise InputError(f"--vary {text}: use {_OWN_OPTIONS[key]} for that")
    _refuse_repeats(f"--vary {key}", values)
    return [(key, value) for value in values]


def _refuse_repeats(option: str, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise InputError(f"{option}: '{name}' is given twice")
