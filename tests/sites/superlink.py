"""`flwr run` on a real SuperLink and its SuperNodes, on loopback."""

import socket
from contextlib import suppress

from tests.sites.processes import cold, hurried, script
from tests.sites.rig import free_port

RELAY = """#!/bin/sh
printf '%s\\n' "$FLWR_HOME" "$@" > "$0.$$" && mv "$0.$$" "$0.$$.call"
"""
"""Stands in for `flwr-clientapp`, and leaves the call for the test to make without the imports."""


def flwr_run(processes, tmp_path, app, run, nodes):
    """Run `app` with the config `run`, on a node for each config in `nodes`. Returns its log."""
    port = free_port()
    address, quiet = f"127.0.0.1:{port}", {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    processes.env |= quiet | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    processes.env["FLWR_SUPEREXEC_TASK_POLL_INTERVAL"] = "0.3"
    (relay := tmp_path / "relay").mkdir()
    (relay / "flwr-clientapp").write_text(RELAY)
    (relay / "flwr-clientapp").chmod(0o755)
    link = processes.start(
        "flower-superlink",
        "--insecure",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--disable-runtime-dependency-installation",
        FLWR_HOME=tmp_path / "link",
    )
    for client, config in enumerate(nodes):
        processes.start(
            "flower-supernode",
            "--insecure",
            "--superlink",
            address,
            "--host",
            "127.0.0.1",
            "--port",
            free_port(),
            "--node-config",
            config,
            FLWR_HOME=tmp_path / f"node-{client}",
            PATH=f"{relay}:{processes.env['PATH']}",
            how=hurried,
        )
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{address}"\ninsecure = true\n'
    )

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    processes.until(listens, link)
    submitted = processes.start(
        "flwr", "run", app, "test", "--stream", "--run-config", run, FLWR_HOME=tmp_path / "user"
    )
    apps = []

    def relayed_to_the_end():
        for call in relay.glob("*.call"):
            home, *arguments = call.read_text().splitlines()
            call.unlink()
            how = script if apps else cold
            apps.append(processes.start("flwr-clientapp", *arguments, how=how, FLWR_HOME=home))
        return not submitted.running

    processes.until(relayed_to_the_end, link)
    assert submitted.wait() == 0
    return submitted.output
