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
from fedcl.core.machine import prepare_for_training
from fedcl.core.out_of_memory import memory_cure
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors, map_tensors
from fedcl.network import WEIGHTS, Part, Payload, dense
from fedcl.privacy.protection import Sender
from fedcl.training.context import TrainingContext
from fedcl.training.optimizers import optimizer_for
from fedcl.training.shortcuts import values_per_step
from fedcl.training.spec import TrainSpec
from fedcl.training.threads import STEP_ROWS, cohort_width, cohorts, map_in_threads
from fedcl.training.trainer import train

Assignment = tuple[Job, ClientState]
Done = tuple[Reply, ClientState]
DecodedParts = dict[tuple[int, int], Part]
"""The parts of downloads that were decoded already. Most clients are sent the same objects."""


@dataclass(kw_only=True)
class Started:
    """A client that has taken its download and is ready to train."""

    job: Job
    before: ClientState
    client_round: ClientRound
    download: Tensors
    spec: TrainSpec
    rows: int
    loss: Tensor | None = None


class Worker:
    """Trains the clients of some jobs, in cohorts. `width` overrides a cohort's usual size.

    The methods' hooks outside the steps see `hook_context`, which by default is `context`.
    """

    def __init__(
        self,
        context: TrainingContext,
        width: int | None = None,
        hook_context: TrainingContext | None = None,
    ) -> None:
        prepare_for_training()
        self._hook_context = hook_context or context
        self.context = context
        self.keep_weights = context.resolved.keeps_weights
        capabilities = context.capabilities
        compression = context.resolved.scenario.compression
        self.round_type: type[ClientRound] = (
            ClientRound if capabilities.bounds is None else GrowingRound
        )
        self.up = compression.channel("up")
        self.down = compression.channel("down")
        batched = context.net.batched and capabilities.batchable
        self.width = (width or self._width_by_rule()) if batched else 1
        threaded = context.net.batched and context.layout.device.type == "cpu"
        self.threads = torch.get_num_threads() if threaded else 1

    def _width_by_rule(self) -> int:
        context = self.context
        layout = self.context.layout
        training = self.context.training
        slots = optimizer_for(training).slot_count
        copies = 1 + slots
        if slots > 1:  # Adam takes whole gradients.
            copies += 1
        if context.capabilities.having["effective"]:
            copies += 4
        sizes = context.roster.sizes[context.roster.sizes > 0]
        usual = int(np.median(sizes)) if len(sizes) else 1
        size = training.batch_rows(usual)
        values = values_per_step(context, size) + (copies - 1) * layout.parameters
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
        training = self.context.training

        def rows_of(job: Job) -> int:
            return int(self.context.roster.sizes[job.client, job.position])

        # Clients of like size share a cohort, so that it stays wide until its last step.
        ranked = sorted(assignments, key=lambda assignment: -rows_of(assignment[0]))
        decoded: DecodedParts = {}
        work = [training.examples(rows_of(job)) for job, _ in ranked]
        lead = STEP_ROWS / training.batch_rows(max([1, *work])) if self.threads > 1 else 0
        groups = cohorts(ranked, self.width, self.threads, work, lead)
        results = map_in_threads(lambda group: self._train(group, decoded), groups, self.threads)
        done = {serial: result for group in results for serial, result in group.items()}
        return [done[job.serial] for job, _ in assignments]

    def _train(self, group: Sequence[Assignment], decoded: DecodedParts) -> dict[int, Done]:
        self.context.net.single.prepared()  # for this thread, before a hook can enter a transform
        begun = [self.begin(job, state, decoded) for job, state in group]
        alike: dict[Hashable, list[Started]] = defaultdict(list)
        for started in sorted(begun, key=lambda started: -started.spec.plan.steps):
            if started.spec.plan.steps:
                alike[started.spec.form()].append(started)
        for cohort in alike.values():
            with self.seeded_model(cohort[0].spec.key):
                results = train(self.context, [started.spec for started in cohort])
            for started, result in zip(cohort, results, strict=True):
                started.client_round.finish_training(started.spec, result)
                started.loss = result.loss
        losses = [started.loss for started in begun if started.loss is not None]
        read = iter(torch.stack(losses).tolist() if losses else [])
        return {
            started.job.serial: self._end(started, 0.0 if started.loss is None else next(read))
            for started in begun
        }

    def begin(self, job: Job, state: ClientState, decoded: DecodedParts) -> Started:
        """Have the client take its download, and plan its training."""
        payload: Payload = {}
        for part, encoded in job.payload.items():
            key = id(encoded), id(state.held)
            if key not in decoded:
                decoded[key] = self.down.decode(part, encoded, state.held)
            payload[part] = decoded[key]
        client_round = self.round_type(self._hook_context, job.client, state, job.round)
        client_round.receive(payload, job.position)
        download = dense(payload, WEIGHTS)
        spec, rows = client_round.train_spec(job.repeat, job.of_task, job.of_run)
        return Started(
            job=job,
            before=state,
            client_round=client_round,
            download=download,
            spec=spec,
            rows=rows,
        )

    def _end(self, started: Started, loss: float) -> Done:
        job = started.job
        client_round = started.client_round
        plan = started.spec.plan
        trains = client_round.strategy.trains
        worked_on = int(plan.counts.sum()) if trains else started.rows
        resolved = self.context.resolved
        # Under privacy, silence would tell of having no rows.
        busy = worked_on > 0 or resolved.privacy is not None
        if busy and job.closes:
            client_round.close()
        upload = client_round.reply() if busy else {}
        if not busy or not (trains or upload):
            return Reply({}, examples=0, trained=0, loss=loss, skipped=plan.skipped), started.before
        place = (job.client, job.round, job.repeat)
        sender = Sender(place=place, start=started.download, layout=resolved.layout)
        for step in resolved.protection.upload_steps:
            upload = step(upload, sender)
        encoded = {}
        residual = started.before.residual
        for part, tensors in upload.items():
            key = address(self.context.seed, "upload", *place, part)
            reference = self.context.capabilities.topology.reference(started.download)
            encoded[part], left = self.up.encode(
                part, tensors, reference=reference, residual=residual, key=key
            )
            residual = left if part == WEIGHTS else residual
        state = client_round.state(self.keep_weights)
        if state.weights or state.moments.slots or any(state.methods):
            state = map_tensors(_compact, state)
        held = started.download if self.down.sparsifies else None
        reply = Reply(
            encoded, examples=started.rows, trained=worked_on, loss=loss, skipped=plan.skipped
        )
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

    def seeded_model(self, key: int) -> AbstractContextManager[None]:
        """A model that could not be batched may draw from torch's global generator."""
        return seeded(key, self.context.layout.device) if self.context.net.live else nullcontext()


def _compact(tensor: Tensor) -> Tensor:
    """A slice of a cohort's stack would keep the whole stack alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
