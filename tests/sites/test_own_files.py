"""Sites that each hold only their own file, against a simulation on all of the rows."""

import csv
import json

import numpy as np
import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError, RunError
from fedcl.scenario import dump_scenario
from fedcl.sites.transport import authority
from tests.server.interruptions import Crash, Watch, crash
from tests.sites.rig import LONG_S, assert_same_run, finish, in_round, tamper
from tests.sites.test_flower import Nodes

LABELS = {"north": ["leak", "ok"], "St. Mary": ["ok", "wear"], "east": ["wear", "leak"]}
"""No site has every label or every pump, and each has its own scale. Month 3 brings a label."""
FIRST = ["north", "St. Mary"]
COLUMNS = ["site", "month", "pump", "flow", "fault"]


def rows(site, months):
    place = list(LABELS).index(site)
    for month in months:
        draw = np.random.default_rng([place, month])
        for n in range(20 + 10 * place):
            flow = round(10 * place + n % 2 + draw.normal(), 3)
            label = "rust" if month == 3 and n < 8 else LABELS[site][n % 2]
            yield site, f"2026-0{month}", "ABCD"[place + n % 3 // 2], flow, label


def scenario(path, names=(), months=(1, 2), count=2, columns=COLUMNS, **more):
    """Writes the rows of `names` to `path`. The server's file is never written."""
    if names:
        with path.open("w", newline="") as file:
            every = [row for name in names for row in rows(name, months)]
            csv.writer(file).writerows([columns, *every])
    data = {"kind": "files", "path": str(path), "label": "fault", "client": "site", "task": "month"}
    return fedcl.load_scenario(
        {
            "data": data | {"categorical": "pump"},
            "clients": {"count": count} if count else {},
            "method": "fedcurv",
            "model": {"kind": "mlp", "hidden": [8]},
            "training": {"lr": 0.1, "dtype": "float64", "momentum": 0.5, "optimizer_state": "run"},
            "schedule": {"rounds_per_task": 2},
            "evaluation": {"also": ["local"]},
        }
        | more
    )


@pytest.fixture
def join(federation):
    authority.update(federation.certs, list(LABELS))

    def one(name, change=lambda asked, answer: answer, **options):
        own = scenario(federation.folder / f"{name}.csv", [name], **options)
        return federation.join(tamper(federation.site(own, name), change))

    return one


def assert_pooled(folder, names):
    assert_same_run(folder / "local", folder / "out", [folder / f"site-{name}" for name in names])
    pooled = (folder / "local" / "data.json").read_text()
    for party in ("out", *(f"site-{name}" for name in names)):
        own, expected = json.loads((folder / party / "data.json").read_text()), json.loads(pooled)
        for key in ("labels", "columns", "scaling", "model"):
            assert own[key] == expected[key]


def test_sites_give_the_pooled_run_through_a_crash_of_the_server(
    federation, join, tmp_path, capsys
):
    server = scenario(tmp_path / "absent.csv", checkpoint={"every": 1})
    late = []
    sites = [join("north", in_round(4, lambda: late.append(join("east").exception(LONG_S))))]
    sites.append(join("St. Mary"))
    assert isinstance(federation.serve(server, Watch({3: crash})).exception(LONG_S), Crash)
    finish(federation.serve(server), *sites)
    assert "began without client 'east'" in str(late[0])
    assert federation.log.said("joins with the next period")
    fedcl.run(scenario(tmp_path / "all.csv", FIRST), tmp_path / "local", device="cpu")
    assert_pooled(tmp_path, FIRST)

    def predicted(folder, *more):
        file = tmp_path / "north.csv"
        assert main(["predict", str(tmp_path / folder), str(file), "--probabilities", *more]) == 0
        # The last column is the version, which follows even the last bits of the weights.
        return [line.rpartition(",")[0] for line in capsys.readouterr().out.splitlines()]

    expected = predicted("local", "--client", "north")
    assert predicted("site-north") == expected and len(expected) == 1 + 2 * 20


@pytest.mark.slow
@pytest.mark.parametrize("names", [FIRST, list(LABELS)], ids=["the same sites", "one more"])
def test_next_months_rows_extend_the_run(names, federation, join, tmp_path):
    absent, pooled = tmp_path / "absent.csv", tmp_path / "all.csv"
    finish(federation.serve(scenario(absent)), *[join(name, months=[1, 2]) for name in FIRST])
    fedcl.run(scenario(pooled, FIRST), tmp_path / "local", device="cpu")
    later = {"months": [1, 2, 3], "count": len(names)}
    for _ in range(2):  # the second time there is nothing to add
        server = federation.serve(scenario(absent, **later), extend=True)
        assert finish(server, *[join(name, **later) for name in names]).summary["rounds"] == 6
    fedcl.resume(tmp_path / "local", extend=scenario(pooled, names, **later), device="cpu")
    assert_pooled(tmp_path, names)


@pytest.mark.slow
def test_sites_can_have_the_client_as_an_input_of_a_model_for_tables(federation, join, tmp_path):
    def keys(file):
        roles = {"label": "fault", "client": "site", "task": "month"}
        inputs = {"features": ["flow", "site"], "categorical": ["site"]}
        data = {"kind": "files", "path": str(tmp_path / file), **roles, **inputs}
        return {"data": data, "model": {"kind": "tabular", "hidden": [8]}, "learner": "cumulative"}

    server = federation.serve(scenario(tmp_path / "absent.csv", **keys("absent.csv")))
    finish(server, *[join(name, **keys(f"{name}.csv")) for name in FIRST])
    pooled = scenario(tmp_path / "all.csv", FIRST, **keys("all.csv"))
    columns = fedcl.run(pooled, tmp_path / "local", device="cpu").model().columns
    assert sorted(columns) == ["flow", "site=St. Mary", "site=north"]
    assert_pooled(tmp_path, FIRST)


def test_what_the_sites_cannot_agree_on_is_named(federation, join, tmp_path):
    absent = tmp_path / "absent.csv"
    with pytest.raises(InputError, match="Say how many sites"):
        federation.serve(scenario(absent, count=None)).result(LONG_S)
    with pytest.raises(RunError, match=r"waited 0\.1 s for 2 more sites"):
        federation.serve(scenario(absent), wait_s=0.1).result(LONG_S)

    server = federation.serve(scenario(absent))
    with pytest.raises(InputError, match="seed is 1, and the server has 0"):
        join("east", seed=1).result(LONG_S)
    join("north"), join("St. Mary", columns=["site", "month", "pump", "rate", "fault"])
    with pytest.raises(
        InputError, match=r"'flow' is an input column at north and not at St\. Mary"
    ):
        server.result(LONG_S)


@pytest.mark.slow
def test_flowers_nodes_remember_the_agreement_between_messages(tmp_path):
    def written(name, names):
        (tmp_path / f"{name}.yaml").write_text(
            dump_scenario(scenario(tmp_path / f"{name}.csv", names))
        )
        return str(tmp_path / f"{name}.yaml")

    nodes = [
        {"client": name, "scenario": written(name, [name]), "state": str(tmp_path / f"site-{name}")}
        for name in FIRST
    ]
    Nodes(tmp_path, *nodes, scenario=written("absent", []), set="").play()
    fedcl.run(written("all", FIRST), tmp_path / "local", device="cpu")
    assert_pooled(tmp_path, FIRST)
