"""Trains clients: jobs and states go in, and replies and new states come out. It keeps nothing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedcl.client.growth import GrowingRound
from fedcl.client.messages import Job, Reply
from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from fedcl.core.errors import RunError
from fedcl.core.machine import reuse_freed_memory
from fedcl.core.out_of_memory import memory_cure
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors, map_tensors
from fedcl.network import WEIGHTS, Part, Payload, dense
from fedcl.training.context import TrainingContext
from fedcl.training.optimizers import optimizer_for
from fedcl.training.shortcuts import values_per_step
from fedcl.training.threads import STEP_ROWS, cohort_width, cohorts, map_in_threads
from fedcl.training.trainer import TrainSpec, train

Assignment = tuple[Job, ClientState]
Done = tuple[Reply, ClientState]


@dataclass
class _Started:
    """A client that has taken its download and is ready to train."""

    job: Job
    before: ClientState
    client_round: ClientRound
    download: Tensors
    spec: TrainSpec
    rows: int
    loss: Tensor | None = None


class Worker:
    """Trains the clients of some jobs, in cohorts. `width` overrides a cohort's usual size."""

    def __init__(self, context: TrainingContext, width: int | None = None) -> None:
        reuse_freed_memory()
        self.context, self.keep_weights = context, context.resolved.keeps_weights
        capabilities, compression = context.capabilities, context.resolved.scenario.compression
        self.round_type: type[ClientRound] = (
            ClientRound if capabilities.bounds is None else GrowingRound
        )
        self.up, self.down = compression.channel("up"), compression.channel("down")
        batched = context.net.batched and capabilities.batchable
        self.width = (width or self._width_by_rule()) if batched else 1
        threaded = context.net.batched and context.layout.device.type == "cpu"
        self.threads = torch.get_num_threads() if threaded else 1

    def _width_by_rule(self) -> int:
        context, layout, training = self.context, self.context.layout, self.context.training
        slots = optimizer_for(training).slot_count
        copies = 1 + slots + (slots > 1) + 4 * bool(context.capabilities.having["effective"])
        sizes = context.roster.sizes[context.roster.sizes > 0]
        usual = int(np.median(sizes)) if len(sizes) else 1
        size, rows = training.batch_rows(usual), training.examples(usual)
        values = values_per_step(context, size, rows) + (copies - 1) * layout.parameters
        activations = size * context.net.row_bytes
        costly = slots > 0 or context.capabilities.hooks_steps
        return cohort_width(values * layout.dtype.itemsize + activations, layout.device, costly)

    def train(self, assignments: Sequence[Assignment]) -> list[Done]:
        """Each job's reply and the client's new state, in the order of `assignments`."""
        while True:
            try:
                with self.context.training.switches(self.context.layout.device):
                    return self._train_all(assignments)
            except (RuntimeError, MemoryError) as error:
                if (cure := memory_cure(error)) is None:
                    raise
                if min(self.width, len(assignments)) == 1:
                    raise RunError(f"the memory is too small for even one client: {cure}") from None
            # Nothing has been changed in place, so the same work can simply be tried again.
            self.width = min(self.width, len(assignments)) // 2
            torch.cuda.empty_cache()

    def _train_all(self, assignments: Sequence[Assignment]) -> list[Done]:
        sizes = self.context.roster.sizes
        # Clients of like size share a cohort, so that it stays wide until its last step.
        ranked = sorted(assignments, key=lambda a: -sizes[a[0].client, a[0].position])
        decoded: dict[tuple[int, int], Part] = {}
        work = [self.context.training.examples(int(sizes[j.client, j.position])) for j, _ in ranked]
        lead = (
            STEP_ROWS / self.context.training.batch_rows(max([1, *work])) if self.threads > 1 else 0
        )
        groups = cohorts(ranked, self.width, self.threads, work, lead)
        results = map_in_threads(lambda group: self._train(group, decoded), groups, self.threads)
        done = {serial: result for group in results for serial, result in group.items()}
        return [done[job.serial] for job, _ in assignments]

    def _train(
        self, group: Sequence[Assignment], decoded: dict[tuple[int, int], Part]
    ) -> dict[int, Done]:
        self.context.net.single.prepared()  # for this thread, before a hook can enter a transform
        begun = [self._begin(job, state, decoded) for job, state in group]
        alike: dict[Hashable, list[_Started]] = defaultdict(list)
        for started in sorted(begun, key=lambda v: -v.spec.plan.steps):
            if started.spec.plan.steps:
                alike[started.spec.form()].append(started)
        for cohort in alike.values():
            with self._own_randomness(cohort[0].spec.key):
                results = train(self.context, [started.spec for started in cohort])
            for started, result in zip(cohort, results, strict=True):
                started.client_round.finish_training(started.spec, result)
                started.loss = result.loss
        losses = [started.loss for started in begun if started.loss is not None]
        read = iter(torch.stack(losses).tolist() if losses else [])
        return {v.job.serial: self._end(v, 0.0 if v.loss is None else next(read)) for v in begun}

    def _begin(
        self, job: Job, state: ClientState, decoded: dict[tuple[int, int], Part]
    ) -> _Started:
        payload: Payload = {}
        for part, encoded in job.payload.items():
            key = id(encoded), id(state.held)
            if key not in decoded:
                decoded[key] = self.down.decode(part, encoded, state.held)
            payload[part] = decoded[key]
        client_round = self.round_type(self.context, job.client, state, job.round)
        client_round.receive(payload, job.position)
        download = dense(payload, WEIGHTS)
        spec, rows = client_round.train_spec(job.repeat, job.of_task, job.of_run)
        return _Started(job, state, client_round, download, spec, rows)

    def _end(self, started: _Started, loss: float) -> Done:
        job, client_round, plan = started.job, started.client_round, started.spec.plan
        trains = client_round.strategy.trains
        worked_on = int(plan.counts.sum()) if trains else started.rows
        resolved = self.context.resolved
        # Under privacy, silence would tell of having no rows.
        busy = worked_on > 0 or resolved.privacy is not None
        if busy and job.closes:
            client_round.close()
        upload = client_round.reply() if busy else {}
        if not busy or not (trains or upload):
            return Reply({}, 0, 0, loss, plan.skipped), started.before
        for step in resolved.protection.upload_steps:
            upload = step(upload, started.download, resolved.layout)
        encoded, residual = {}, started.before.residual
        for part, tensors in upload.items():
            key = address(self.context.seed, "upload", job.client, job.round, job.repeat, part)
            reference = self.context.capabilities.topology.reference(started.download)
            encoded[part], left = self.up.encode(
                part, tensors, reference=reference, residual=residual, key=key
            )
            residual = left if part == WEIGHTS else residual
        state = client_round.state(self.keep_weights)
        if state.weights or state.moments.slots or any(state.methods):
            state = map_tensors(_own_storage, state)
        held = started.download if self.down.sparsifies else None
        reply = Reply(encoded, started.rows, worked_on, loss, plan.skipped)
        return self._disclosed(reply), replace(state, residual=residual, held=held)

    def _disclosed(self, reply: Reply) -> Reply:
        """A private client gives the public number of rows. A real one tells no other figure."""
        resolved = self.context.resolved
        if resolved.privacy is None:
            return reply
        rows = resolved.privacy.rows
        if resolved.tells_figures:
            return replace(reply, examples=rows)
        trained = self.context.training.examples(rows)
        return Reply(reply.payload, examples=rows, trained=trained, loss=0.0, skipped=0)

    def _own_randomness(self, key: int) -> AbstractContextManager[None]:
        """A model that could not be batched may draw from torch's global generator."""
        return seeded(key, self.context.layout.device) if self.context.net.live else nullcontext()


def _own_storage(tensor: Tensor) -> Tensor:
    """A slice of a cohort's stack would keep the whole stack alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
