"""Some rows of a kernel as a `Sparse`: one position for each row, and the rows' values."""

import math

from torch import Tensor

from fedcl.core.tensors import Sparse


def pack_rows(rows: Tensor, units: Tensor, kernel: Tensor, alive: Tensor | None) -> Sparse:
    """`rows` stand at the positions `units` of the `kernel`. Only their `alive` entries travel."""
    values = rows.flatten() if alive is None else rows[alive[units]]
    return Sparse(shape=(len(kernel),), index=units, values=values)


def unpack_rows(sent: Sparse, kernel: Tensor, alive: Tensor | None) -> Tensor:
    """The rows that were sent, with the `kernel`'s own values where an entry does not travel."""
    if alive is None:
        return sent.values.view(len(sent.index), *kernel.shape[1:])
    return kernel[sent.index].masked_scatter_(alive[sent.index], sent.values)


def holds_rows(sent: Sparse, kernel: Tensor, alive: Tensor | None) -> bool:
    """Whether `sent` has the form that `pack_rows` gives for this kernel and mask."""
    if sent.shape != kernel.shape[:1] or sent.values.dtype != kernel.dtype:
        return False
    if alive is None:
        return len(sent.values) == len(sent.index) * math.prod(kernel.shape[1:])
    return len(sent.values) == int(alive[sent.index].sum())
