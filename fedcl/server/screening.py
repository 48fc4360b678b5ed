"""Turns uploads into updates, and finds those that must not be merged."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedcl.client.method import dense
from fedcl.core.tensors import all_finite
from fedcl.network import WEIGHTS, Payload
from fedcl.server.flight import Flight
from fedcl.server.plan import Plan
from fedcl.strategies.ragged import out_of_bounds
from fedcl.strategies.server import Server, Update

NOT_FINITE = "it holds NaN or inf"


def screen(
    plan: Plan, server: Server, version: int, flights: Sequence[Flight]
) -> dict[int, Update | str]:
    """By serial number, each upload's update, or else what is wrong with it."""
    channel = plan.scenario.compression.channel("up")
    found: dict[int, Update | str] = {}
    sound: dict[int, Update] = {}
    for flight in flights:
        job, reply, start = flight.job, flight.reply, flight.download
        if reply is None or not reply.examples:
            continue
        reference = None if plan.strategy.serverless else start
        try:
            payload = {n: channel.decode(n, e, reference) for n, e in reply.parcel.items()}
        except ValueError as error:
            found[job.serial] = f"it cannot be decoded ({error})"
            continue
        if WEIGHTS in payload and (settled := plan.layout.settled(job.position)):
            # These did not travel, and a strategy expects every update to be a whole model.
            final = {name: value for name, value in server.weights.items() if name in settled}
            payload[WEIGHTS], start = {**payload[WEIGHTS], **final}, start | final
        fault = _fault(plan, server, payload)
        if fault or not math.isfinite(reply.loss):
            found[job.serial] = fault or NOT_FINITE
            continue
        task, staleness = plan.roster.orders[job.client][job.position], version - flight.version
        sound[job.serial] = Update(
            job.client, payload, reply.examples, staleness, start, reply.loss, task
        )
    finite = all_finite([update.payload for update in sound.values()])
    for (serial, update), fine in zip(sound.items(), finite, strict=True):
        found[serial] = update if fine else NOT_FINITE
    return found


def _fault(plan: Plan, server: Server, payload: Payload) -> str | None:
    if plan.bounds is None or WEIGHTS not in payload:
        return plan.strategy.fault(server, payload)
    # The bounds say what shapes the weights may have, and the strategy checks all the rest.
    if found := out_of_bounds(payload[WEIGHTS], plan.bounds, plan.layout.dtype):
        return f"in its '{WEIGHTS}', {found}"
    return plan.strategy.fault(replace(server, weights=dense(payload, WEIGHTS)), payload)
