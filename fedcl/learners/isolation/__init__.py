"""Learners that give each task parameters or units of its own."""

from fedcl.learners.isolation.expert_gate import ExpertGate
from fedcl.learners.isolation.hat import HAT
from fedcl.learners.isolation.lora import LoRA
from fedcl.learners.isolation.packnet import PackNet
from fedcl.learners.isolation.pathnet import PathNet
from fedcl.learners.isolation.sharpening import Sharpening
from fedcl.methods import Learner

KINDS: dict[str, type[Learner]] = {
    "hat": HAT,
    "packnet": PackNet,
    "pathnet": PathNet,
    "sharpening": Sharpening,
    "expert-gate": ExpertGate,
    "lora": LoRA,
}
