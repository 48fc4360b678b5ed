"""How a run tells its caller about progress."""

import logging
from typing import Protocol


class Watcher(Protocol):
    """Is told how a run goes, so that it can show progress."""

    def begin(self, rounds: int, done: int) -> None:
        """Training starts. Of `rounds` in all, `done` were finished before a resume."""

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        """Round `number` has ended. `score` is None unless it was evaluated."""

    def note(self, text: str) -> None:
        """Something that the user should know, and that does not stop the run."""


class LogWatcher(Watcher):
    """The default watcher: notes are warnings of the `fedcl` logger, and rounds are debug lines."""

    _log = logging.getLogger("fedcl")

    def begin(self, rounds: int, done: int) -> None:
        self._log.debug("%d rounds, %d of them done", rounds, done)

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        self._log.debug("round %d: loss %s, score %s", number, train_loss, score)

    def note(self, text: str) -> None:
        self._log.warning("%s", text)
