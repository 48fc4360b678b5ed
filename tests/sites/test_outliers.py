"""The limits on an update's size and on a site's time, by arithmetic."""

import pytest
import torch

from fedcl.client.messages import Reply
from fedcl.executor import prepare
from fedcl.network import Encoded
from fedcl.sites.server import uploads
from fedcl.sites.server.outliers import OutlierScreen, UpdateSize, measure
from fedcl.sites.server.overdue import Pace
from tests.sites.rig import small


def size(norm, rows=100, model=1.0, part="weights"):
    return UpdateSize({part: norm}, rows, model)


@pytest.mark.parametrize(
    ("limit", "own", "peers"),
    [
        (20 * 0.5, {}, [0.4, 0.5, 0.6]),
        (20 * 0.5, {}, [0.4, 0.5, 1e30]),  # A second outlier does not raise the median.
        (20 * 0.5 * 3, {"rows": 300}, [0.5]),
        (20 * 0.5, {"rows": 10}, [0.5]),
        (50, {"model": 50}, [0.5]),
        (1e8, {}, []),
    ],
)
def test_an_update_may_be_twenty_times_its_peers_or_as_large_as_the_model(limit, own, peers):
    screen, peers = OutlierScreen(), list(map(size, peers))
    assert screen.fault(size(0.99 * limit, **own), peers) is None
    assert "times as large" in screen.fault(size(1.01 * limit, **own), peers)


def test_a_site_may_move_as_fast_as_all_once_did_while_its_peers_have_converged():
    screen, converged = OutlierScreen(), [size(1e-4)] * 3
    assert screen.fault(size(5), converged)
    screen.remember([size(0.5)] * 3)
    screen.remember(converged)
    assert screen.fault(size(5), converged) is None and screen.fault(size(11), converged)


def test_a_reply_is_measured_by_its_change_and_comes_back_whole_from_the_disk(
    tmp_path, monkeypatch
):
    resolved, _ = prepare(small(training__dtype="float32"), torch.device("cpu"))
    start = {name: resolved.layout.initial()[name] for name in resolved.shared}
    values = 64 * 16 + 16 + 16 * 10 + 10
    for step in (0.5, 1e30):
        moved = {name: tensor + step for name, tensor in start.items()}
        reply = Reply({"weights": Encoded(moved)}, 7, 7, 0.1, 0)
        norms = measure(resolved, reply, start).norms
        assert norms == pytest.approx({"weights": step * values**0.5}, rel=1e-5)
    monkeypatch.setattr(uploads, "IN_MEMORY", 0)
    loaded = uploads.HeldReply(resolved, reply, start, tmp_path).load()
    assert loaded is not reply and loaded.examples == 7
    torch.testing.assert_close(loaded.payload["weights"].entries, moved, rtol=0, atol=0)


@pytest.mark.parametrize(("unit", "passes"), [("client", True), ("example", False)])
def test_a_change_that_privacy_has_clipped_passes_whatever_its_peers_do(unit, passes):
    privacy = {"unit": unit, "noise_multiplier": 1, "clip": 100}
    resolved, _ = prepare(
        small(privacy=privacy, strategy="fedavg", learner="finetune"), torch.device("cpu")
    )
    start = {name: resolved.layout.initial()[name] for name in resolved.shared}
    moved = start | {"head.bias": start["head.bias"] + 100 / 10**0.5}
    measured = measure(resolved, Reply({"weights": Encoded(moved)}, 7, 7, 0.1, 0), start)
    assert measured.norms == pytest.approx({"weights": 100})
    assert measured.is_modest == passes


def test_a_sites_usual_time_follows_from_the_others_and_from_its_own():
    pace = Pace()
    assert pace.usual_s("train", 0, 100) is None
    for client, seconds in ((1, 1.0), (2, 2.0), (3, 60.0)):
        pace.record("train", client, seconds, 100)
    assert [pace.usual_s("train", 0, rows) for rows in (10, 100, 1000)] == [2, 2, 20]
    assert pace.usual_s("train", 3, 100) == 60 and pace.usual_s("score", 3, 100) is None
