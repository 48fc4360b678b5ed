"""Each fast path against the plain one that it stands in for."""

import pytest
import torch
from torch import nn

import fedcl
from fedcl.client.worker import Worker
from fedcl.training import cuda_graphs, lookahead, trainer
from fedcl.training.attention import attend
from fedcl.training.lookahead import LookaheadWeight
from fedcl.training.threads import cohorts
from tests.training.rig import OWN

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

UNEVEN = {
    "data": "digits",
    "tasks": {"kind": "split", "count": 2, "setting": "task", "order": "per-client"},
    "clients": {"count": 4, "partition": {"kind": "quantity", "alpha": 2}},
    "model": {"kind": "mlp", "hidden": [12], "dropout": 0.2, "batch_norm": True},
    "training": {
        "optimizer": "adam",
        "batch_size": 8,
        "dtype": "float64",
        "optimizer_state": "run",
    },
    "schedule": {"rounds_per_task": 1},
    "evaluation": {"every": "end"},
}


def weights(scenario, out, **options):
    return fedcl.run(scenario, out, **{"device": "cpu"} | options).weights()


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"batch_first": True}, {}),
        ({"bias": False}, {"attn_mask": torch.ones(4, 4).triu(1).bool(), "is_causal": True}),
        ({"kdim": 3, "vdim": 5}, {"key_padding_mask": torch.eye(4).bool()}),
        ({}, {"attn_mask": torch.arange(128.0).view(8, 4, 4).cos(), "average_attn_weights": False}),
    ],
)
def test_plain_attention_is_torchs(options, masks):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(6, 2, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    given = [torch.randn(4, 4, width) for width in (6, layer.kdim, layer.vdim)]
    for inputs in [given] if "kdim" in options else [given, given[:1] * 3]:
        torch.testing.assert_close(attend(None, layer, *inputs, **masks), layer(*inputs, **masks))


@pytest.mark.parametrize("rows_first", [True, False])
def test_torchs_transformer_with_its_dropout_is_batched(tmp_path, rows_first):
    model = {"kind": "transformer:Encoder", "rows_first": rows_first}
    scenario = UNEVEN | {"model": model, "base": str(OWN)}
    scenario["training"] = scenario["training"] | {"steps": 3}
    together = fedcl.run(scenario, tmp_path / "a", device="cpu")
    assert together.summary["environment"]["cohort"] > 1
    plain = weights(scenario, tmp_path / "b", cohort=1)
    torch.testing.assert_close(together.weights(), plain, rtol=0, atol=1e-7)


def test_lookahead_over_uneven_clients_with_weights_of_their_own_gives_the_same_weights(
    tmp_path, monkeypatch
):
    widths, begin = [], LookaheadWeight.open
    monkeypatch.setattr(lookahead, "pays", lambda weight, rows: True)
    monkeypatch.setattr(
        LookaheadWeight, "open", lambda w, x: widths.append(x.shape[1]) or begin(w, x)
    )
    scenario = UNEVEN | {"strategy": "gossip", "training": {"batch_size": 9, "dtype": "float64"}}
    ours, plain = weights(scenario, tmp_path / "a"), weights(scenario, tmp_path / "b", cohort=1)
    assert len(set(widths)) > 1
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)


def test_a_recorded_step_needs_nothing_but_its_fixed_inputs(tmp_path, monkeypatch):
    """The bookkeeping of CUDA graphs, with a recording that simply takes the step again."""
    usual, played = weights(UNEVEN, tmp_path / "usual"), []

    class Replayed(trainer.Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.step = cuda_graphs.GraphedStep(
                self.step, lambda action: lambda: played.append(action())
            )

    monkeypatch.setattr(trainer, "Trainer", Replayed)
    torch.testing.assert_close(weights(UNEVEN, tmp_path / "replayed"), usual, rtol=0, atol=1e-12)
    assert len(played) > 10


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bfloat16"),
        *(pytest.param("cuda", p, marks=needs_cuda) for p in ("bfloat16", "tf32")),
    ],
)
def test_a_lower_precision_changes_only_the_last_bits(tmp_path, device, precision):
    model = {"kind": "cnn", "channels": [8], "hidden": [16], "batch_norm": True}
    full, low = (
        weights(
            UNEVEN | {"model": model, "training": {"steps": 2, "lr": 0.01, "precision": p}},
            tmp_path / p,
            device=device,
        )
        for p in ("full", precision)
    )
    assert not torch.equal(full["fc1.weight"], low["fc1.weight"])
    torch.testing.assert_close(low, full, rtol=0, atol=5e-3)


def test_the_cohort_narrows_when_memory_is_short(tmp_path, monkeypatch):
    usual, train = weights(UNEVEN, tmp_path / "usual"), Worker._train

    def with_room_for(clients):
        def limited(worker, group, decoded):
            if len(group) > clients:
                raise torch.OutOfMemoryError
            return train(worker, group, decoded)

        monkeypatch.setattr(Worker, "_train", limited)

    with_room_for(2)
    narrowed = fedcl.run(UNEVEN, tmp_path / "narrowed", device="cpu")
    assert narrowed.summary["environment"]["cohort"] == 2
    torch.testing.assert_close(narrowed.weights(), usual, rtol=0, atol=1e-8)
    with_room_for(0)
    with pytest.raises(fedcl.RunError, match="too small for even one client"):
        fedcl.run(UNEVEN, tmp_path / "none")


def test_cohorts_share_the_work_among_lanes():
    assert [len(run) for run in cohorts(range(100), 14, 2)] == [13] * 4 + [12] * 4
    assert cohorts("abcde", 5, 2, work=[60, 10, 10, 10, 10]) == ["a", "bcde"]
    # With a lead of 2, "ab" would cost 80 + 60 and "cdef" 20 + 40; "a" costs 120, and the rest 100.
    assert cohorts("abcdef", 6, 2, work=[40, 20, 10, 10, 10, 10]) == ["ab", "cdef"]
    assert cohorts("abcdef", 6, 2, work=[40, 20, 10, 10, 10, 10], lead=2) == ["a", "bcdef"]
    assert cohorts("ab", 8, 4) == ["a", "b"]
