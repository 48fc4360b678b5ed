"""A private deployment that is killed ends as an unbroken one would."""

import random
import signal
from functools import partial

import pytest
from ruamel.yaml import YAML

import fedcl
from fedcl.server.rollback import roll_back
from fedcl.sites.transport import authority
from tests.server.interruptions import Watch
from tests.sites.clinics import EPSILON, ROUNDS, YEARS, clinic, doomed, lines
from tests.sites.processes import script
from tests.sites.rig import LONG_S, finish, free_port

pytestmark = pytest.mark.slow

NAMES = ("0", "1", "2")
METHODS = {
    "cumulative": {"learner": "cumulative"},
    "fed3r": {"strategy": "fed3r", "schedule": {"rounds_per_task": 1}},
    "client": {"privacy": {"unit": "client", "epsilon": EPSILON}},
}


def assert_whole(folder, method):
    """Every round has merged every site, and each was paid for once by everyone."""
    result = fedcl.load_run(folder / "out")
    rounds = len(YEARS) * (1 if method == "fed3r" else ROUNDS)
    assert result.summary["status"] == "finished"
    assert result.rounds["clients"].tolist() == [len(NAMES)] * rounds
    assert 0.99 * EPSILON < result.summary["privacy"]["epsilon"] <= EPSILON
    for name in NAMES:
        ledger = lines(folder / f"site-{name}" / "privacy.jsonl")
        scored = [entry["account"]["task"] for entry in ledger if entry["account"]["for_scores"]]
        assert len(ledger) - len(scored) == rounds
        assert sorted(scored) == ([] if method == "client" else list(map(str, YEARS)))
        sent = lines(folder / f"site-{name}" / "audit.jsonl")
        plain = {str(line["arrays"]) for line in sent if "weights" in str(line["arrays"])}
        assert len(plain) <= rounds


class PowerCut(BaseException):
    pass


def cut_after(round):
    def cut():
        raise PowerCut

    watch = Watch()
    watch.after = {round: cut}
    return watch


def join_all(federation, method, **sections):
    keys = METHODS[method] | sections
    scenarios = [fedcl.load_scenario(clinic(federation.folder, name, **keys)) for name in NAMES]
    sites = [federation.site(*pair) for pair in zip(scenarios, NAMES, strict=True)]
    return scenarios[0], [federation.join(site) for site in sites]


@pytest.mark.parametrize(("method", "secure"), [("cumulative", True), ("fed3r", False)])
def test_a_round_that_was_lost_with_the_server_is_merged_again(method, secure, federation):
    scenario, sites = join_all(federation, method, secure_aggregation=secure)
    with pytest.raises(PowerCut):
        federation.serve(scenario, cut_after(2)).result(LONG_S)
    finish(federation.serve(scenario), *sites)
    assert_whole(federation.folder, method)


def test_a_server_that_adds_the_noise_does_not_draw_it_twice(federation):
    scenario, sites = join_all(federation, "client")
    with pytest.raises(PowerCut):
        federation.serve(scenario, cut_after(len(YEARS) * ROUNDS)).result(LONG_S)
    drawn = (federation.out / "last-merge.safetensors").read_bytes()
    finish(federation.serve(scenario), *sites)
    assert_whole(federation.folder, "client")
    assert (federation.out / "last-merge.safetensors").read_bytes() == drawn


def test_a_site_that_restarts_within_a_secure_sum_costs_no_one_their_budget(federation):
    scenario, sites = join_all(federation, "fed3r", secure_aggregation=True)
    site, once = federation.sites[-1], [True]
    train = site._train

    def train_and_forget(*arguments):
        answer = train(*arguments)
        if once and once.pop():
            site._secure._sums = None  # The secrets of a sum do not survive a restart.
        return answer

    site._train = train_and_forget
    finish(federation.serve(scenario), *sites)
    assert not once
    assert_whole(federation.folder, "fed3r")


def test_an_extension_that_was_rolled_back_is_made_again_from_the_stored_uploads(federation):
    def play(years, **options):
        tasks = {"kind": "column", "count": years}
        scenario, sites = join_all(federation, "cumulative", learner="finetune", tasks=tasks)
        return finish(federation.serve(scenario, **options), *sites).weights()

    play(2)
    first = play(3, extend=True)
    roll_back(federation.out)
    again = play(3, extend=True)
    assert all(first[name].equal(again[name]) for name in first)
    assert_whole(federation.folder, "cumulative")


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_kills_at_seeded_moments_lose_no_round(method, secure, processes, tmp_path):
    authority.update(tmp_path / "certs", list(NAMES))
    link = ("--certs", tmp_path / "certs", "--address", f"127.0.0.1:{free_port()}")
    commands = {tmp_path / "out": ("serve", "0.yaml", "--out", tmp_path / "out")}
    for name in NAMES:
        values = clinic(tmp_path, name, **METHODS[method], secure_aggregation=secure)
        YAML(typ="safe").dump(values, tmp_path / f"{name}.yaml")
        state = tmp_path / f"site-{name}"
        commands[state] = ("join", f"{name}.yaml", "--client", name, "--state", state)
    draw = random.Random(f"{method} {secure}")
    victims = (tmp_path / "out", tmp_path / f"site-{draw.choice(NAMES)}")
    moments = {folder: [draw.randint(1, 25) for _ in range(2)] for folder in victims}

    def start(folder):
        how = partial(doomed, folder, moments[folder].pop()) if moments.get(folder) else script
        return processes.start("fedcl", *commands[folder], *link, how=how)

    parties, killed = {folder: start(folder) for folder in commands}, []

    def have_ended():
        for folder, party in parties.items():
            if not party.running and party.wait() == -signal.SIGKILL:
                killed.append(folder)
                parties[folder] = start(folder)
        return not any(party.running for party in parties.values())

    processes.until(have_ended)
    assert [party.wait() for party in parties.values()] == [0] * len(parties)
    assert set(killed) == set(victims)
    assert_whole(tmp_path, method)
