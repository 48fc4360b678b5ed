"""What a strategy sends, before any codec."""

from collections.abc import Mapping

from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors

Part = Mapping[str, Tensor | Sparse]
Payload = dict[str, Part]
"""Parts by the name that the ledger gives them. `weights` takes the direction's codec; any other
part (`fisher`, `knowledge`, ...) travels exactly unless the scenario names it."""

WEIGHTS = "weights"


def dense(payload: Payload, part: str) -> Tensors:
    """The dense tensors of a part; none if the part is absent."""
    return {name: t for name, t in payload.get(part, {}).items() if isinstance(t, Tensor)}
