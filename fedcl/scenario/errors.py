"""Pydantic's list of errors, as one sentence about one dotted key."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedcl.core.errors import InputError, suggest

_FIELD = re.compile(r"(?!(int|float|str|bool|none)$)[a-z_][a-z0-9_]*")
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string_type": "text",
    "bool": "true or false",
    "path": "a path",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a mapping",
}


def explain(failure: ValidationError, values: Mapping[str, Any]) -> InputError:
    """The first mistake in `values`."""
    errors = [(*_trace(error, values), error) for error in failure.errors(include_url=False)]
    # A union fails once for each of its arms. The arm that got furthest is the one that was meant.
    union = errors[0][1]
    arms = [(path, error) for path, root, error in errors if root == union]
    path = max((path for path, _ in arms), key=len)
    found = [error for at, error in arms if at == path]

    for error in found:
        if cause := error.get("ctx", {}).get("error"):
            if isinstance(cause, InputError):
                return InputError(cause.message, ".".join(filter(None, (*path, cause.key))))
            if isinstance(cause, Exception):
                return InputError(str(cause), ".".join(path))
    return InputError(_sentence(found), ".".join(path))


def _trace(error: ErrorDetails, node: Any) -> tuple[list[str], list[str]]:
    """The error's keys without the names of union arms, and the keys before the first such name."""
    path: list[str] = []
    union = None
    for part in error["loc"]:
        if isinstance(node, Mapping) and part in node:
            node = node[part]
        elif isinstance(node, list | tuple) and isinstance(part, int):
            node = node[part] if part < len(node) else {}
        elif isinstance(node, Mapping) and _FIELD.fullmatch(str(part)) and part != node.get("kind"):
            node = {}  # A key that was left to its default, or is missing.
        else:
            union = list(path) if union is None else union
            continue
        path.append(str(part))
    return path, path if union is None else union


def _sentence(errors: list[ErrorDetails]) -> str:
    first = errors[0]
    given = errors[0]["input"]
    if first["type"] == "missing":
        return "this key is required"
    expected = dict.fromkeys(filter(None, map(_expected, errors)))
    if not expected:
        return first["msg"][:1].lower() + first["msg"][1:]
    shown = "an empty value" if given is None else reprlib.repr(given)
    sentence = f"expected {', or '.join(expected)}, not {shown}."

    choices = " ".join(e["ctx"]["expected"] for e in errors if e["type"] == "literal_error")
    if isinstance(given, str):
        nearest = suggest(given, re.findall(r"'([^']*)'", choices))
        if nearest.startswith("Did you mean"):
            return f"{sentence} {nearest}"
        if re.fullmatch(r"\d+,\d+", given) and "a number" in expected:
            return f"{sentence} Write decimals with a point."
    elif "text" in expected and isinstance(given, int | float):
        return f"{sentence} Put it in quotes."
    return sentence


def _expected(error: ErrorDetails) -> str | None:
    for prefix, phrase in _EXPECTED.items():
        if error["type"].startswith(prefix):
            return phrase
    phrase = error["msg"].removeprefix("Input should be ")
    if phrase == error["msg"]:
        return None
    return f"a number {phrase}" if error["type"].startswith(("greater", "less")) else phrase
