"""Flower's messages over gRPC with mutual TLS. It knows nothing of training, and needs no torch."""

import os

# gRPC's own log would repeat, in its words, each failure that we report in ours.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
