"""Apple's pfl-research, in one process. It is not a dependency: `pip install pfl` first."""

import multiprocessing
import os
from collections.abc import Callable

import torch

from benchmarks.workloads import Problem, Workload


def run(work: Workload, rounds: int, device: str, tick: Callable[[], None]) -> float:
    os.environ["PFL_PYTORCH_DEVICE"] = device  # read when pfl is imported
    multiprocessing.current_process().name = "MainProcess"  # pfl trains in no other
    from pfl import algorithm, hyperparam
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import dataset, federated_dataset, sampling
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Ticker(TrainingProcessCallback):
        round = 1

        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            tick()
            self.round += 1
            return False, Metrics()

    problem = Problem(work, device)
    ticker = Ticker()
    net = problem.model
    net.loss = lambda x, y: torch.nn.functional.cross_entropy(net(x), y)
    net.metrics = lambda x, y: {}
    model = PyTorchModel(net, problem.optimizer, torch.optim.SGD(net.parameters(), lr=1.0))
    population = federated_dataset.FederatedDataset(
        lambda client: dataset.Dataset(problem.shuffled(client, ticker.round), user_id=str(client)),
        sampling.get_user_sampler("minimize_reuse", list(range(work.clients))),
    )
    tick()
    algorithm.FederatedAveraging().run(
        algorithm_params=algorithm.NNAlgorithmParams(rounds, rounds + 1, work.per_round, None),
        backend=SimulatedBackend(population, None),
        model=model,
        model_train_params=hyperparam.NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=work.training["lr"],
            local_batch_size=work.batch_size,
        ),
        model_eval_params=hyperparam.NNEvalHyperParams(local_batch_size=None),
        callbacks=[ticker],
        send_metrics_to_platform=False,
    )
    return problem.accuracy()
