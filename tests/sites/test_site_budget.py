"""A private site keeps its own budget, whatever a server says, and pays for nothing twice."""

import random
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant

import fedcl
from fedcl.data import Streams
from fedcl.sites.client.site import open_site
from tests.sites.clinics import BATCH, EPSILON, ROUNDS, ROWS, YEARS, LoneSite, clinic, lines

METHODS = {
    "fedavg": {},
    "cumulative": {"learner": "cumulative"},
    "fed3r": {"strategy": "fed3r"},
    "orders by client": {"tasks": {"kind": "column", "order": "per-client"}},
}


def epsilon_of(noise, rate, steps):
    accountant = PRVAccountant()
    accountant.history = [(noise, rate, steps)]
    with np.errstate(all="ignore"):
        return accountant.get_epsilon(1e-5, eps_error=0.004)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_no_sequence_of_messages_gets_more_than_the_budget_out_of_a_site(
    method, seed, tmp_path, monkeypatch
):
    """Releases are counted from outside: by their bytes, and by the rows that were fetched."""
    fetched, fetch = set(), Streams.fetch

    def watched(streams, rows, *rest):
        fetched.update((rows.flatten() // ROWS).tolist())  # The table is in the order of its years.
        return fetch(streams, rows, *rest)

    monkeypatch.setattr(Streams, "fetch", watched)
    north, draw = LoneSite(tmp_path, **METHODS[method]), random.Random(seed)
    seen, releases, refused = set(), Counter(), 0
    north.greet()
    for _ in range(60):
        move = draw.random()
        if move < 0.1:
            north.restart()
        if move < 0.25:
            north.greet([*"abcd"[: draw.randrange(5)], "north", "south"])
        fetched.clear()
        upload = north.train(
            round=draw.randint(1, 8),
            position=draw.randrange(len(YEARS)),
            start=draw.choice([None, None, *north.site.folder.serials()[-2:]]),
            bias=draw.choice([0.0, 1.0]),
        )
        refused += not upload
        if upload and upload not in seen:
            seen.add(upload)
            releases.update(fetched)

    ledger = lines(north.state / "privacy.jsonl")
    (noise,) = {line["account"]["noise_multiplier"] for line in ledger}
    rate, steps = (1, 1) if method == "fed3r" else (BATCH / ROWS, ROWS // BATCH)
    spent = epsilon_of(noise, rate, steps * max(releases.values()))
    assert 0.95 * EPSILON < spent <= EPSILON
    assert refused, "the budget was never reached"


@pytest.mark.parametrize("method", ["fedavg", "fed3r"])
def test_a_job_that_comes_again_after_a_restart_gets_the_same_bytes_for_free(method, tmp_path):
    north = LoneSite(tmp_path, **METHODS[method])
    north.greet()
    first = north.train(round=1)
    north.restart()
    north.greet(["east", "north", "south"])
    assert first
    assert north.train(round=1) == first
    assert len(lines(north.state / "privacy.jsonl")) == 1
    assert "stored upload again" in north.notes[-1]


def test_a_site_tells_its_operator_what_it_has_spent(tmp_path):
    north = LoneSite(tmp_path)
    north.greet()
    assert f"spent epsilon 0 of its {EPSILON}" in north.notes[-1]
    north.train(round=1)
    account = lines(north.state / "privacy.jsonl")[0]["account"]
    spent = epsilon_of(account["noise_multiplier"], BATCH / ROWS, ROWS // BATCH)
    assert f"spent epsilon {spent:.3g} of its {EPSILON}" in north.notes[-1]


@pytest.mark.parametrize("harm", ["deleted", "emptied", "put back", "deleted with the count"])
def test_states_without_their_whole_ledger_are_refused(harm, tmp_path):
    north = LoneSite(tmp_path)
    ledger = north.state / "privacy.jsonl"
    north.greet()
    north.train(round=1)
    older = shutil.copy(ledger, tmp_path / "ledger")
    for round in range(2, ROUNDS + 1):
        north.train(round)
    ledger.unlink()
    if harm == "emptied":
        ledger.touch()
    if harm == "put back":
        shutil.copy(older, ledger)
    if harm == "deleted with the count":
        owner = (north.state / "site.json").read_text()
        owner = owner.replace("payments", "unknown").replace('"format": 2', '"format": 1')
        (north.state / "site.json").write_text(owner)
    north.restart()
    assert north.greet().header.kind == "refusal"
    assert "does not know what it has spent" in str(north.site.fault)


def test_the_folder_of_a_private_run_is_not_used_without_privacy(tmp_path):
    north = LoneSite(tmp_path)
    north.greet()
    north.train(round=1)
    north.scenario = fedcl.load_scenario({"data": "digits", "clients": {"count": 3}})
    north.site = open_site(north.scenario, "0", north.state, north.site.data.device, str)
    with pytest.raises(fedcl.InputError, match="state folder of a private run"):
        _ = north.site.budget


def test_a_site_that_knows_rows_by_their_ids_keeps_its_way_of_reading_them(tmp_path):
    values = clinic(tmp_path, "north")["data"]
    pd.read_csv(values["path"]).rename_axis("visit").to_csv(tmp_path / "ids.csv")
    values |= {"path": str(tmp_path / "ids.csv"), "public": values["public"] | {"id": "visit"}}
    north = LoneSite(tmp_path, data=values)
    north.greet()
    north.train(round=1)
    north.scenario = fedcl.load_scenario(north.scenario, overrides={"data.match_case": False})
    with pytest.raises(fedcl.InputError, match="would read those names in another way"):
        north.restart()
