"""Privacy for all rows of a patient: the gradients, the budgets, and who sits out."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from opacus.accountants import PRVAccountant
from torch import nn

import fedcl
from fedcl.data.own.declared import blank_summary
from fedcl.privacy.randomness import SeededRandomness
from fedcl.scenario.resolved import load_streams
from fedcl.sites.periods import agree
from fedcl.sites.transport import authority
from fedcl.testing.federation import Federation, difference
from fedcl.training import dp_sgd
from tests.privacy.patients import SITES, study, visits
from tests.sites.conftest import federation  # noqa: F401
from tests.sites.rig import finish

ONE_STEP = {"training.batch_size": "full", "schedule.rounds_per_task": 1, "tasks.per_client": 1}


def normed(input_shape, outputs):
    return nn.Sequential(nn.Linear(2, 5), nn.LayerNorm(5), nn.Linear(5, outputs))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "visits.csv"


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(SeededRandomness, "add_noise", lambda *_: None)


@pytest.fixture
def trained(monkeypatch):
    """For each step of each client, the set of the first inputs of its rows."""
    steps = []
    gradients = dp_sgd.DpSgd.gradients

    def watched(source, batch):
        real = zip(batch.x.unflatten(0, batch.share.shape), batch.share > 0, strict=True)
        steps.extend(set(x[is_real, 0].flatten().tolist()) for x, is_real in real)
        return gradients(source, batch)

    monkeypatch.setattr(dp_sgd.DpSgd, "gradients", watched)
    return steps


def by_opacus(*history):
    accountant = PRVAccountant()
    accountant.history = list(history)
    with np.errstate(all="ignore"):
        return accountant.get_epsilon(1e-5, eps_error=0.004) - 0.008  # its bound less its error


def test_a_scenario_that_names_a_group_protects_it_in_all_tasks(file, tmp_path):
    privacy = fedcl.run(study(file, visits()), tmp_path / "run").summary["privacy"]
    assert (privacy["unit"], privacy["sampling_rate"], privacy["steps"]) == ("group", 10 / 20, 8)
    parts = [privacy, *privacy["beside"]]
    history = [(part["noise_multiplier"], part["sampling_rate"], part["steps"]) for part in parts]
    assert 2.95 < by_opacus(*history) < privacy["epsilon"] <= 3


@pytest.mark.parametrize("chunk_bytes", [1 << 26, 20_000, 1])
@pytest.mark.parametrize("model", [{"kind": "mlp", "hidden": [5]}, f"{__name__}:normed"])
def test_a_step_clips_each_groups_mean_gradient(file, model, chunk_bytes, no_noise, monkeypatch):
    monkeypatch.setitem(dp_sgd.CHUNK_BYTES, "cpu", chunk_bytes)
    run = Federation(study(file, visits(), ONE_STEP, {"model": model, "privacy.clip": 0.7}))
    module = run.resolved.layout.copy().module
    module.load_state_dict(run.resolved.layout.initial())
    streams = run.streams.to(torch.device("cpu"), torch.float64)
    expected = nn.utils.parameters_to_vector(module.parameters()).detach()
    norms = []
    for client in range(3):
        rows = streams.rows(client, 0, "train")
        for group in np.unique(streams.groups[rows]):
            members = rows[streams.groups[rows] == group]
            x, y = streams.fetch(members, 0 * members)
            parts = torch.autograd.grad(
                nn.functional.cross_entropy(module(x), y), module.parameters()
            )
            gradient = nn.utils.parameters_to_vector(parts)
            norms.append(float(gradient.norm()))
            expected -= 0.5 * gradient * min(1, 0.7 / norms[-1]) / (20 * 3)
    assert min(norms) < 0.7 < max(norms)
    found = nn.utils.parameters_to_vector(
        run.play().weights[n] for n, _ in module.named_parameters()
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("chunk_bytes", [1 << 26, 1])
def test_a_group_with_an_infinite_gradient_adds_nothing(file, chunk_bytes, no_noise, monkeypatch):
    monkeypatch.setitem(dp_sgd.CHUNK_BYTES, "cpu", chunk_bytes)
    rows = visits()
    keys = ONE_STEP | {"data.test_path": str(file.with_name("test.csv"))}
    visits(patients=1).assign(patient="other").to_csv(keys["data.test_path"], index=False)
    expected = Federation(study(file, rows[rows.patient != "east-3"], keys)).play().weights
    gradients = dp_sgd.DpSgd.gradients
    rows.loc[rows.index[rows.patient == "east-3"][1], "pulse"] = 1e6

    def overflowing(source, batch):
        batch.x[batch.x > 1000] = torch.inf
        return gradients(source, batch)

    monkeypatch.setattr(dp_sgd.DpSgd, "gradients", overflowing)
    torch.testing.assert_close(Federation(study(file, rows, keys)).play().weights, expected)


def test_groups_are_drawn_whole_at_the_stated_rate_and_cut_to_their_limit(file, trained):
    rows = visits(patients=200)
    rows["pulse"] = np.arange(len(rows))
    keys = {"data.public.groups": 100, "privacy.rows_per_group": 4, "training.steps": 20}
    run = Federation(study(file, rows, keys, {"tasks.per_client": 1})).play()
    patients = rows.patient.to_numpy()
    sizes = Counter(rows.patient[rows.year == 2025])
    drawn = 0
    for step in trained:
        numbers = np.rint(np.array(list(step)) * 120 / 12**0.5 + 100).astype(int)
        taken = Counter(patients[numbers])
        assert all(count == min(sizes[patient], 4) for patient, count in taken.items())
        drawn += len(taken)
    groups = np.unique(run.streams.groups[run.streams.shares(0, "train").rows])
    assert drawn == pytest.approx(0.1 * 40 * len(groups), rel=0.08)


def test_without_a_column_of_clients_each_group_has_one_client(file):
    keys = {"data.client": None, "data.public": None, "data.ignore": ["site"]}
    streams = Federation(study(file, visits(), keys)).streams
    held = [
        {*streams.groups[np.concatenate([streams.rows(c, p, "train") for p in (0, 1)])]}
        for c in range(3)
    ]
    assert all(held)
    assert sum(map(len, held)) == len(set.union(*held))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "cumulative", "lwf", "fed3r", "mean-replay"])
def test_it_resumes_and_is_the_same_in_a_cohort(file, method):
    scenario = study(file, visits(), {"method": method, "privacy.tasks_per_group": 1})
    run = Federation(scenario)
    saved = run.play(1).save()
    assert difference(run.play(), Federation(scenario, saved=saved).play())[0] == 0
    assert difference(run, Federation(scenario, 1).play())[0] < 1e-8


def test_a_closed_form_head_counts_each_group_as_one_row(file, no_noise):
    rows = visits()
    keys = ONE_STEP | {"method": "fed3r", "data.test_path": str(file.with_name("test.csv"))}
    visits(patients=1).assign(patient="other").to_csv(keys["data.test_path"], index=False)
    once = Federation(study(file, rows, keys)).play().weights
    repeated = pd.concat([rows, *[rows[rows.patient == "east-3"]] * 9])
    torch.testing.assert_close(Federation(study(file, repeated, keys)).play().weights, once)


@pytest.mark.slow
def test_a_further_year_keeps_the_noise_and_trains_only_new_patients(file, tmp_path, trained):
    rows = visits(years=(2025, 2026, 2027))
    is_new = (rows.year == 2027) & (rows.index % 2 == 0)
    rows.loc[is_new, "patient"] += "b"
    rows["pulse"] = np.where(is_new, 160, 40)
    first = fedcl.run(study(file, rows), tmp_path / "run").summary["privacy"]
    trained.clear()
    longer = study(file, rows, {"data.public.tasks": [2025, 2026, 2027]})
    later = fedcl.resume(tmp_path / "run", extend=longer).summary["privacy"]
    assert (later["noise_multiplier"], later["epsilon"]) == (first["noise_multiplier"], 3)
    assert [value > 0 for value in set.union(*trained)] == [True]


@pytest.mark.parametrize("keys", [{"schedule.rounds_per_task": 6}, {"training.batch_size": "full"}])
def test_an_extension_cannot_change_what_a_task_costs(file, tmp_path, keys):
    quick = {"privacy.accountant": "rdp", "training.batch_size": 19}
    fedcl.run(study(file, visits(years=(2025, 2026, 2027)), quick), tmp_path / "run")
    longer = study(file, None, quick, keys, {"data.public.tasks": [2025, 2026, 2027]})
    with pytest.raises(fedcl.InputError, match="would change what a task costs"):
        fedcl.resume(tmp_path / "run", extend=longer)


@pytest.mark.slow
def test_a_simulation_keeps_its_first_count_of_groups(file, tmp_path):
    undeclared = {"data.public": None}
    first = fedcl.run(study(file, visits(), undeclared), tmp_path / "run").summary["privacy"]
    rows = pd.concat([visits(), visits(years=[2027, 2028], patients=40)])
    for last in (2027, 2028):
        later = fedcl.resume(
            tmp_path / "run", extend=study(file, rows[rows.year <= last], undeclared)
        )
        kept = ("noise_multiplier", "sampling_rate", "tasks_per_group")
        assert [later.summary["privacy"][key] for key in kept] == [first[key] for key in kept]


def test_a_groups_name_is_the_same_in_any_letter_case(file):
    rows = visits()
    usual = load_streams(study(file, rows)).groups
    rows["patient"] = rows.patient.where(rows.year == 2025, rows.patient.str.upper())
    for keys in ({}, {"data.match_case": False}):
        assert (load_streams(study(file, rows, keys)).groups == usual).all()


def series(patients, hours=30):
    """Hourly readings. Patient `odd` has hundreds, a minute apart and some at one time."""
    rows = pd.DataFrame(
        {"patient": patient, "minute": minute, "site": site}
        for site in SITES
        for patient in patients
        for minute in ([*range(300), *[5] * 300] if patient == "odd" else range(0, 60 * hours, 60))
    )
    when = pd.Timestamp("2025-03-01") + pd.to_timedelta(rows.minute, "min")
    return rows.assign(when=when, year=2025, age=50, pulse=100 + rows.minute % 7)


WINDOWS = {"data.target": "pulse", "data.time": "when", "data.window": 3, "data.horizon": 1}
WINDOWS |= {"data.public.labels": [], "data.public.tasks": [2025]}


@pytest.mark.parametrize(("patients", "windows"), [("ab", [27, 27]), (["a", "odd"], [27, 597])])
def test_no_group_changes_anothers_windows_at_a_real_site(file, patients, windows):
    scenario = study(file, series(patients), WINDOWS)
    agreement = agree(scenario, {"east": blank_summary("east").model_dump(mode="json")}, None)
    streams = load_streams(scenario, agreement.agreement, "east")
    assert sorted(Counter(streams.groups[streams.rows(0, 0, "train")]).values()) == windows


def test_a_forecast_is_private_for_groups_and_refused_for_rows(file, tmp_path):
    scenario = study(file, series("abcde"), WINDOWS)
    assert fedcl.run(scenario, tmp_path / "run").summary["score"] == "rmse"
    with pytest.raises(fedcl.InputError, match="use the unit 'group'"):
        Federation(study(file, None, WINDOWS, {"privacy.unit": "example"}))


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"data.group": None, "privacy.unit": "group"}, "data.group"),
        ({"data.public.groups": None}, "data.public.groups"),
        ({"clients.partition": "dirichlet"}, "clients.partition"),
        ({"learner": "replay"}, "learner"),
        ({"learner": "joint"}, "learner"),
        ({"privacy.unit": "example", "privacy.tasks_per_group": 2}, "privacy.tasks_per_group"),
    ],
)
def test_what_it_cannot_cover_is_refused(file, keys, key):
    with pytest.raises(fedcl.InputError) as refusal:
        Federation(study(file, visits(), keys))
    assert refusal.value.key == key


def returning(years):
    """The pulse is the patient's number. 0 to 9 come every year, 10 to 19 every third, and each
    year has ten of its own."""
    rows = pd.DataFrame(
        {"year": year, "patient": patient, "pulse": patient, "age": visit, "label": "calm"}
        for year in years
        for patient in [*range(20 if year % 3 == 0 else 10), *range(10 * year, 10 * year + 10)]
        for visit in range(2)
    )
    return rows.assign(site="north")


def deploy(federation, run, years, extend, **keys):  # noqa: F811
    """One period of a run whose only site is `north`."""
    settings = {"clients.count": 1, "training.batch_size": "full", "data.public.tasks": years}
    scenario = study(federation.folder / "north.csv", returning(years), settings, keys)
    federation.out = federation.folder / run
    site = federation.site(scenario, "north", federation.folder / f"{run}-site")
    joined = federation.join(site)
    keys.pop("privacy.lifetime", None)
    server = study(federation.folder / "nowhere.csv", None, settings, keys)
    return finish(federation.serve(server, extend=extend), joined).summary["privacy"]


def steps_by_patient(trained):
    return Counter(round(value * 120 / 12**0.5 + 100) for step in trained for value in step)


@pytest.mark.slow
def test_in_twelve_years_no_patient_passes_the_cap(federation, trained):  # noqa: F811
    """The patients are counted from the rows that reach the steps, and not from a ledger."""
    authority.update(federation.certs, ["north"])
    years = list(range(2014, 2026))
    for known in range(1, 13):
        privacy = deploy(
            federation, "run", years[:known], known > 1, **{"privacy.tasks_per_group": 3}
        )
    steps = steps_by_patient(trained)
    assert len(trained) == 12 * 2
    assert {steps[patient] for patient in range(20)} == {3 * 2}
    assert {steps[10 * year] for year in years} == {2}
    assert 2.8 < by_opacus((privacy["noise_multiplier"], 1, max(steps.values()))) <= 3
    assert privacy["epsilon"] == 3


@pytest.mark.slow
def test_a_sites_own_cap_holds_over_runs(federation, trained, tmp_path):  # noqa: F811
    authority.update(federation.certs, ["north"])
    lifetime = {"privacy.lifetime": {"epsilon": 6, "ledger": str(tmp_path / "life.jsonl")}}
    for year in range(2014, 2026):
        noise = deploy(federation, f"run-{year}", [year], False, **lifetime)["noise_multiplier"]
    steps = steps_by_patient(trained)
    assert steps[10 * 2025] == 2
    assert 2 < steps[0] == max(steps.values())
    assert by_opacus((noise, 1, steps[0])) <= 6 < by_opacus((noise, 1, steps[0] + 4))


def test_a_site_without_its_ledger_of_groups_is_refused(federation):  # noqa: F811
    authority.update(federation.certs, ["north"])
    deploy(federation, "run", [2025], False)
    (federation.folder / "run-site" / "groups.jsonl").unlink()
    site = federation.sites[0]
    with pytest.raises(fedcl.InputError, match="does not know what each group has spent"):
        site.budget.admissions(site.resolved.privacy, print)
