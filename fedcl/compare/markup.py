"""The table in Markdown and LaTeX, with users' text kept as text."""

import re
from collections.abc import Iterable

from fedcl.compare.display import labels, legend, sections
from fedcl.compare.rows import Comparison

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#@]|:(?=//|[\w+-]+:)|(?<=www)\.")
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        # After the `\\` that ends a row, a bracket or a star would be read as its argument.
        **{sign: f"{{{sign}}}" for sign in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def markdown(comparison: Comparison) -> str:
    columns = [*labels(comparison), *(c for section in sections(comparison) for c in section)]

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(_markdown, cells))} |"

    table = [
        line(column.title for column in columns),
        f"|{'|'.join('--:' if column.numeric else '---' for column in columns)}|",
        *map(line, zip(*(column.cells for column in columns), strict=True)),
    ]
    problems = [f"- {_markdown(problem)}" for problem in comparison.problems]
    blocks = [[f"# {_markdown(comparison.name)}"], table, legend(comparison), problems]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def latex(comparison: Comparison) -> str:
    """One `tabular` for each section, to `\\input` into a document that uses booktabs."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(_one_line(cell).translate(_LATEX) for cell in cells) + r" \\"

    comments = [comparison.name, "Needs the booktabs package.", *legend(comparison)]
    lines = [f"% {_one_line(text)}" for text in (*comments, *comparison.problems)]
    for section in sections(comparison):
        columns = [*labels(comparison), *section]
        alignment = "".join("r" if column.numeric else "l" for column in columns)
        lines += [
            "",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            line(column.title for column in columns),
            r"\midrule",
            *map(line, zip(*(column.cells for column in columns), strict=True)),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text)).translate(_HTML)


def _one_line(text: str) -> str:
    return _CONTROL.sub(" ", text)
