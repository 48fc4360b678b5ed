"""What holds for any schedule, links, availability and boundaries."""

from collections import Counter
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import fedcl
from fedcl.core.errors import InputError, RunError
from fedcl.network import pack
from fedcl.server.coverage import TaskUntrained
from fedcl.strategies.fedavg import FedAvg
from tests.server.federation import column, recording, records, scenario

TOPK = {"kind": "topk", "fraction": 0.2}


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def scenarios(draw):
    count = draw(one_of(3, 4, 2, 1))

    def each(values):
        return draw(st.lists(values, min_size=count, max_size=count))

    if draw(st.booleans()):
        schedule = {
            "kind": "async",
            "buffer": draw(one_of(1, 2, 3)),
            "concurrency": draw(st.none() | st.integers(1, count)),
            "max_staleness": draw(one_of(None, 0, 2)),
        }
    else:
        schedule = {
            "deadline": draw(one_of(None, 1, 2.5)),
            "over_selection": draw(one_of(1, 1.5)),
            "quorum": draw(one_of(1, 1, 2)),
        }
    listed = {"kind": "listed", "rounds": each(st.lists(one_of(1, 3), min_size=2, max_size=2))}
    join = each(one_of(1, 1, 3))
    return scenario(
        seed=draw(st.integers(0, 99)),
        tasks={"kind": "split", "count": 2, "order": "per-client"},
        clients={
            "count": count,
            "partition": draw(one_of("iid", {"kind": "dirichlet", "alpha": 0.01})),
            "compute": {"examples_per_s": each(one_of(20, 200, 7, "unlimited"))},
            "sampling": {
                "kind": draw(one_of("uniform", "size", "round-robin", "power-of-choice")),
                "fraction": draw(one_of(1, 0.5)),
            },
            "availability": draw(
                one_of("always", 0.4, {"kind": "daily", "online": 1, "period": 3})
            ),
            "dropout": draw(one_of(0, 0.4)),
            "join": join,
            "leave": each(one_of(None, None, 4)),
        },
        network={
            "latency": each(one_of("0 s", "100 ms")),
            "up": each(one_of("unlimited", "3 kB/s")),
            "down": draw(one_of("unlimited", "10 kB/s")),
        },
        compression={way: draw(one_of("none", "int8", TOPK)) for way in ("up", "down")}
        | {"bits": draw(one_of(None, 2))},
        schedule=schedule | {"boundaries": draw(one_of("shared", "drawn", "progress", listed))},
        evaluation={"every": "end"},
    )


def length(encoded):
    return sum(len(pack(part)) for part in encoded.values())


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(scenarios())
def test_any_run_ends_with_its_books_in_order(given):
    updates, merge = [], FedAvg.merge

    def merging(strategy, server, batch):
        updates.extend(batch)
        return merge(strategy, server, batch)

    with TemporaryDirectory() as out, recording() as record, patch.object(FedAvg, "merge", merging):
        try:
            fedcl.run(given, out, device="cpu")
        except InputError as error:
            assert str(error).startswith(("schedule.buffer", "schedule.quorum", "clients.join"))
            assert not record.in_flight
            return event("refused")
        except RunError as error:
            if not isinstance(error, TaskUntrained):
                assert str(error).startswith("nothing was merged in any round")
                assert not updates
            event("stopped")
        result = fedcl.load_run(out)
        rounds, messages = records(result.rounds), records(result.messages)

    times = column(rounds, "simulated_s")
    assert times == sorted(times)
    assert record.times == sorted(record.times)
    for message in messages:
        assert 0 <= message["sent_s"] <= message["arrived_s"]
        if message["outcome"] == "merged":
            assert message["arrived_s"] <= times[message["round"] - 1]

    uploads = [m for m in messages if (m["direction"], m["outcome"]) == ("up", "merged")]
    assert len({id(update.payload) for update in updates}) == len(updates)
    assert Counter(u.client for u in updates) == Counter(int(m["client"]) for m in uploads)
    assert sum(column(rounds, "clients")) == len(updates)
    limit = given["schedule"].get("max_staleness")
    assert limit is None or all(update.staleness <= limit for update in updates)

    down = sum(length(pending.job.payload) for pending in record.in_flight)
    # Training ahead of the clock is no upload: it counts once it has left the client.
    rolling = given["schedule"]["kind"] == "async"
    up = sum(
        length(record.trained[pending.job.serial][1].payload)
        for pending in record.in_flight
        if pending.job.serial in record.trained and not (rolling and pending.left_s > times[-1])
    )
    for direction, sent in (("down", down), ("up", up)):
        assert sum(column(messages, "bytes", direction=direction)) == sent
        assert result.summary["communication"][f"{direction}_bytes"] == sent

    for pending in record.in_flight:
        first, last = (given["clients"][key][pending.client] for key in ("join", "leave"))
        assert first <= pending.job.round <= (last or pending.job.round)
    return None
