"""Sites that are turned away with the reason, while the run goes on."""

import math
from dataclasses import replace

import pytest
import torch

from fedcl.client.messages import TaskScore
from fedcl.core.errors import InputError
from fedcl.network.records import to_record
from fedcl.sites.protocol import PROTOCOL, Packet, ScoreReply, pack_weights
from fedcl.sites.transport import authority
from tests.sites.rig import (
    LONG_S,
    finish,
    in_round,
    outcomes,
    round_of,
    small,
    tamper,
    until,
)

CPU = torch.device("cpu")


def edit(kind, change):
    return lambda asked, answer: change(answer) if answer.header.kind == kind else answer


def header(**values):
    return lambda answer: replace(answer, header=answer.header.model_copy(update=values))


def reply(**values):
    return lambda answer: header(reply=replace(answer.header.reply, **values))(answer)


def catalog(**values):
    return lambda answer: header(catalog=replace(answer.header.catalog, **values))(answer)


def test_wrong_sites_are_turned_away_and_the_run_is_unharmed(federation, matches_simulation):
    server, certs, spare = federation.serve(small()), federation.certs, federation.folder / "spare"
    authority.update(federation.folder / "other", ["0"])
    authority.update(certs, revoke=["3"])

    def turned_away(reason, site, certs=certs):
        with pytest.raises(InputError, match=reason):
            federation.join(site, certs).result(LONG_S)

    def site(scenario=None):
        return federation.site(scenario or small(), 0, spare)

    turned_away("as client 0 with the certificate of client 1", site(), certs / "clients" / "1")
    turned_away("not a client's certificate", site(), certs / "server")
    turned_away("has been revoked", site(), certs / "clients" / "3")
    turned_away("another CA", site(), federation.folder / "other")
    turned_away(r"training\.lr is 0\.5, and the server has 0\.05", site(small(training__lr=0.5)))
    turned_away(r"model\.freeze is .*the server has \[\]", site(small(model__freeze=["fc1"])))
    huge = catalog(input_shape=(1 << 40,))
    turned_away("impossible input shape", tamper(site(), edit("site_catalog", huge)))
    turned_away("impossible order", tamper(site(), edit("site_catalog", header(order=(0, 7)))))
    finish(server, *federation.join_all(small()))
    matches_simulation(small())


def from_a_later_release(message):
    message.content["config"].update({"fedcl-protocol": PROTOCOL + 1, "fedcl-header": "another"})
    return message


def test_either_end_names_another_protocol(federation):
    scenario = small(tasks__count=1)
    server, reason = federation.serve(scenario), f"protocol {PROTOCOL + 1}, and this fedcl speaks"
    older, newer = federation.site(scenario, 0), federation.site(scenario, 0)
    hear, speak = older.answer, newer.answer
    older.answer = lambda message: hear(from_a_later_release(message))
    newer.answer = lambda message: from_a_later_release(speak(message))
    for site, who in ((older, "cannot join the server"), (newer, "turned this site away")):
        with pytest.raises(InputError, match=f"{who}: it speaks {reason}"):
            federation.join(site).result(LONG_S)
    finish(server, *federation.join_all(scenario))


def test_the_first_site_cannot_impose_its_data_on_the_others(federation, matches_simulation):
    def other_file(answer):
        record = answer.header.catalog.record
        return catalog(record=record | {"files": {"digits.csv": "0"}})(answer)

    server = federation.serve(small())
    odd = federation.join(tamper(federation.site(small(), 0), edit("site_catalog", other_file)))
    until(lambda: federation.log.said("Client 0 has joined"))
    sites = federation.join_all(small(), [1, 2])
    with pytest.raises(InputError, match=r"its data is not the run's.*digits\.csv"):
        odd.result(LONG_S)
    finish(server, *sites, *federation.join_all(small(), [0]))
    matches_simulation(small())


def test_a_second_process_is_turned_away_while_the_first_answers(federation):
    server, [first] = federation.serve(small()), federation.join_all(small(), [0])
    until(lambda: federation.log.said("Client 0 has joined"))
    second = federation.join(federation.site(small(), 0, federation.folder / "second"))
    with pytest.raises(InputError, match="another process has joined as this client"):
        second.result(LONG_S)
    finish(server, first, *federation.join_all(small(), [1, 2]))


def test_revoking_needs_no_restart(federation):
    revoke = in_round(2, lambda: authority.update(federation.certs, revoke=["1"]))
    revoked = federation.join(tamper(federation.site(small(), 1), revoke))
    sites = federation.join_all(small(), [0, 2])
    finish(federation.serve(small(), timeout_s=0.2), *sites)
    with pytest.raises(InputError, match="has been revoked"):
        revoked.result(LONG_S)
    assert outcomes(federation.out, 1).count("merged") in (1, 2)


def scores(*given):
    return edit(
        "score_reply", lambda _: Packet(ScoreReply(scores=tuple(TaskScore(*s) for s in given)))
    )


MALFORMED = {
    "not a fedcl payload": edit(
        "train_reply",
        lambda a: replace(a, parts={"weights": to_record({"w#packed": torch.ones(9)})}),
    ),
    "claims 1000000 examples": edit("train_reply", reply(examples=10**6)),
    "examples: Input should be greater": edit("train_reply", reply(examples=-1)),
    "a ScoreReply, not a TrainReply": edit("train_reply", lambda _: Packet(ScoreReply(scores=()))),
    "the accuracy 7": scores((0, "global", 7.0, 5)),
    "not asked for": scores((9, "global", 0.5, 5)),
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_reply_turns_the_site_away(reason, federation):
    scenario = small(tasks__count=1)
    bad = federation.join(tamper(federation.site(scenario, 1), MALFORMED[reason]))
    sites = federation.join_all(scenario, [0, 2])
    finish(federation.serve(scenario), *sites)
    with pytest.raises(InputError, match=reason):
        bad.result(LONG_S)
    assert "merged" not in outcomes(federation.out, 1)
    assert outcomes(federation.out, 0) == ["merged"] * 2


@pytest.mark.parametrize(
    ("spoil", "reason"), [(lambda t: t * math.nan, "NaN"), (lambda t: t[:1], "has the shape")]
)
def test_an_unsound_update_is_rejected_and_rolled_back(spoil, reason, federation):
    starts = []

    def change(asked, answer):
        if asked.header.kind == "train_request":
            starts.append(asked.header.start)
        if round_of(asked) != 2:
            return answer
        spoilt = {name: spoil(tensor) for name, tensor in answer.weights(CPU).items()}
        return replace(answer, parts=answer.parts | pack_weights(spoilt))

    sites = [federation.join(tamper(federation.site(small(), 1), change))]
    sites += federation.join_all(small(), [0, 2])
    finish(federation.serve(small()), *sites)
    assert outcomes(federation.out, 1) == ["merged", "rejected", "merged", "merged"]
    assert federation.log.said(reason)
    assert starts == [None, 1, 1, 7]  # three jobs a round, of which this client has the second
