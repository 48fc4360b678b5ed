"""A Ray worker. It holds the data and no client's state, so another can take its place."""

import json
import sys
import tempfile
import traceback
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import torch

from fedcl.client.messages import EvalRequest, EvalResults, Job, Reply, TaskScore
from fedcl.client.state import STORED
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.core.machine import claim_process
from fedcl.core.out_of_memory import memory_cure
from fedcl.executor import ClientExecutor, choose_device, prepare
from fedcl.objectives.final import FinalCounts
from fedcl.runtimes.ray import own_code
from fedcl.runtimes.ray.session import adopt
from fedcl.scenario import load_scenario

TYPES = (Job, Reply, EvalRequest, EvalResults, TaskScore, *get_args(FinalCounts), *STORED)


@dataclass(frozen=True)
class ActorConfig:
    """All that a worker needs to begin. It travels as JSON."""

    release: str
    scenario: dict[str, Any]
    sources: dict[str, str]
    files: dict[str, str]
    """The digests of the driver's data."""
    environment: dict[str, str]
    device: str
    threads: int
    cohort: int | None
    agreed: dict[str, Any] | None
    gpu_share: float


class Actor:
    """Trains and scores the clients that the driver sends it, in a Ray worker process."""

    def __init__(self, config: str) -> None:
        self._config = config

    def answer(self, operation: str, request: bytes) -> bytes:
        """Run `train`, `score` or `width`. Returns an archive with a `result` or an `error`
        text."""
        try:
            executor = self._executor
            items = archive.from_bytes(request, TYPES, executor.context.layout.device)
            if operation == "train":
                return archive.to_bytes({"result": executor.train(items)}, TYPES)
            result = (
                executor.evaluator.score(items) if operation == "score" else executor.worker.width
            )
            return archive.to_bytes({"result": result})
        except (InputError, RunError) as error:
            return archive.to_bytes({"error": str(error)})
        except Exception as error:  # in own code, most likely, whose author needs to see where
            told = memory_cure(error) or traceback.format_exc().rstrip()
            return archive.to_bytes({"error": told})

    @cached_property
    def _executor(self) -> ClientExecutor:
        """Not built in `__init__`, where Ray would take a refusal for a death."""
        given = json.loads(self._config)
        if given["release"] != version("fedcl"):
            raise InputError(f"it has fedcl {version('fedcl')}, not {given['release']}")
        config = ActorConfig(**given)
        adopt(config.environment)
        claim_process()
        torch.set_num_threads(config.threads)
        if config.gpu_share:  # Cohorts are sized by this.
            torch.cuda.set_per_process_memory_fraction(config.gpu_share)
        values = config.scenario
        if config.sources and not own_code.exists_in(Path(values["base"]), config.sources):
            # Only where it is needed, because a worker is killed and cannot remove it.
            self._scratch = tempfile.TemporaryDirectory(prefix="fedcl-")
            own_code.write(Path(self._scratch.name), config.sources)
            sys.path.append(self._scratch.name)  # for a module that is imported inside a function
            values = values | {"base": self._scratch.name}
        scenario = load_scenario(values)
        resolved, streams = prepare(scenario, choose_device(config.device), config.agreed)
        files = resolved.catalog.record["files"]
        if names := [n for n in files | config.files if files.get(n) != config.files.get(n)]:
            raise InputError(f"its copy of the data is not the driver's: {', '.join(names)}")
        return ClientExecutor(resolved, streams, config.cohort)
