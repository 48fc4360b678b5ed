"""DP-SGD whose unit is a group of rows, such as a patient's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.randomness import Randomness
from fedcl.training.cohort import Cohort
from fedcl.training.context import TrainingContext
from fedcl.training.dp_sgd import DpSgd, PoissonSample, draw_units, padded_lines
from fedcl.training.gradients import RoundRows
from fedcl.training.per_example import RowGradients, RowGroups
from fedcl.training.spec import TrainSpec


class GroupDpSgd(DpSgd):
    """Each step draws whole groups, and clips the mean gradient of each."""

    def __init__(self, cohort: Cohort, specs: Sequence[TrainSpec]) -> None:
        super().__init__(cohort, specs)
        self._sizes_by_step = zip(*(plan.sizes for plan in self._plans), strict=True)

    @staticmethod
    def _sample(
        context: TrainingContext, given: RoundRows, mechanism: Mechanism, random: Randomness
    ) -> PoissonSample:
        """A large group gives a stretch of its shuffled rows, from a place that is drawn anew."""
        client, _, _ = given.place
        rows = given.rows[np.flatnonzero(context.admitted(client, given.position, given.rows))]
        groups = context.groups_of(rows)
        order = np.lexsort([random.uniform(len(groups)), groups])
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        step, group = draw_units(len(sizes), mechanism, random)
        taken = np.minimum(sizes[group], mechanism.options.rows_per_group)
        offsets = (random.uniform(len(group)) * sizes[group]).astype(np.int64)
        places = np.arange(taken.sum()) + np.repeat(offsets - (taken.cumsum() - taken), taken)
        of_row = np.repeat(group, taken)
        return PoissonSample(
            among=rows,
            steps=np.repeat(step, taken),
            places=order[starts[of_row] + places % sizes[of_row]],
            sizes=padded_lines(taken, np.bincount(step, minlength=mechanism.steps)),
        )

    def _add_clipped(self, total: Tensors, rows: Tensors, drawn: Tensor) -> None:
        by_client = [sizes[sizes > 0] for sizes in next(self._sizes_by_step)]
        sizes = padded_lines(np.concatenate(by_client), np.array(list(map(len, by_client))))
        device = drawn.device
        clip = self._mechanism.clip
        if rows["share"].shape[1] <= self._chunk_rows:
            groups = RowGroups(sizes, rows["share"].shape[1], device)
            self._row_gradients(rows, drawn).add_clipped_groups(total, groups, clip)
            return
        starts = sizes.cumsum(1) - sizes
        at_once = max(1, self._chunk_rows // max(1, sizes.max()))
        for first in range(0, sizes.shape[1], at_once):
            some = sizes[:, first : first + at_once]
            part = _stretches(rows, starts[:, first], some.sum(1))
            if (length := part["share"].shape[1]) <= self._chunk_rows:
                groups = RowGroups(some, length, device)
                self._row_gradients(part, drawn).add_clipped_groups(total, groups, clip)
            else:
                self._add_large_group(total, part, drawn)

    def _add_large_group(self, total: Tensors, rows: Tensors, drawn: Tensor) -> None:
        """For one group of each client, whose rows do not fit into memory at once."""
        sizes = rows["share"].sum(1, keepdim=True)
        mean = {name: torch.zeros_like(summed) for name, summed in total.items()}
        is_sound = sizes > 0
        for chunk in self._chunks(rows):
            gradients = self._row_gradients(chunk, drawn)
            is_real = chunk["share"] > 0
            is_finite = gradients.norms(mean).isfinite()
            is_sound &= (is_finite | ~is_real).all(1, keepdim=True)
            gradients.add_scaled(mean, (is_real & is_finite) / sizes.clamp_min(1), is_finite)
        whole = {name: values[:, None] for name, values in mean.items()}
        RowGradients(whole).add_clipped(total, is_sound, self._mechanism.clip)


def _stretches(rows: Tensors, starts: Indices, lengths: Indices) -> Tensors:
    """So many of each client's rows, from its own start on."""
    along = np.arange(max(lengths.max(), 1))
    is_real = along < lengths[:, None]
    device = rows["share"].device
    places = torch.from_numpy((starts[:, None] + along) * is_real).to(device)
    clients = torch.arange(len(places), device=device)[:, None]
    taken = {name: values[clients, places] for name, values in rows.items()}
    return taken | {"share": torch.from_numpy(is_real).to(rows["share"])}
