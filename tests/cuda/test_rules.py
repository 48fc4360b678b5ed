"""Rules of a real GPU that a CPU does not have."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedcl
from fedcl.evaluation import evaluator
from fedcl.models.tracing import trace
from fedcl.strategies import FedAvg
from fedcl.testing import Contract
from fedcl.testing.federation import Federation, difference
from fedcl.training.threads import cohort_width
from tests.cuda import stand_in

BRIEF = {"schedule.rounds_per_task": 1, "training.steps": 2}
SINGLE = {"training.dtype": "float32"}  # CUDA has no fused attention in float64.


class Attending(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.tokens = nn.Linear(8, 8)
        self.head = nn.Linear(64, outputs)

    def forward(self, x):
        tokens = self.tokens(x.view(-1, 1, 8, 8))
        return self.head(functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1))


class Levels(nn.Module):
    """Looks each of a pixel's 17 levels up in a table."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.table = nn.Embedding(17, 2)
        self.head = nn.Linear(128, outputs)

    def forward(self, x):
        return self.head(self.table((16 * x).round().long()).flatten(1))


class Bins(Levels):
    """Takes levels that begin at 1, which made-up fractions do not."""

    def forward(self, x):
        return super().forward((x.floor() - 1) / 16)


class MakingATensor(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.head = nn.Linear(64, outputs)

    def forward(self, x):
        return self.head(x.flatten(1) * torch.tensor([0.5], device=x.device))


def with_model(kind, keys=None):
    return Contract(overrides={"model": f"{__file__}:{kind}"}).scenario(BRIEF, keys or {})


def test_an_index_out_of_range_ends_the_stand_ins_context(small_card):
    with small_card():
        table = torch.ones(3, 2, device="cuda")
        with pytest.raises(RuntimeError, match="device-side assert"):
            functional.embedding(torch.tensor([3], device="cuda"), table)
        with pytest.raises(RuntimeError, match="device-side assert"):
            table + 1


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "vit", "patch": 4, "width": 8, "depth": 1, "heads": 2},
        {"kind": f"{__file__}:Attending"},
    ],
    ids=["vit", "own"],
)
@pytest.mark.parametrize("cohort", [None, 1])
def test_attention_trains_in_a_cohort_and_with_kernels_that_repeat(model, cohort, cuda):
    scenario = Contract(overrides={"model": model}).scenario(BRIEF, SINGLE)
    on_cpu = Federation(scenario, cohort).play(1)
    stand_in.LOG.clear()
    with cuda():
        on_gpu = Federation(scenario, cohort, device="cuda").play(1)
        assert difference(on_gpu, on_cpu)[0] < 1e-4
    assert on_gpu.notes == on_cpu.notes
    assert not [what for _, what, _ in stand_in.LOG if "attention" in what]


def test_trying_a_model_of_tokens_on_large_inputs_leaves_the_gpu_usable(cuda):
    scenario = with_model("Levels")
    on_cpu = Federation(scenario).play(1)
    with cuda():
        assert difference(Federation(scenario, device="cuda").play(1), on_cpu)[0] < 1e-8


def test_tracing_a_model_of_tokens_on_made_up_inputs_leaves_the_gpu_usable(cuda):
    with cuda():
        found = trace(Bins((64,), 10).to("cuda"), (64,), 10, custom=True)
        assert torch.ones(1, device="cuda").item() == 1
    assert found.layers == ("table", "head")


def test_a_model_that_makes_a_tensor_trains_without_graphs(cuda, caplog):
    scenario = with_model("MakingATensor", {"training.steps": 9, "training.batch_size": 4})
    on_cpu = Federation(scenario).play(1)
    with cuda():
        assert difference(Federation(scenario, device="cuda").play(1), on_cpu)[0] < 1e-8
    assert caplog.text.count("cannot be replayed") == 1


@pytest.fixture
def operations():
    """What has an `fp32_precision` of its own. The test may change it."""
    found = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    before = [operation.fp32_precision for operation in found]
    yield found
    for operation, precision in zip(found, before, strict=True):
        operation.fp32_precision = precision


def test_torchs_newer_precision_settings_are_overruled_for_a_run_and_kept(cuda, operations):
    chosen = ["tf32", "ieee", "tf32"]
    for operation, precision in zip(operations, chosen, strict=True):
        operation.fp32_precision = precision
    scenario = with_model("MakingATensor", SINGLE | {"learner": "ewc"})
    with cuda():
        Federation(scenario, device="cuda").play()
        with scenario.training.switches(torch.device("cuda")):
            assert [operation.fp32_precision for operation in operations] == ["ieee"] * 3
    assert [operation.fp32_precision for operation in operations] == chosen


def test_a_models_own_code_can_still_read_the_older_precision_settings():
    with Contract().scenario().training.switches(torch.device("cuda")):
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_rows_that_do_not_fit_in_the_free_memory_stay_on_the_host(small_card, tmp_path):
    random = np.random.default_rng(0)
    rows = random.random((4000, 500), np.float32)  # 8 MB
    np.savez(tmp_path / "rows.npz", x=rows, y=random.integers(2, size=len(rows)))
    scenario = fedcl.load_scenario(
        {
            "data": {"kind": "files", "path": str(tmp_path / "rows.npz"), "test_fraction": 0.02},
            "clients": {"count": 2},
            "model": {"kind": "mlp", "hidden": [4]},
            "training": {"steps": 2},
        }
    )
    on_cpu = Federation(scenario).play(1)
    with small_card(memory=1 << 30, taken=(1 << 30) - (6 << 20)):
        assert difference(Federation(scenario, device="cuda").play(1), on_cpu)[0] < 1e-6


def test_a_cohort_is_sized_by_the_free_memory(small_card):
    with small_card(memory=800 << 20, taken=720 << 20):  # A cohort gets an eighth of 80 MiB.
        assert cohort_width(1 << 20, stand_in.GPU) == 10


class Greedy(FedAvg):
    def apply_total(self, server, total):
        torch.empty(32 << 20, device="cuda")


@pytest.mark.parametrize(
    "keys",
    [{"model": {"kind": "mlp", "hidden": [2500, 2500]}}, {"strategy": Greedy()}],
    ids=["loading", "merging"],
)
def test_running_out_of_memory_names_the_cure(keys, small_card, tmp_path):
    scenario = {"data": "digits", "clients": {"count": 2}, "training": {"steps": 1}} | keys
    with small_card(memory=16 << 20), pytest.raises(fedcl.RunError, match="--device cpu"):
        fedcl.run(scenario, tmp_path, device="cuda")
    if "strategy" in keys:
        assert "--device cpu" in fedcl.load_run(tmp_path).summary["error"]


def test_running_out_of_memory_while_scoring_names_the_cure(small_card, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "score_rows", lambda *_, **__: torch.empty(32 << 20).cuda())
    scenario = {"data": "digits", "clients": {"count": 2}, "schedule": {"rounds_per_task": 1}}
    with small_card(memory=16 << 20), pytest.raises(fedcl.RunError, match="--device cpu"):
        fedcl.run(scenario, tmp_path, device="cuda")
