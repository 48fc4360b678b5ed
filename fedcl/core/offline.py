"""Switches that keep Flower and Ray from making connections that the user did not ask for."""

import os
from pathlib import Path

RAY_UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


def silence_flower() -> None:
    """Turn off Flower's telemetry and update check, and the count of loads that Flower Datasets
    sends to Hugging Face even for local files. Each reads these when it is imported."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def quiet_ray() -> dict[str, str]:
    """The environment in which Ray reports to no one, and looks up no address of its own."""
    return {
        # Under `uv run`, Ray would pack the working folder and install every package again.
        RAY_UV_SWITCH: os.environ.get(RAY_UV_SWITCH, "0"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def confine_ray(home: Path) -> dict[str, str]:
    """The environment for a private Ray that stays on loopback and reports to no one.

    A Ray head asks the cloud metadata addresses where it runs, unless its HOME holds an empty
    cluster description. So `home` becomes its HOME, and is given one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return quiet_ray() | {"HOME": str(home), "USERPROFILE": str(home)}
