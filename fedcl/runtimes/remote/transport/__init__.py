"""Flower's messages over gRPC with mutual TLS. It knows nothing of training, and needs no torch."""
