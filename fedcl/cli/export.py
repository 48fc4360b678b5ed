"""`fedcl export`: a trained model as a file that runs without fedcl."""

from pathlib import Path
from typing import Annotated

from fedcl.cli import arguments
from fedcl.cli.arguments import option
from fedcl.cli.predict import ModelFolder
from fedcl.cli.terminal import show
from fedcl.core.machine import importing_for_good


def command(
    *,
    folder: ModelFolder,
    out: Annotated[Path, option("FILE", "The file to write: model.onnx, or model.pt2 for torch.")],
    client: Annotated[
        str | None, option("NAME", "Export this client's model, where each has its own.")
    ] = None,
    task: Annotated[
        str | None, option("NAME", "Export the model of this task, where each has its own.")
    ] = None,
    trust_code: arguments.TrustCode = False,
) -> None:
    """Write the model trained in DIR, with its filling and scaling, as ONNX or torch.export."""
    with importing_for_good():
        from fedcl.inference.export import export
        from fedcl.inference.trained import TrainedRun

    version = export(TrainedRun(folder, trust_code=trust_code), out.expanduser(), client, task)
    show(f"Model {version} is in {out}, and gives the same answers there.")
