"""A run's figures as TensorBoard event files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedcl.scenario import Scenario

_SUFFIX = ".fedcl"


class TensorBoard:
    """A `Tracker` that writes TensorBoard event files in the run folder.

    A resume starts afresh, because the old file may hold rounds from after the checkpoint.
    """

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
        """Add each value to its scalar series."""
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def describe(self, name: str, text: str) -> None:
        """Add an entry to the Text tab."""
        self._writer.add_text(name, text)

    def close(self, status: str) -> None:
        """Flush and close the event file."""
        self._writer.close()
