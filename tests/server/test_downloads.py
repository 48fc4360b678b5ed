"""Runs under `compression.bits`, whose downloads are steps that all clients share."""

import numpy as np
import pytest
import torch

import fedcl
from fedcl.core.errors import InputError
from fedcl.core.tensors import nbytes
from fedcl.server import checkpoint
from fedcl.testing.federation import Federation
from tests.server.federation import recording, records, scenario
from tests.server.test_updates import MISHAPS, SKEWED
from tests.strategies.test_contract import CASES

WIDE = {"kind": "mlp", "hidden": [120]}
VALUES = 64 * 120 + 120 + 120 * 10 + 10


def sent(result, direction):
    return [m["bytes"] for m in records(result.messages) if m["direction"] == direction]


def saved(result):
    return checkpoint.load(result.path, torch.device("cpu"), print)[0].state


@pytest.mark.parametrize("mishap", MISHAPS)
def test_every_client_trains_from_the_global_model_whatever_became_of_its_last_job(run, mishap):
    with recording() as record:
        run(compression={"bits": 4}, **MISHAPS[mishap])
    by_version = {}
    for pending in record.in_flight:
        # The client refuses a download that does not lead to the checksum of these weights.
        model = by_version.setdefault(pending.version, pending.download)
        torch.testing.assert_close(pending.download, model, rtol=0, atol=0)
        assert list(pending.job.payload["weights"].entries) == ["#coded"]
    assert len(by_version) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"clients": {"count": 4}},
        {"clients": {"count": 4, "dropout": 0.3}},
        {"clients": {"count": 12, "sampling": {"per_round": 3}}},
        {"clients": {"count": 4}, "schedule": {"kind": "async", "buffer": 2}},
    ],
    ids=["all", "drop-outs", "sampled", "async"],
)
def test_the_mean_bits_are_those_asked_for(run, settings):
    schedule = settings.get("schedule", {}) | {"rounds_per_task": 16}
    result = run(**settings | {"schedule": schedule}, model=WIDE, compression={"bits": 1})
    sizes = sent(result, "up") + sent(result, "down")
    assert 0.8 < 8 * sum(sizes) / len(sizes) / VALUES < 1.05


def test_the_first_download_follows_from_the_seed_and_an_idle_client_gets_each_step_once(run):
    result = run(clients=SKEWED, model=WIDE, compression={"bits": 1})
    downloads = [m for m in records(result.messages) if m["direction"] == "down"]
    assert {m["outcome"] for m in downloads} == {"merged", "empty"}
    by_round = {m["round"]: set() for m in downloads}
    for message in downloads:
        by_round[message["round"]].add(message["bytes"])
    assert max(by_round[1]) < 50
    assert [len(sizes) for sizes in by_round.values()] == [1] * len(by_round)


def test_the_server_keeps_no_model_for_any_client(run):
    clients = {"count": 60, "sampling": {"per_round": 6}}
    settings = {"schedule": {"rounds_per_task": 12}, "checkpoint": {"every": 12}}
    result = run(clients=clients, compression={"bits": 1}, **settings)
    state = saved(result)
    assert not state.held
    # It has the anchor, the first weights, its residual, and less than a model's worth of steps.
    assert nbytes(state.broadcast) < 4 * nbytes(state.weights)


def test_a_gossip_has_no_common_model_to_send_differences_from(run):
    with pytest.raises(InputError, match="no common model"):
        run(strategy="gossip", compression={"bits": 1})


@pytest.mark.slow
@pytest.mark.parametrize(("sampled", "rounds"), [(3, 4), (1, 4), (1, 2)])
def test_an_extension_may_add_outputs(tmp_path, sampled, rounds):
    def extended(bits):
        def with_tasks(count):
            return scenario(
                tasks={"kind": "permuted", "count": count, "setting": "task", "order": "shared"},
                clients={"sampling": {"per_round": sampled}},
                schedule={"rounds_per_task": rounds},
                compression={"bits": bits},
                checkpoint={"every": 100},
            )

        fedcl.run(with_tasks(1), tmp_path / str(bits), device="cpu")
        return fedcl.resume(tmp_path / str(bits), extend=with_tasks(2), device="cpu").weights()

    coded = extended(12)
    assert len(coded["head.bias"]) == 20
    torch.testing.assert_close(coded, extended(32), rtol=0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "protection",
    [
        {"secure_aggregation": True},
        {"secure_aggregation": True, "strategy": "fedcurv"},
        {"privacy": {"unit": "example", "noise_multiplier": 0.5}},
        {
            "privacy": {"unit": "client", "noise_multiplier": 0.1, "clip": 0.05},
            "secure_aggregation": True,
        },
    ],
)
def test_a_protected_run_ends_near_its_exact_twin_for_fewer_bytes(run, protection):
    exact = run(model=WIDE, **protection)
    coded = run(model=WIDE, compression={"bits": 8}, **protection)
    torch.testing.assert_close(coded.weights(), exact.weights(), rtol=0, atol=0.01)
    weights = [m for m in records(coded.messages) if m["part"] == "weights"]
    assert max(m["bytes"] for m in weights) < 2 * VALUES
    if "secure_aggregation" in protection:
        assert sum(sent(coded, "up")) == sum(sent(exact, "up"))


WITH_UPLOADS = [
    name
    for name, case in CASES.items()
    if case.learner == "finetune" and name not in ("gossip", "local")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_UPLOADS)
def test_every_part_of_every_strategy_is_coded(name):
    def played(bits):
        return Federation(CASES[name].scenario(after={"compression.bits": bits})).play()

    def bytes_by_part(federation):
        totals = {}
        for message in federation.tables["messages"]:
            totals[message["part"]] = totals.get(message["part"], 0) + message["bytes"]
        return totals

    exact = played(32)
    coded = played(8)
    assert "rejected" not in coded.notes
    assert np.mean(coded.scores()) == pytest.approx(np.mean(exact.scores()), rel=0.01, abs=0.05)
    for part, size in bytes_by_part(exact).items():
        assert bytes_by_part(coded)[part] <= (size if size < 20_000 else 0.6 * size), part
