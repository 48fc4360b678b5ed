"""How many CPUs this process may use, which in a container is fewer than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every cgroup quota above this process."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 has one tree, whose line names no controller.
        tree, files = ("", ["cpu.max"])
        if controllers:
            tree, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / tree / level
            with suppress(OSError, ValueError):  # No such file, or a quota of "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota // period
