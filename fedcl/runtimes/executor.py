"""From a scenario to clients that can train, on a device. Every runtime starts here."""

import logging
from typing import Any

import torch

from fedcl.client.worker import Worker
from fedcl.core.errors import InputError
from fedcl.core.gpu import why_unusable
from fedcl.data import Streams
from fedcl.data.encoder import encoding_on
from fedcl.evaluation.evaluator import Evaluator
from fedcl.evaluation.resources import ResourceMeter
from fedcl.scenario import Scenario
from fedcl.scenario.resolved import ResolvedScenario, load_streams
from fedcl.training.context import TrainingContext


class ClientExecutor:
    """Trains, scores and measures clients, whether in this process, a Ray actor or a site.

    It holds the clients' data and none of their states. A `cohort` of 1 asks for the reference
    path, with torch's own layers and one client at a time. A site names its only `client`.
    """

    def __init__(
        self,
        resolved: ResolvedScenario,
        streams: Streams,
        cohort: int | None = None,
        client: int | None = None,
    ) -> None:
        streams.encode(client)
        self.context = TrainingContext(resolved, streams, reference=cohort == 1)
        worker_type: type[Worker] = Worker
        if {"compute_efficiency", "learning_curve_area"} & set(resolved.scenario.evaluation.asked):
            # Imported here, because torch's counter of operations imports Triton, which is slow.
            from fedcl.evaluation.operations import MeteredWorker

            worker_type = MeteredWorker
        self.worker = worker_type(self.context, cohort)
        self.evaluator, self.meter = Evaluator(self.worker), ResourceMeter(self.context)


def prepare(
    scenario: Scenario,
    device: torch.device,
    agreed: dict[str, Any] | None = None,
    site: str | None = None,
    real: bool = False,
) -> tuple[ResolvedScenario, Streams]:
    """Load a scenario's data, and resolve the scenario against it.

    `agreed` holds the columns and scaling that were settled earlier for a user's own files. `site`
    names the one client whose rows are on this machine. `real` is true at any real site.
    """
    with encoding_on(device):
        streams = load_streams(scenario, agreed, site)
    catalog, roster = streams.catalog, streams.roster
    return ResolvedScenario(scenario, catalog, roster, device, streams, real=real), streams


def choose_device(name: str) -> torch.device:
    """The device that `auto`, `cpu` or `cuda` stands for on this machine."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Choose from: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no CUDA device")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    card = torch.device("cuda", torch.cuda.current_device())
    if (cause := why_unusable(card)) is None:
        return card
    advice = f"this build of torch cannot use the GPU ({cause}). Install a build for your card."
    if name == "cuda":
        raise InputError(advice)
    logging.getLogger(__name__).warning("Running on the CPU, because %s", advice)
    return torch.device("cpu")
