"""Turning what goes wrong inside a user's model into a message about that model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from fedcl.core.errors import InputError, RunError
from fedcl.core.out_of_memory import memory_cure

_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


@contextmanager
def blaming_the_model(x: Tensor) -> Iterator[None]:
    """A context in which an exception becomes an InputError that names the user's line."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if memory_cure(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        where = ""
        for frame in reversed(frames):
            if not frame.filename.startswith(_LIBRARIES) and frame.name != "__exit__":
                where = f" at {Path(frame.filename).name}:{frame.lineno}"
                break
        raise InputError(
            f"the model fails{where} on a batch of the shape {tuple(x.shape)}: "
            f"{type(error).__name__}: {error}",
            "model",
        ) from error


def failing_layer(error: BaseException, module: nn.Module) -> str:
    """The path of the innermost layer of `module` that was running when `error` was raised."""
    paths = {id(layer): path for path, layer in module.named_modules()}
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[id(caller)] for caller in reversed(callers) if id(caller) in paths), "")
