"""Privacy for each row or group. Clients add the noise, by DP-SGD or to their sums."""

from collections import defaultdict

import numpy as np

from fedcl.data import Indices
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.protection import Draw, Payments, Protection


def protection(mechanism: Mechanism) -> Protection:
    """The scenario's sampler chooses the clients, and those that the budget covers get a job."""

    def sampler(draw: Draw, payments: Payments) -> Indices:
        online = draw.online[~draw.merged[draw.online]] if mechanism.once else draw.online
        by_task = defaultdict(list)
        for client in draw.by_scenario(online).tolist():
            by_task[mechanism.task(client, draw.positions[client])].append(client)
        covered = []
        for task, clients in by_task.items():
            covered += payments.pay_for_uploads(draw.round, task, clients)
        return np.array(sorted(covered), np.int64)

    # A strategy that takes no step adds the noise to its own sums: see `sums.py`.
    return Protection(sampler=sampler, gradient=None if mechanism.once else mechanism)
