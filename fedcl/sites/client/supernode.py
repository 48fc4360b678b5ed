"""Answers one message on a Flower SuperNode, which sends the server any exception's text."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path

from flwr.app import Message

from fedcl.core.errors import InputError, RunError
from fedcl.sites.client.door import Door
from fedcl.sites.client.site import Site

TURN_S = 3600.0
"""How long a message waits for the state folder, which an earlier message's process may hold."""

_log = logging.getLogger("flwr")


def answer_or_refuse(
    message: Message, opening: AbstractContextManager[Site], folder: Path | None, private: bool
) -> Message:
    """The reply of the site that `opening` gives. If there is none, a refusal through its door."""
    try:
        with opening as site:
            reply = site.answer(message)
            site.review()  # The process ends with this message, so there is no later moment.
    except Exception as error:
        _log_fault(error)
        cause = error
    else:
        if site.fault:
            _log_fault(site.fault)
        return reply
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        return Door(folder, private).refuse(cause, message)
    except (OSError, RunError) as error:
        _log_fault(error)
    # Raised out here, so that it does not carry the errors that led to it.
    raise RunError("this site cannot write its audit log. Its own log says why.")


def _log_fault(error: Exception) -> None:
    expected = isinstance(error, InputError | RunError)
    _log.error("%s", error, exc_info=error.__cause__ if expected else error)
