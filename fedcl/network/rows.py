"""Some rows of a kernel as a `Sparse`: one position for each row, and the rows' values."""

import math

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Sparse


def pack_rows(rows: Tensor, units: Tensor, kernel: Tensor, alive: Tensor | None) -> Sparse:
    """`rows` stand at the positions `units` of the `kernel`. Only their `alive` entries travel."""
    values = rows.flatten()
    if alive is not None:
        values = values.index_select(0, _places(alive[units]))
    return Sparse(shape=(len(kernel),), index=units, values=values)


def unpack_rows(sent: Sparse, kernel: Tensor, alive: Tensor | None) -> Tensor:
    """The rows that were sent, with the `kernel`'s own values where an entry does not travel."""
    if alive is None:
        return sent.values.view(len(sent.index), *kernel.shape[1:])
    rows = kernel.index_select(0, sent.index)
    rows.view(-1).scatter_(0, _places(alive[sent.index]), sent.values)
    return rows


def holds_rows(sent: Sparse, kernel: Tensor, alive: Tensor | None) -> bool:
    """Whether `sent` has the form that `pack_rows` gives for this kernel and mask."""
    if sent.shape != kernel.shape[:1] or sent.values.dtype != kernel.dtype:
        return False
    if alive is None:
        return len(sent.values) == len(sent.index) * math.prod(kernel.shape[1:])
    return len(sent.values) == int(alive[sent.index].sum())


def _places(mask: Tensor) -> Tensor:
    """Where a mask is true. On a CPU, NumPy finds that several times as fast as torch."""
    if mask.is_cpu:
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.flatten().nonzero().squeeze(1)
