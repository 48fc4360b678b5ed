"""Decodes uploads, and finds those that must not be merged."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedcl.client.growing import growing
from fedcl.client.method import dense
from fedcl.core.tensors import all_finite
from fedcl.network import WEIGHTS, Payload
from fedcl.server.flight import Flight
from fedcl.server.plan import Plan
from fedcl.strategies import Server
from fedcl.strategies.ragged import out_of_bounds

NOT_FINITE = "it holds NaN or inf"


def screen(plan: Plan, server: Server, flights: Sequence[Flight]) -> dict[int, Payload | str]:
    """By serial number, each upload's payload, or else what is wrong with it."""
    channel = plan.scenario.compression.channel("up")
    found: dict[int, Payload | str] = {}
    sound: dict[int, Payload] = {}
    for flight in flights:
        if flight.reply is None or not flight.reply.examples:
            continue
        reference = None if plan.strategy.serverless else flight.download
        try:
            payload = {n: channel.decode(n, e, reference) for n, e in flight.reply.parcel.items()}
        except ValueError as error:
            found[flight.job.serial] = f"it cannot be decoded ({error})"
            continue
        if WEIGHTS in payload and (settled := plan.layout.settled(flight.job.position)):
            final = {name: value for name, value in server.weights.items() if name in settled}
            payload[WEIGHTS] = {**payload[WEIGHTS], **final}
        fault = _fault(plan, server, payload)
        if fault or not math.isfinite(flight.reply.loss):
            found[flight.job.serial] = fault or NOT_FINITE
        else:
            sound[flight.job.serial] = payload
    for (serial, payload), finite in zip(
        sound.items(), all_finite(list(sound.values())), strict=True
    ):
        found[serial] = payload if finite else NOT_FINITE
    return found


def _fault(plan: Plan, server: Server, payload: Payload) -> str | None:
    learner = growing(plan.methods)
    if learner is None or WEIGHTS not in payload:
        return plan.strategy.fault(server, payload)
    # The learner knows what shapes its weights may have, and the strategy all the rest.
    if found := out_of_bounds(payload[WEIGHTS], learner.bounds(plan.layout), plan.layout.dtype):
        return f"in its '{WEIGHTS}', {found}"
    return plan.strategy.fault(replace(server, weights=dense(payload, WEIGHTS)), payload)
