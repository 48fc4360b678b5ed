"""A trained model as ONNX or as a `torch.export` program, which takes raw values."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from fedcl.core.disk import replace_bytes
from fedcl.core.errors import InputError, RunError
from fedcl.inference.predictor import Predictor
from fedcl.inference.saved import PRIVACY, privacy_statement
from fedcl.inference.trained import TrainedModel, TrainedRun

Metadata = dict[str, str]
Runner = Callable[[Tensor], Tensor]

_TRACED_ROWS = 3
_CHECKED_ROWS = (1, 2, 37)
_TOLERANCE = 1e-3
"""Runtimes add float32 numbers in different orders. This is a share of the outputs' size."""


class _Exported(nn.Module):
    """`TrainedModel.forward` for floats, without the checks of its input, which no graph holds."""

    def __init__(self, model: TrainedModel, run: TrainedRun) -> None:
        super().__init__()
        self.model = model
        for predictor in model.children():
            assert isinstance(predictor, Predictor)
            predictor.prepare_for_tracing()
        self._white = run.scaling.divisor
        self._binarize = run.scenario.data.binarize and len(run.catalog.input_shape) == 3
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self._binarize:
            x = (x > 0.5).to(x.dtype)
        elif self._white != 1:
            x = x.double() * self._white
        return self.model.from_stored(self.model.without_marks(x))


def export(run: TrainedRun, out: Path, client: str | None, task: str | None) -> str:
    """Write a model to `out`, once the content has given the model's answers. Returns its version.

    The file is whole or absent, and an earlier one stays if the export fails.
    """
    if out.suffix.lower() not in _FORMATS:
        raise InputError(f"{out} names no format. End it in .onnx, or in .pt2 for torch.export.")
    if out.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs the export extra: pip install 'fedcl[export]'")
    model = run.model(client, task).requires_grad_(requires_grad=False)
    what = f"this model of '{_method_name(run)}' cannot be exported"
    if (encoder := run.scenario.data.encoder) and not encoder.tokens:
        raise InputError(f"{what}, because its inputs come from data.encoder, which is not in it")
    if run.layout.trace.random_in_scoring:
        raise InputError(f"{what}, because it draws random numbers when it predicts")
    sizes = [min(rows, run.layout.model.rows_at_once) for rows in _CHECKED_ROWS]
    convert = _FORMATS[out.suffix.lower()]
    try:
        with _quietly():
            program = _trace(_Exported(model, run), _sample(run, _TRACED_ROWS))
            content, runner = convert(program, _metadata(run, model))
            found = [runner(_sample(run, rows)) for rows in sizes]
    except Exception as error:  # The exporters and the runtime raise errors of many classes.
        raise InputError(f"{what} as {out.suffix}: {_root_cause(error)}") from None
    for rows, outputs in zip(sizes, found, strict=True):
        if not _agree(outputs, model(_sample(run, rows))):
            raise InputError(f"{what} as {out.suffix}, because its answers would differ there")
    try:
        replace_bytes(out, content, 0o666)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}") from None
    return model.version


def _trace(module: nn.Module, sample: Tensor) -> torch.export.ExportedProgram:
    rows = torch.export.Dim.DYNAMIC
    program = torch.export.export(module, (sample,), dynamic_shapes=({0: rows},))
    for node in program.graph.nodes:  # The file is passed on, and these hold this machine's paths.
        node.meta.pop("stack_trace", None)
    return program


def _as_onnx(program: torch.export.ExportedProgram, metadata: Metadata) -> tuple[bytes, Runner]:
    import onnxruntime

    converted = torch.onnx.export(
        program,
        input_names=["inputs"],
        output_names=["outputs"],
        dynamic_shapes=({0: "rows"},),
        verbose=False,
    )
    assert converted is not None
    converted.model.metadata_props.update(metadata)
    content: bytes = converted.model_proto.SerializeToString()
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"inputs": x.numpy()})[0])


def _as_program(program: torch.export.ExportedProgram, metadata: Metadata) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    content = file.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


_FORMATS = {".onnx": _as_onnx, ".pt2": _as_program}


def _metadata(run: TrainedRun, model: TrainedModel) -> Metadata:
    lists = {"columns": model.columns, "labels": model.labels, "targets": model.targets}
    metadata = {"version": model.version} | {key: json.dumps(names) for key, names in lists.items()}
    if statement := privacy_statement(run.path):
        metadata[PRIVACY] = statement
    return metadata


def _sample(run: TrainedRun, rows: int) -> Tensor:
    """Inputs of the size that the run's rows have, with missing values where it fills those in."""
    shape = run.catalog.input_shape
    draw = torch.Generator().manual_seed(rows)
    uniform = torch.rand(rows, *shape, generator=draw)
    if run.catalog.binary or run.scenario.data.encoder:
        return uniform.round()
    if run.scaling.divisor != 1:
        return uniform
    scaler = run.scaling.on(shape, uniform.device, uniform.dtype)
    if scaler.shift is None or scaler.divisor is None:
        x = uniform.round() if run.scenario.model.custom else uniform  # It may take token numbers.
    else:
        x = torch.randn(uniform.shape, generator=draw) * scaler.divisor + scaler.shift
    missing = torch.rand(uniform.shape, generator=draw) < 0.1
    return x if scaler.fill is None else x.masked_fill(missing, torch.nan)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether the same outputs are closed, and the others are equal but for rounding."""
    size = float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(
        found.double(), expected.double(), rtol=0, atol=_TOLERANCE * size
    )


def _method_name(run: TrainedRun) -> str:
    parts = (run.scenario.strategy, *run.scenario.learner.parts)
    return " with ".join(part.kind for part in parts if part.kind != "finetune")


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    if "data-dependent" in first_line:
        return "what it computes depends on the values of its input, which a fixed graph cannot do"
    if "Constraints violated" in first_line:
        return "its graph would fit only one size of batch"
    return first_line or type(error).__name__


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print pages about their own insides, also when all goes well."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
