"""A run's summary as a piece of HTML, for a notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment

from fedcl.results import captions

_PAGE = """\
{% macro table(title, figures) %}
<table><thead><tr><th>{{ title }}</th><th>{{ summary.score }}</th></tr></thead><tbody>
{% for name, value in figures.items() %}
<tr><td>{{ name }}</td><td>{{ "%.4f" % value if value is number else "n/a" }}</td></tr>
{% endfor %}
</tbody></table>
{% endmacro %}
<div class="tex2jax_ignore mathjax_ignore">
<p><strong>{{ summary.name }}</strong>: {{ summary.status }} after round {{ summary.rounds }}</p>
{% if summary.error %}<p>{{ summary.error }}</p>{% endif %}
{% if basis %}<p>Scored: {{ basis }}</p>{% endif %}
{% for caveat in caveats %}
<p><strong>{{ caveat }}</strong></p>
{% endfor %}
{{ table("metric", metrics) }}
{% if summary.tasks %}{{ table("task", summary.tasks) }}{% endif %}
<p><code>{{ path }}</code></p>
</div>
"""


def summary_html(path: Path, summary: Mapping[str, Any]) -> str:
    template = Environment(autoescape=True, trim_blocks=True).from_string(_PAGE)
    scored = "scored" in summary  # `load_run` asks a summary for nothing but its metrics
    return template.render(
        path=path,
        summary=summary,
        metrics={name: summary["metrics"][name] for name in captions.metric_order(summary)},
        basis=captions.basis(summary) if scored else None,
        caveats=captions.caveats(summary) if scored else [],
    )
