"""Run folders written by hand, so that what their figures must show is known on paper."""

import json
from html.parser import HTMLParser

from fedcl.results import FORMAT, RunFolder, summarise
from fedcl.scenario import dump_scenario, load_scenario

HOSTILE = (
    '</script><img id="planted" src=x onerror="console.error(1)">',
    "=SUM(A1)",
    "{{ 7 * 7 }} &amp; '\"",
    "constructor",
)


def write_run(path, evaluations, messages=(), rounds=(), settings=(), score="accuracy", **extra):
    """`evaluations` are (round, client, stage, position, task, score), all at boundaries."""
    scenario = load_scenario("quickstart", overrides=settings)
    with RunFolder(path).claim(scenario=dump_scenario(scenario)) as folder:
        scored = [(*e[:3], 1, *e[3:5], "global", "test", e[5], 4) for e in evaluations]
        folder.append("evaluations", scored)
        folder.append("messages", messages)
        folder.append("rounds", rounds)
        summary = summarise(folder, score, "global", wall_s=1.5)
        head = {"format": FORMAT, "name": "paper", "status": "finished", "error": None}
        tail = {"parameters": 7, "notes": [], "environment": {"device": "cpu"}}
        folder.write_json("summary.json", head | summary | tail | extra)
    return path


def a_round(number, clock, score=None):
    return number, 2, 100, 300, 0.1, clock, 1 / number, score, 0, 0, "merged"


def job(number, client, start, end, outcome="merged", part="weights"):
    down = number, client, "down", part, 150, start, start + 0.25, 0, outcome
    up = number, client, "up", part, 50, end - 0.25, end, 0, outcome
    return [down] if outcome == "dropped" else [down, up]


def two_clients(path, clients=("a", "b"), tasks=("x", "y"), part="weights", **extra):
    """The first client is slow. The second is dropped once, and answers twice in round 2."""
    (a, b), (x, y) = clients, tasks
    evaluations = [
        (0, a, 0, 1, x, 0.1),
        (0, a, 0, 2, y, 0.1),
        (0, b, 0, 1, x, 0.3),
        (0, b, 0, 2, y, 0.1),
        (1, a, 1, 1, x, 0.8),
        (1, a, 1, 2, y, 0.2),
        (1, b, 1, 1, x, 1.0),
        (1, b, 1, 2, y, 0.4),
        (2, a, 2, 1, x, 0.4),
        (2, a, 2, 2, y, 0.6),
        (2, b, 2, 1, x, 0.8),
        (2, b, 2, 2, y, 1.0),
    ]
    messages = [
        *job(1, a, 0, 4, part=part),
        *job(1, b, 0, 1, "dropped", part),
        *job(2, b, 4, 5, part=part),
        *job(2, b, 5, 6, part=part),
        *job(2, a, 4, 8, "late", part),
    ]
    return write_run(path, evaluations, messages, [a_round(1, 4, 0.9), a_round(2, 8, 0.7)], **extra)


def hostile(path):
    """Every kind of name that a user can choose is markup, a formula or a template."""
    html, formula, template, builtin = HOSTILE
    method = {"kind": html, "stores": formula, "reveals": template, "rehearses": True}
    extra = {"name": html, "notes": [html, "\x00\ud800"], "methods": [method]}
    two_clients(path, (html, builtin), (formula, html), html, **extra)
    folder = RunFolder(path)
    folder.write_table(
        "holdings.csv",
        ("client", "position", "task", "label", "rows"),
        [(html, 1, formula, template, 3), (html, 2, html, builtin, 1), (builtin, 1, html, html, 5)],
    )
    columns = ("task", "source_task", "attention")
    folder.write_table("attention.csv", columns, [(html, formula, 0.5), (formula, html, -0.25)])
    return path


def crowd(path, clients, rounds):
    """Everyone works in every round, and is scored at the end."""
    names = [f"site {number}" for number in range(clients)]
    evaluations = [(rounds, name, 1, 1, "0", n / clients) for n, name in enumerate(names)]
    messages = (
        row
        for r in range(rounds)
        for n, name in enumerate(names)
        for row in job(r + 1, name, 9 * r, 9 * r + 1 + n % 8)
    )
    write_run(path, evaluations, messages, [a_round(r + 1, 9 * r + 9) for r in range(rounds)])
    held = [(name, 1, "0", n % 10, 1 + n % 50) for n, name in enumerate(names)]
    columns = ("client", "position", "task", "label", "rows")
    RunFolder(path).write_table("holdings.csv", columns, held)
    return path


class Report(HTMLParser):
    """A page as a browser would read it: its elements, its visible text and its charts."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.specs = [], [], {}
        self.feed(html if isinstance(html, str) else html.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, attributes := dict(attributes)))
        if "data-spec" in attributes:
            self.specs[attributes["id"]] = json.loads(attributes["data-spec"])

    def handle_data(self, text):
        if self.cdata_elem is None and text.strip():
            self.text.append(text.strip())

    def after(self, label):
        return self.text[self.text.index(label) + 1]

    def rows(self, chart, *fields, layer=0):
        spec = self.specs[chart]
        values = (spec if "data" in spec else spec["layer"][layer])["data"]["values"]
        return [tuple(row[field] for field in fields) for row in values]
