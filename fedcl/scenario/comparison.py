"""Finds the keys in which two scenarios differ."""

import json
from collections.abc import Iterator
from typing import Any


def differences(own: dict[str, Any], other: dict[str, Any], whose: str) -> str:
    """The first keys in which two scenarios differ, in words. Empty if there are none."""
    found = list(_differences(own, other, ""))
    return "; ".join(
        f"{key[:80]} is {json.dumps(a)[:80]}, and {whose} has {json.dumps(b)[:80]}"
        for key, a, b in found[:3]
    )


def _differences(own: Any, other: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(own, dict) and isinstance(other, dict):
        alike = own.get("kind") == other.get("kind")
        for name in other | own if alike else ["kind"]:
            yield from _differences(own.get(name), other.get(name), f"{key}.{name}".lstrip("."))
    elif own != other:
        yield key, own, other
