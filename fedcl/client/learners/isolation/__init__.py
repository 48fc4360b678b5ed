"""Learners that give each task parameters or units of its own."""

from fedcl.client.learners.isolation.expert_gate import ExpertGate
from fedcl.client.learners.isolation.hat import HAT
from fedcl.client.learners.isolation.lora import LoRA
from fedcl.client.learners.isolation.packnet import PackNet
from fedcl.client.learners.isolation.pathnet import PathNet
from fedcl.client.learners.isolation.sharpening import Sharpening
from fedcl.client.method import Learner

KINDS: dict[str, type[Learner]] = {
    "hat": HAT,
    "packnet": PackNet,
    "pathnet": PathNet,
    "sharpening": Sharpening,
    "expert-gate": ExpertGate,
    "lora": LoRA,
}
