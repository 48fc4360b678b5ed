"""Asks a server whether it is there, through gRPC's standard health service."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedcl.core.errors import RunError
from fedcl.runtimes.remote.transport.channel import distrust, open_channel
from fedcl.runtimes.remote.transport.credentials import Credentials

PATIENCE_S = 5.0


def check(address: str, own: Credentials) -> None:
    with open_channel(address, own) as channel:
        try:
            stub = health_pb2_grpc.HealthStub(channel)
            stub.Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE_S)
        except grpc.RpcError as error:
            reason = distrust(error, address, own) or f"no server answers at {address}"
            raise RunError(reason) from None
