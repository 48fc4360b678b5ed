"""What a report is made of, and its HTML."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from fedcl.report import bundle
from fedcl.report.charts import CONFIG, HALF, WHOLE, Spec
from fedcl.report.formatting import legible

if TYPE_CHECKING:
    from jinja2 import Template


@dataclass(frozen=True)
class Figure:
    name: str
    """Its anchor in the page, and its file's name when it is exported."""
    title: str
    caption: str
    spec: Spec
    wide: bool = False

    @property
    def json(self) -> str:
        frame = {
            "width": WHOLE if self.wide else HALF,
            "height": 240,
            "autosize": {"type": "fit-x", "contains": "padding"},
            "config": CONFIG,
        }
        return json.dumps(_drawable(frame | self.spec), separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class Link:
    text: str
    href: str


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str | Link]]
    columns: Sequence[str] = ()
    numeric: int = 0
    """How many columns, from the right, hold numbers."""
    caption: str = ""
    wide: bool = False


@dataclass(frozen=True)
class Listing:
    """Text that is folded away until it is asked for."""

    title: str
    text: str


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Figure | Table | Listing | None]


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    lead: str
    tiles: Sequence[Tile]
    sections: Sequence[Section]
    alerts: Sequence[str] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        return [b for section in self.sections for b in section.blocks if isinstance(b, Figure)]


def render(page: Page) -> str:
    sections = [_filled(section) for section in page.sections if any(section.blocks)]
    return _template().render(page=page, sections=sections, script=bundle.script())


def _filled(section: Section) -> Section:
    """A last chart that would stand alone in its row takes all of it."""
    *others, last = filter(None, section.blocks)
    halves = sum(not isinstance(block, Listing) and not block.wide for block in others)
    if isinstance(last, Figure) and halves % 2 == 0:
        last = replace(last, wide=True)
    return Section(section.title, [*others, last])


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fedcl.report", "template"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: legible(value) if type(value) is str else value,
    )
    for kind in (Figure, Table, Link):
        environment.tests[kind.__name__] = lambda value, kind=kind: isinstance(value, kind)
    return environment.get_template("page.html")


def _drawable(node: Any) -> Any:
    """Numbers to six digits, none that is not finite, and text that XML can hold."""
    if isinstance(node, str):
        return legible(node)
    if isinstance(node, float):
        return float(f"{node:.6g}") if node - node == 0 else None
    if isinstance(node, dict):
        return {key: _drawable(value) for key, value in node.items()}
    return [_drawable(value) for value in node] if isinstance(node, list | tuple) else node
