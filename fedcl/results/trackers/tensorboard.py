"""A run's figures as TensorBoard event files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedcl.scenario import Scenario

_SUFFIX = ".fedcl"


class TensorBoard:
    """Starts afresh at each resume, because the old file may hold rounds that were taken back."""

    def __init__(self, scenario: "Scenario", settings: dict[str, Any], folder: Path) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        events = folder / "tensorboard"
        old = list(events.glob(f"events.out.tfevents.*{_SUFFIX}"))
        # `purge_step` tells a TensorBoard that is open to forget what it read from them.
        self._writer: Any = SummaryWriter(
            str(events), purge_step=0 if old else None, flush_secs=5, filename_suffix=_SUFFIX
        )
        for file in old:
            file.unlink()
        writer: Any = self._writer.file_writer
        writer.add_summary(hparams_pb(settings))

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self, status: str) -> None:
        self._writer.close()
