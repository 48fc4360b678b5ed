"""From a file's bytes to plain values, and the line on which each key stands."""

import re
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import ScannerError

from fedcl.core.errors import InputError
from fedcl.data.text import decode

MAX_BYTES = 4 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 32

_TOO_DEEP = f"it nests more than {MAX_DEPTH} deep, or an alias holds itself"
_BLANKS = re.compile(r"^\t+|(?<=[:,-])\t[ \t]*|(?<![ \t])[ \t]+(?=#|\r?$)", re.MULTILINE)
# What comes along with text that is copied from a web page or a chat.
_FENCE = re.compile(r"^```\w*[ \t]*(?=\r?$)", re.MULTILINE)
_NO_BREAK = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w-]+:[ \xa0]+)?", re.MULTILINE)
_CURLY = tuple("\u2018\u2019\u201a\u201c\u201d\u201e")
_PLAIN_TAG = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|timestamp|map|seq)")
_ADVICE = {
    "mapping values are not allowed": (
        "Check the indentation, and that a space follows the colon on the line before. Text that "
        "holds ': ' needs quotes."
    ),
    "escape": "Write a path with / or in single quotes.",
    "cannot start any token": "Put the value in quotes.",
    "while scanning an alias": "Text that starts with * needs quotes.",
    "undefined alias": "Text that starts with * needs quotes.",
    "could not find expected ':'": "Write `key: value`, with a space after the colon.",
}


class LocatedError(InputError):
    """An `InputError` that also says where: a file and a line, a preset, or a `--set`."""

    def __init__(self, message: str, key: str = "", where: str = "") -> None:
        super().__init__(message, key)
        self.where = where

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.where, self.key, self.message)))


class _Constructor(SafeConstructor):
    """YAML 1.2 has no dates: `2024-01-31` is text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_text(path: Path) -> str:
    """A file's text, in whichever encoding an editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LocatedError(f"cannot read it: {error.strerror}", where=str(path)) from None
    if len(data) > MAX_BYTES:
        raise LocatedError(f"a scenario file holds at most {MAX_BYTES >> 20} MiB", where=str(path))
    try:
        return decode(data)[0]
    except UnicodeError:
        raise LocatedError("this is not a text file. Save it as UTF-8.", where=str(path)) from None


def parse(text: str, origin: str, *, numbered: bool = True) -> tuple[Any, dict[str, int]]:
    """The value that YAML text stands for, and the line of each dotted key."""
    document = _Document(origin, numbered)
    text = _NO_BREAK.sub(lambda start: start[0].replace("\xa0", " "), _FENCE.sub("", text))
    try:
        try:
            return document.load(text), document.lines
        except ScannerError:
            if "\t" not in text:
                raise
            return document.load(document.without_tabs(text)), document.lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        reason = ", ".join(filter(None, (error.context, error.problem)))
        if numbered and error.context_mark and error.context_mark.line != mark.line:
            reason = f"{error.context} from line {error.context_mark.line + 1}, {error.problem}"
        advice = next((f". {text}" for sign, text in _ADVICE.items() if sign in reason), "")
        raise document.mistake(f"not valid YAML: {reason}{advice}", mark.line + 1) from None
    except ReaderError as error:
        message = f"not valid YAML: it holds the control character U+{error.character:04X}"
        raise document.mistake(message, text.count("\n", 0, error.position) + 1) from None
    except RecursionError:
        raise document.mistake(_TOO_DEEP) from None
    except InputError:
        raise
    # ruamel lets built-in errors through for `!!int x`, `!!bool x` and an unknown %YAML version.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise document.mistake(f"not valid YAML: {reason}") from None


