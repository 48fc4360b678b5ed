"""Before the first round: waiting for sites, and settling what the data looks like."""

import time
from collections.abc import Callable

from fedcl.core.errors import RunError
from fedcl.data import Catalog, Roster
from fedcl.runtimes.remote.admission import Admission
from fedcl.runtimes.remote.line import Patience
from fedcl.runtimes.remote.switchboard import Switchboard

REMINDER_S = 30.0


def gather_anew(
    board: Switchboard, admission: Admission, quorum: int, patience: Patience
) -> tuple[Catalog, Roster]:
    """The data that most sites have is the run's, so that a wrong file at the first site to join
    does not turn all the others away."""
    everyone, until = len(admission.names), time.monotonic() + patience.wait_s

    def decided() -> bool:
        return len(board.present) == everyone or 2 * len(_commonest(board, admission)) > everyone

    _wait(board, decided, until)
    if not board.present:
        _require(board, quorum, patience)
    catalog = admission.catalog = admission.hellos[_commonest(board, admission)[0]].catalog
    for client in sorted(board.present):
        try:
            admission.admit(admission.hellos[client])
        except ValueError as error:
            board.turn_away(client, str(error))
    _wait(board, lambda: not _missing(board), until)
    _require(board, quorum, patience)
    admission.roster = admission.draw_roster(catalog, board.present)
    return catalog, admission.roster


def gather_again(board: Switchboard, quorum: int, patience: Patience) -> None:
    """Sites that are still running come back by themselves, so the rest get only the time-out."""
    _wait(board, lambda: len(board.present) >= quorum, time.monotonic() + patience.wait_s)
    if len(board.present) >= quorum:
        rest_s = min(patience.timeout_s, patience.wait_s)
        _wait(board, lambda: not _missing(board), time.monotonic() + rest_s)
    _require(board, quorum, patience)


def wait_aloud(
    board: Switchboard, done: Callable[[], bool], until: float, whom: Callable[[], str]
) -> None:
    board.wait(done, min(1.0, until - time.monotonic()))
    while not done() and (left := until - time.monotonic()) > 0:
        board.note(f"Waiting up to {left:.0f} s for {whom()}.")
        board.wait(done, min(REMINDER_S, left))


def _wait(board: Switchboard, done: Callable[[], bool], until: float) -> None:
    wait_aloud(board, done, until, lambda: board.label(_missing(board)))


def _require(board: Switchboard, quorum: int, patience: Patience) -> None:
    missing = _missing(board)
    if len(board.present) < quorum:
        raise RunError(
            f"waited {patience.wait_s:g} s for {board.label(missing)}. The run needs {quorum} to "
            f"begin, and has {len(board.present)}. Start them, and then this server again."
        )
    if missing:
        board.note(f"Beginning without {board.label(missing)}, who can still join.")
    for client in missing:
        board.give_up(client)


def _missing(board: Switchboard) -> list[int]:
    return sorted(set(range(len(board.gate.names))) - board.present)


def _commonest(board: Switchboard, admission: Admission) -> list[int]:
    """The largest group of clients with the same data; of equal ones, that of the first client."""
    groups: list[list[int]] = []
    for client in sorted(board.present):
        own = admission.hellos[client].catalog
        same = next((g for g in groups if admission.hellos[g[0]].catalog == own), None)
        if same is None:
            groups.append([client])
        else:
            same.append(client)
    return max(groups, key=len, default=[])
