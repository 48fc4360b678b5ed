"""No framework: one client after another in plain PyTorch."""

from collections.abc import Callable

import torch

from benchmarks.workloads import Problem, Workload


def run(work: Workload, rounds: int, device: str, tick: Callable[[], None]) -> float:
    problem = Problem(work, device)
    weights = problem.model.state_dict()  # These share their memory with the model.
    current = {name: value.clone() for name, value in weights.items()}
    tick()
    for round in range(1, rounds + 1):
        total = {name: torch.zeros_like(value) for name, value in current.items()}
        for client in torch.randperm(work.clients)[: work.per_round].tolist():
            for name, value in weights.items():
                value.copy_(current[name])
            problem.train(client, round)
            for name, value in weights.items():
                total[name] += value
        current = {name: (t / work.per_round).to(t.dtype) for name, t in total.items()}
        tick()
    problem.model.load_state_dict(current)
    return problem.accuracy()
