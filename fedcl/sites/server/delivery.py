"""The end of a period: the sites are handed the final models, and those that lack them later."""

import time
from collections.abc import Collection, Mapping

from safetensors.torch import load_file

from fedcl.server.state import CoordinatorState
from fedcl.sites.protocol import Judgement, Receipt
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.presence import Presence
from fedcl.sites.server.rendezvous import wait_with_reminders
from fedcl.sites.server.router import NodeRouter
from fedcl.sites.server.runtime import RemoteRuntime
from fedcl.sites.server.verdicts import (
    count_verdicts,
    record_verdicts,
    round_to_return_to,
    take_back_if_due,
)


def await_recipients(router: NodeRouter, expected: Collection[int], seconds: float) -> None:
    """Wait so long for the `expected` sites of a finished run, and then go on without any other."""
    presence = router.presence

    def missing() -> set[int]:
        return set(expected) - presence.present - presence.retired - presence.stopped

    wait_with_reminders(router, lambda: not missing(), time.monotonic() + seconds, missing)
    for client in set(range(len(presence.names))) - presence.present:
        router.give_up(client)


def hand_over(handover: Handover, runtime: RemoteRuntime, state: CoordinatorState) -> Handover:
    """Have the sites try the final models, and then send those for good. Returns the new record.

    No site may leave earlier, since a crash could set the run back.
    """
    resolved = runtime.resolved
    presence = runtime.router.presence
    monitor = runtime.router.monitor
    folder = monitor.folder
    file = folder.path / "model.safetensors"
    model = load_file(file) if resolved.capabilities.has_global else {}
    weights = {name: model[name] for name in resolved.shared if name in model}
    begun = resolved.timeline.begun(state.client_table.clock).tolist()
    # A site that came with a period which was taken back is no client any more.
    untold = {client for client in handover.untold if client < resolved.clients}
    clients = sorted(untold | presence.present)

    if handover.awaits_verdicts(state.round):
        if (began := round_to_return_to(resolved, monitor)) is None:
            handover = handover.write(folder, judged_until=None)
        elif trials := runtime.try_models(clients, weights, begun):
            verdicts = _verdicts(presence, trials)
            handover = count_verdicts(handover, resolved, monitor, verdicts, began)

    outvoted = handover.returning_to is not None
    receipts = runtime.shut_down(clients, weights, begun, outvoted=outvoted)
    newly_told = {client: receipts[client] for client in untold & receipts.keys()}
    record_verdicts(monitor, _verdicts(presence, newly_told))
    untold -= receipts.keys() | presence.retired
    return take_back_if_due(handover.write(folder, untold=sorted(untold)), folder)


def _verdicts(presence: Presence, receipts: Mapping[int, Receipt]) -> dict[str, Judgement]:
    """By site, the receipts that hold a verdict."""
    return {
        presence.name(client): receipt
        for client, receipt in sorted(receipts.items())
        if isinstance(receipt, Judgement)
    }
