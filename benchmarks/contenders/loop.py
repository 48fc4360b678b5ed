"""No framework: one client after another in plain PyTorch."""

from collections.abc import Callable

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.workloads import Problem, Workload


def run(work: Workload, rounds: int, device: str, tick: Callable[[], None]) -> float:
    problem = Problem(work, device)
    parameters = list(problem.model.parameters())
    current = parameters_to_vector(parameters).detach()
    tick()
    for _ in range(rounds):
        total = torch.zeros_like(current)
        for client in torch.randperm(work.clients)[: work.per_round].tolist():
            trained = current.clone()
            vector_to_parameters(trained, parameters)  # the parameters become views of `trained`
            problem.train(client)
            total += trained
        current = total / work.per_round
        tick()
    vector_to_parameters(current, parameters)
    return problem.accuracy()
