"""Runs clients: jobs and states in, replies and new states out. It keeps nothing itself."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedcl.client.cohort.lanes import STEP_ROWS, cohort_width, cohorts, side_by_side
from fedcl.client.cohort.optimizers import optimizer_for
from fedcl.client.cohort.shortcuts import values_per_step
from fedcl.client.cohort.trainer import Lesson, train
from fedcl.client.growing_participant import participant_for
from fedcl.client.messages import Job, Reply
from fedcl.client.method import ClientHalf, Learner, dense
from fedcl.client.participant import ClientState, Methods, Participant
from fedcl.client.site import Site
from fedcl.core.allocator import reuse_freed_memory
from fedcl.core.errors import RunError
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors, map_tensors
from fedcl.network import WEIGHTS, Compression, Part, Payload

Assignment = tuple[Job, ClientState]
Done = tuple[Reply, ClientState]


@dataclass
class _Visit:
    job: Job
    before: ClientState
    participant: Participant
    download: Tensors
    lesson: Lesson
    rows: int
    loss: Tensor | None = None


class Worker:
    """`keep_weights` stores each client's own model. `width` overrides the rule for cohorts."""

    def __init__(
        self,
        site: Site,
        strategy: ClientHalf,
        learner: Learner,
        compression: Compression,
        keep_weights: bool,
        width: int | None = None,
    ) -> None:
        reuse_freed_memory()
        if site.layout.device.type == "cuda":
            torch.backends.cudnn.deterministic = True
            tf32 = site.training.precision != "full"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        self.site, self.keep_weights = site, keep_weights
        self.methods: Methods = (strategy, *learner.parts)
        self._participant = participant_for(self.methods)
        self.up, self.down = compression.channel("up"), compression.channel("down")
        batched = site.net.batched and all(method.batchable for method in self.methods)
        self.width = (width or self._width_by_rule()) if batched else 1
        threaded = site.net.batched and site.layout.device.type == "cpu"
        self.lanes = torch.get_num_threads() if threaded else 1

    def _width_by_rule(self) -> int:
        site, layout, training = self.site, self.site.layout, self.site.training
        slots = optimizer_for(training).slot_count
        copies = 1 + slots + (slots > 0) + 4 * any(m.overrides("effective") for m in self.methods)
        usual = int(np.median(site.roster.sizes[site.roster.sizes > 0]))
        size, rows = training.batch_rows(usual), training.examples(usual)
        values = values_per_step(site, self.methods, size, rows) + (copies - 1) * layout.parameters
        activations = size * site.net.row_bytes
        return cohort_width(values * layout.dtype.itemsize + activations, layout.device)

    def train(self, assignments: Sequence[Assignment]) -> list[Done]:
        """The results are in the order of `assignments`."""
        while True:
            try:
                return self._train_all(assignments)
            except torch.OutOfMemoryError:
                if min(self.width, len(assignments)) == 1:
                    raise RunError(
                        "the device's memory is too small for even one client. Lower "
                        "training.batch_size or clients.sampling, or use --device cpu."
                    ) from None
            # Nothing has been changed in place, so the same work can simply be tried again.
            self.width = min(self.width, len(assignments)) // 2
            torch.cuda.empty_cache()

    def _train_all(self, assignments: Sequence[Assignment]) -> list[Done]:
        sizes = self.site.roster.sizes
        # Clients of like size share a cohort, so that it stays wide until its last step.
        ranked = sorted(assignments, key=lambda a: -sizes[a[0].client, a[0].position])
        decoded: dict[tuple[int, int], Part] = {}
        work = [self.site.training.examples(int(sizes[j.client, j.position])) for j, _ in ranked]
        lead = STEP_ROWS / self.site.training.batch_rows(max([1, *work])) if self.lanes > 1 else 0
        groups = cohorts(ranked, self.width, self.lanes, work, lead)
        results = side_by_side(lambda group: self._train(group, decoded), groups, self.lanes)
        done = {serial: result for group in results for serial, result in group.items()}
        return [done[job.serial] for job, _ in assignments]

    def _train(
        self, group: Sequence[Assignment], decoded: dict[tuple[int, int], Part]
    ) -> dict[int, Done]:
        self.site.net.single.prepared()  # for this thread, before a hook can enter a transform
        visits = [self._begin(job, state, decoded) for job, state in group]
        alike: dict[Hashable, list[_Visit]] = defaultdict(list)
        for visit in sorted(visits, key=lambda v: -v.lesson.plan.steps):
            if visit.lesson.plan.steps:
                alike[visit.lesson.form()].append(visit)
        for cohort in alike.values():
            with self._own_randomness(cohort[0].lesson.key):
                outcomes = train(self.site, self.methods, [visit.lesson for visit in cohort])
            for visit, outcome in zip(cohort, outcomes, strict=True):
                visit.participant.learn(visit.lesson, outcome)
                visit.loss = outcome.loss
        losses = [visit.loss for visit in visits if visit.loss is not None]
        read = iter(torch.stack(losses).tolist() if losses else [])
        return {v.job.serial: self._end(v, 0.0 if v.loss is None else next(read)) for v in visits}

    def _begin(self, job: Job, state: ClientState, decoded: dict[tuple[int, int], Part]) -> _Visit:
        payload: Payload = {}
        for part, encoded in job.parcel.items():
            key = id(encoded), id(state.held)
            if key not in decoded:
                decoded[key] = self.down.decode(part, encoded, state.held)
            payload[part] = decoded[key]
        participant = self._participant(self.site, self.methods, job.client, state, job.round)
        participant.receive(payload, job.position)
        download = dense(payload, WEIGHTS)
        return _Visit(job, state, participant, download, *participant.lesson(job.repeat))

    def _end(self, visit: _Visit, loss: float) -> Done:
        job, participant, plan = visit.job, visit.participant, visit.lesson.plan
        if not plan.steps:
            return Reply({}, 0, 0, loss, plan.skipped), visit.before
        if job.closes:
            participant.close()
        parcel, residual = {}, visit.before.residual
        for part, tensors in participant.reply().items():
            key = address(self.site.seed, "upload", job.client, job.round, job.repeat, part)
            reference = None if self.methods[0].serverless else visit.download
            parcel[part], left = self.up.encode(
                part, tensors, reference=reference, residual=residual, key=key
            )
            residual = left if part == WEIGHTS else residual
        state = participant.state(self.keep_weights)
        if state.weights or state.moments.slots or any(state.methods):
            state = map_tensors(_own_storage, state)
        held = visit.download if self.down.sparsifies else None
        reply = Reply(parcel, visit.rows, int(plan.counts.sum()), loss, plan.skipped)
        return reply, replace(state, residual=residual, held=held)

    def _own_randomness(self, key: int) -> AbstractContextManager[None]:
        """A model that could not be batched may draw from torch's global generator."""
        return seeded(key, self.site.layout.device) if self.site.net.live else nullcontext()


def _own_storage(tensor: Tensor) -> Tensor:
    """A slice of a cohort's stack would keep the whole stack alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