class _Document:
    """Loads one YAML text, notes the line of each key, and refuses what is too large or deep."""

    def __init__(self, origin: str, numbered: bool) -> None:
        self.origin = origin
        self.numbered = numbered
        self.lines: dict[str, int] = {}
        self._sizes: dict[int, tuple[int, int]] = {}

    def mistake(self, message: str, line: int = 0, key: str = "") -> LocatedError:
        where = f"{self.origin}:{line}" if line and self.numbered else self.origin
        return LocatedError(message, key, where)

    def load(self, text: str) -> Any:
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            if root is None:
                return None
            self._survey(root, "", 0)
            return yaml.constructor.construct_document(root)

    def without_tabs(self, text: str) -> str:
        """Tabs as spaces. Mixed with spaces in the indentation, they have no one meaning."""
        first = ""
        for number, line in enumerate(text.split("\n"), 1):
            if indent := re.match(r"[ \t]+(?=[^\s#])", line):
                first = first or line[0]
                if indent[0].strip(first):
                    raise self.mistake("the indentation mixes tabs and spaces. Use spaces.", number)
        return _BLANKS.sub(lambda blanks: blanks[0].replace("\t", "    "), text)

    def _survey(self, node: Node, key: str, depth: int) -> tuple[int, int]:
        """Note lines, and return the node's size and height as if its aliases were written out."""
        line = node.start_mark.line + 1
        if not _PLAIN_TAG.fullmatch(str(node.tag)):
            tag = str(node.tag).replace("tag:yaml.org,2002:", "!!")
            message = f"not valid YAML here: the tag {tag}. If it is text, put it in quotes."
            raise self.mistake(message, line, key)
        if isinstance(node, ScalarNode):
            self._read_scalar(node, key)
            return 1, 0
        if id(node) not in self._sizes and depth < MAX_DEPTH:
            size = 1
            height = 0
            for name, start, child in self._children(node, key):
                self.lines[name] = start
                child_size, child_height = self._survey(child, name, depth + 1)
                size = size + child_size
                height = max(height, child_height)
            self._sizes[id(node)] = size, height + 1
        size, height = self._sizes.get(id(node), (1, 1))
        if depth + height > MAX_DEPTH:
            raise self.mistake(_TOO_DEEP, line)
        if size > MAX_VALUES:
            raise self.mistake(f"with its aliases it has over {MAX_VALUES:,} values", line, key)
        return size, height

    def _children(self, node: Node, key: str) -> list[tuple[str, int, Node]]:
        prefix = f"{key}." if key else ""
        if not isinstance(node, MappingNode):
            return [(f"{prefix}{i}", n.start_mark.line + 1, n) for i, n in enumerate(node.value)]
        children: dict[str, tuple[str, int, Node]] = {}
        for name, child in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, ScalarNode):
                raise self.mistake("a key must be a word, not a list or a mapping", line, key)
            self._read_scalar(name, key)
            if node.flow_style and isinstance(child, ScalarNode) and not child.value:
                self._check_lone_word(name, key)
            if name.value in children:
                dotted, first, _ = children[name.value]
                raise self.mistake(f"given twice, first on line {first}", line, dotted)
            children[name.value] = (prefix + name.value, line, child)
        return list(children.values())

    def _read_scalar(self, node: ScalarNode, key: str) -> None:
        # JSON writes an emoji as two escapes. One alone is no character, and cannot be printed.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if not node.style and node.value.startswith(_CURLY):
            message = f"{node.value} is in curly quotes. Type straight ones (\" or ')."
            raise self.mistake(message, node.start_mark.line + 1, key)

    def _check_lone_word(self, name: ScalarNode, key: str) -> None:
        """Between braces, YAML reads `lr:0.1`, and the 5 of `lr: 0,5`, as keys without values."""
        line = name.start_mark.line + 1
        if re.fullmatch(r"\w+[:=].+", name.value):
            raise self.mistake(f"write '{name.value}' as `key: value`, with a space", line, key)
        if name.value.isdigit():
            message = f"a comma splits a number before {name.value}. Write decimals with a point."
            raise self.mistake(message, line, key)
