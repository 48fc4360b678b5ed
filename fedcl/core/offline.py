"""Switches that keep Flower and Ray from making connections that the user did not ask for."""

import os


def silence_flower() -> None:
    """Turn off Flower's telemetry and update check. It reads these when it is imported."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
