import pytest
import torch

from fedcl import InputError
from fedcl.models import MODELS, memory


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 8 * 10**9)


def create(hidden):
    torch.manual_seed(0)
    return MODELS.build({"kind": "mlp", "hidden": hidden}).create((4,), 2)


def test_a_huge_model_is_refused_with_its_whole_size():
    # Ten matrices of 10^10 values of 4 bytes, and three copies of them.
    with pytest.raises(InputError, match=r"400\.0 GB .* 1\.2 TB\. This machine has 8\.0 GB"):
        create([100_000] * 11)


def test_a_size_that_torch_cannot_count_is_refused():
    with pytest.raises(InputError, match="model: its weights take"):
        create([10**15, 10**15])


def test_measuring_a_model_does_not_change_its_weights(monkeypatch):
    direct = create([8, 8]).state_dict()
    monkeypatch.setattr(memory, "_SMALL", 200)
    torch.testing.assert_close(create([8, 8]).state_dict(), direct, rtol=0, atol=0)


def test_a_round_is_refused_only_past_the_machine():
    memory.check_round_fits(10**6, 7998, torch.device("cpu"))
    with pytest.raises(InputError, match=r"9,998 updates of 1\.0 MB and needs at least 10\.0 GB"):
        memory.check_round_fits(10**6, 9998, torch.device("cpu"))
