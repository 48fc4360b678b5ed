"""Secure aggregation among real sites."""

import pytest
import torch
from cryptography import x509

from fedcl import RunError
from fedcl.cli import main
from fedcl.privacy.secure.quantization import Contribution
from fedcl.privacy.secure.site import Release
from fedcl.sites.client.secure import CertifiedIdentity, UnmaskRecord
from fedcl.sites.protocol import Packet
from fedcl.sites.transport.credentials import Credentials, key_digest
from tests.sites.rig import LONG_S, finish, small, tamper


def secure(**overrides):
    return small(**{"method": "fedavg", "secure_aggregation": True} | overrides)


def test_real_sites_give_the_simulations_weights_ledger_and_scores(federation, matches_simulation):
    federation.run(secure())
    matches_simulation(secure())


def test_a_site_that_falls_silent_in_the_middle_of_a_sum_is_survived(federation):
    scenario = secure(clients__count=4, schedule={"rounds_per_task": 1, "quorum": 3})
    sites, due = [federation.site(scenario, client) for client in range(4)], [True]

    def lose_first_update(asked, answer):
        if "masked" in answer.parts and due:
            return Packet(answer.header) if due.pop() else answer
        return answer

    tamper(sites[2], lose_first_update)
    result = finish(federation.serve(scenario), *map(federation.join, sites))
    assert result.rounds["clients"].tolist() == [3, 4]


@pytest.mark.parametrize("lost", ["shares", "masked"])
def test_an_upload_whose_sum_was_never_unmasked_goes_into_the_next(federation, lost):
    scenario = secure(clients__count=4, method="fed3r", schedule={"rounds_per_task": 1})
    sites = [federation.site(scenario, client) for client in range(4)]
    due = [True]

    def lose_one_answer(asked, answer):
        if lost in answer.parts and due:
            due.pop()
            return Packet(answer.header)
        return answer

    tamper(sites[2], lose_one_answer)
    result = finish(federation.serve(scenario), *map(federation.join, sites))
    assert not due
    assert result.rounds["clients"].tolist() == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("cure", "merged"), [("start", 4), ("retire", 3)])
def test_a_site_that_is_away_stops_the_run_until_it_is_back_or_retired(federation, cure, merged):
    scenario = secure(clients__count=4, method="fed3r", schedule={"rounds_per_task": 1})
    sites = federation.join_all(scenario, [0, 1, 2])
    with pytest.raises(RunError, match=r"cannot end.*Start client 3, or use `fedcl retire`"):
        federation.serve(scenario, wait_s=5).result(LONG_S)
    if cure == "retire":
        assert main(["retire", str(federation.out), "3"]) == 0
    else:
        sites += federation.join_all(scenario, [3])
    rounds = finish(federation.serve(scenario), *sites).rounds
    assert rounds["clients"][rounds["clients"] > 0].tolist() == [merged, merged]


def test_a_site_stays_out_of_a_sum_with_a_key_that_it_has_not_pinned(federation):
    def identity(client):
        return CertifiedIdentity(Credentials.of_client(federation.certs, client), str)

    proof, checker = identity("1").prove(b"keys"), identity("0")
    checker.check(1, b"keys", proof)
    for client, statement in [(2, b"keys"), (1, b"other keys")]:
        with pytest.raises(ValueError, match="has not signed"):
            checker.check(client, statement, proof)

    own, peer = (Credentials.of_client(federation.certs, client) for client in "01")
    key = key_digest(x509.load_pem_x509_certificate(peer.certificate).public_key())
    (own.folder / "peers.txt").write_text(f"\n{key} 1\n{'0' * 32} 2\n")
    identity("0").check(1, b"keys", proof)
    with pytest.raises(ValueError, match=r"not in its peers\.txt"):
        identity("0").check(2, b"keys", identity("2").prove(b"keys"))


def test_a_site_never_helps_with_two_sums_of_one_update_even_after_a_restart(tmp_path):
    update = Contribution({"weight": torch.ones(2)}, 1, 1, 0, {})
    UnmaskRecord(tmp_path).approve(Release(b"1", "masked", [0, 1, 2, 3], b"round 1", update))
    UnmaskRecord(tmp_path).approve(Release(b"2", "masked", [0, 1, 2, 3], b"round 1", update))
    with pytest.raises(ValueError, match="earlier sum over other sites"):
        UnmaskRecord(tmp_path).approve(Release(b"3", "masked", [0, 1, 2], b"round 2", update))
