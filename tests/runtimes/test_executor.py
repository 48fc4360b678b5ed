"""The choice of a device, on imitated machines."""

import pytest
import torch

from fedcl import InputError, executor
from fedcl.executor import choose_device
from tests.docker import dockerfile

OLD_DRIVER = "The NVIDIA driver on your system is too old"


@pytest.fixture(autouse=True)
def unusable_cuda(monkeypatch):
    def initialise():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", initialise)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def gpu_file(monkeypatch, tmp_path):
    """Inside the image. It has a GPU once this file exists."""
    monkeypatch.setenv("FEDCL_IN_IMAGE", dockerfile.environment("runtime")["FEDCL_IN_IMAGE"])
    monkeypatch.setattr(executor, "GPU_FILES", [tmp_path / "nvidiactl"])
    return tmp_path / "nvidiactl"


@pytest.mark.parametrize("asked", ["auto", "cuda"])
def test_a_container_that_cannot_use_its_gpu_stops_and_says_why(asked, gpu_file):
    gpu_file.touch()
    with pytest.raises(InputError, match=f"given a GPU.*{OLD_DRIVER}.*TORCH=cu126"):
        choose_device(asked)


def test_a_container_uses_the_cpu_without_a_gpu_or_on_request(gpu_file, monkeypatch):
    assert choose_device("auto").type == "cpu"
    gpu_file.touch()
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


def test_a_mac_is_told_that_its_gpu_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("cpu").type == "cpu"
    assert not caplog.text
    assert choose_device("auto").type == "cpu"
    assert "does not use Apple's GPU" in caplog.text
    with pytest.raises(InputError, match="does not use Apple's GPU"):
        choose_device("mps")
