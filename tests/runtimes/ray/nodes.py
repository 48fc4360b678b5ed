"""Run by `test_cluster` inside namespaces of its own: two Ray nodes on a wire that leads nowhere.

Every process here ends with this one, which is the first of its PID namespace.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from fedcl.core.offline import confine_ray

HEAD, OTHER, PORT = "192.0.2.1", "192.0.2.2", 6379


def sh(line, **options):
    return subprocess.run(line, shell=True, check=True, **options)


def environment(home):
    return os.environ | confine_ray(Path(home)) | {"RAY_worker_niceness": "0"}


def start(address):
    """`ray start`, allowed several nodes, and told its address so that it looks none up."""
    script = (
        "from ray._private import ray_constants, services; from ray.scripts.scripts import main; "
        "ray_constants.ENABLE_RAY_CLUSTER = True; "
        f"services.node_ip_address_from_perspective = lambda *_: {address!r}; main()"
    )
    return (
        f"{shlex.join([sys.executable, '-c', script])} start --node-ip-address {address} "
        "--num-cpus 1 --object-store-memory 100000000 --disable-usage-stats"
    )


def main(scenario, out):
    # Ray's sockets need a short path, and its files go with this mount.
    sh("mount -t tmpfs none /mnt && mkdir /mnt/head /mnt/other && ip link set lo up")
    other = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-c", "echo; exec sleep 3600"], stdout=subprocess.PIPE
    )
    other.stdout.readline()
    there = f"nsenter --target {other.pid} --net --mount"
    sh(f"ip link add name head type veth peer name other netns {other.pid}")
    sh(f"ip address add {HEAD}/24 dev head && ip link set head up")
    for step in ("link set lo up", f"address add {OTHER}/24 dev other", "link set other up"):
        sh(f"{there} ip {step}")
    # The second node has neither the scenario nor the module beside it.
    sh(f"{there} mount -t tmpfs none {shlex.quote(str(scenario.parent))}")

    head = f"--head --port {PORT} --include-dashboard false --temp-dir /mnt/ray"
    for line, home in (
        (f"{start(HEAD)} {head}", "/mnt/head"),
        (f"{there} {start(OTHER)} --address {HEAD}:{PORT}", "/mnt/other"),
    ):
        # Ray gives a node a fixed time to start, which a busy machine can miss.
        why = "tail -n 25 /mnt/ray/session_latest/logs/raylet*.*"
        sh(f"{line} || {{ {why}; {line}; }}", env=environment(home))
    from fedcl.cli import main as fedcl

    where = ["--runtime", "ray", "--ray-address", f"{HEAD}:{PORT}", "--device", "cpu"]
    status = fedcl(["run", str(scenario), "--out", str(out), *where])
    wire = json.loads(sh("ip -json -stats link show head", capture_output=True).stdout)
    (out.parent / "wire.json").write_text(json.dumps(wire[0]["stats64"]))
    return status


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
