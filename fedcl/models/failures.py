"""Turning what goes wrong inside a user's model into a message about that model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from fedcl.core.errors import InputError, RunError

_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


@contextmanager
def blaming_the_model(x: Tensor) -> Iterator[None]:
    """A context in which an exception becomes an InputError that names the user's line."""
    try:
        yield
    except (InputError, RunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(_LIBRARIES) and f.name != "__exit__"]
        where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise InputError(
            f"the model fails{where} on a batch of the shape {tuple(x.shape)}: "
            f"{type(error).__name__}: {error}",
            "model",
        ) from error


def failing_layer(error: BaseException, module: nn.Module) -> str:
    """The path of the innermost layer of `module` that was running when `error` was raised."""
    paths = {id(layer): path for path, layer in module.named_modules()}
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[id(c)] for c in reversed(callers) if id(c) in paths), "")


def checked_logits(outputs: object, rows: int, classes: int, training: bool) -> Tensor:
    """`outputs`, if they can be a classifier's logits for so many rows."""
    if isinstance(outputs, Tensor) and rows == 1 and outputs.shape == (classes,):
        outputs = outputs[None]  # a bare squeeze() also drops the axis of a single row
    if not isinstance(outputs, Tensor):
        given = "None" if outputs is None else f"a {type(outputs).__name__}"
    elif outputs.shape != (rows, classes):
        given = str(tuple(outputs.shape))
    elif not outputs.is_floating_point():
        given = f"numbers of the type {outputs.dtype}"
    else:
        return outputs
    raise InputError(
        f"in {'training' if training else 'evaluation'} mode the model must give logits of the "
        f"shape {(rows, classes)}, not {given}",
        "model",
    )
