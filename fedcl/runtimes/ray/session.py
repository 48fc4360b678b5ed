"""Starting a private Ray or joining a cluster, and how many workers it has room for."""

import logging
import math
import os
import signal
import site
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.core.machine import usable_cpus
from fedcl.core.offline import RAY_UV_SWITCH, confine_ray, quiet_ray
from fedcl.data.store import data_folder
from fedcl.runtimes.ray.options import RayOptions

REACH_S = 10
_NICENESS = "RAY_worker_niceness"
_SOCKET_FOLDER = 12
"""Ray keeps sockets in its folder, and their paths leave about this many characters for ours."""
WORKERS_ON_A_CARD = 4
"""Each holds the data and a CUDA context of its own, and a few keep a card busy."""


@dataclass(frozen=True)
class RaySession:
    """A connection to Ray, and the options for the workers that will run on it."""

    ray: Any
    """The module."""
    options: RayOptions
    private: bool
    environment: dict[str, str]
    """The environment variables that each worker passes to `adopt`."""

    def capacity(self, gpus: float) -> int:
        """How many workers fit on the nodes that are alive, whatever else may be using them."""
        needs = {"CPU": self.options.cpus, "GPU": gpus}
        workers = 0
        for node in self.ray.nodes():
            if node["Alive"]:
                has = node["Resources"]
                workers += min(_fit(has.get(k, 0), need) for k, need in needs.items() if need)
        return min(workers, usable_cpus()) if self.private else workers

    def size_pool(self, most: int, on_gpu: bool, note: Callable[[str], None]) -> tuple[int, float]:
        """How many workers to start, and each one's GPUs. No more than `most` can be kept busy."""
        options = self.options
        gpus = self.options.gpus
        wanted = min(options.workers or most, most)
        if gpus is None:
            cards = self.ray.cluster_resources().get("GPU", 0) if on_gpu else 0
            if cards and not options.workers:
                wanted = min(wanted, int(WORKERS_ON_A_CARD * cards))
            sharing = (
                math.ceil(max(1, min(wanted, self.capacity(0))) / cards) if cards else math.inf
            )
            gpus = math.floor(1e4 / sharing) / 1e4  # Ray counts in ten-thousandths
        room = self.capacity(gpus)
        where = "this machine" if self.private else "the Ray cluster"
        each = f"{options.cpus:g} CPUs and {gpus:g} GPUs"
        if not room:
            raise InputError(
                f"{where} has no room for a worker with {each}. See --ray-cpus and --ray-gpus."
            )
        if options.workers and room < wanted:
            note(f"Using {room} of {wanted} workers: {where} has room for no more, at {each} each.")
        return min(wanted, room), gpus


def _fit(has: float, need: float) -> int:
    """A fraction cannot span two CPUs or GPUs."""
    return int(has // need) if need >= 1 else int(has) * int(1 / need + 1e-9)


def adopt(environment: Mapping[str, str]) -> None:
    """Set the driver's environment variables in a worker.

    A node's own data folder wins, and the driver's is used only if it exists on the node.
    """
    for name, value in environment.items():
        if name != "FEDCL_DATA" or (name not in os.environ and Path(value).is_dir()):
            os.environ[name] = value


@contextmanager
def connect(options: RayOptions) -> Iterator[RaySession]:
    """Start a private Ray, or join a cluster, for the length of the block.

    If this process is connected to Ray already, that Ray is used and left running.
    """
    if find_spec("ray") is None:
        raise InputError(
            "--runtime ray needs Ray, which is in fedcl's extra 'ray'. In fedcl's folder, run: "
            'pip install ".[ray]"'
        )
    environment = {"FEDCL_DATA": str(data_folder(""))}
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        if options.address:
            raise InputError("this process is connected to a Ray already. Leave the address out.")
        yield RaySession(ray, options, private=False, environment=environment)
        return
    with ExitStack() as stack:
        if options.address:
            _reach(options.address)
            switches = quiet_ray()
            settings = dict[str, Any](address=options.address)
        else:
            home = stack.enter_context(_private_folder())
            # The user's own packages are found through HOME too.
            switches = confine_ray(Path(home)) | {"PYTHONUSERBASE": site.getuserbase()}
            # At Ray's usual low priority, workers all but stop beside any other busy process.
            switches[_NICENESS] = os.environ.get(_NICENESS, "0")
            environment |= dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))
            settings = {"address": "local", "num_cpus": usable_cpus(), "_temp_dir": home}
            settings["include_dashboard"] = False
        ray = stack.enter_context(_started(switches, settings))
        yield RaySession(ray, options, private=options.address is None, environment=environment)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    long = len(tempfile.gettempdir()) > _SOCKET_FOLDER and os.name == "posix"
    return tempfile.TemporaryDirectory(
        prefix="ray-", dir="/tmp" if long else None, ignore_cleanup_errors=True
    )


def _reach(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), REACH_S).close()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"no Ray cluster answers at {address}: {reason}") from None


@contextmanager
def _started(switches: dict[str, str], settings: dict[str, Any]) -> Iterator[Any]:
    with ExitStack() as stack:
        # Ray's processes inherit the environment as they start, so it can be put back at once.
        with _changed_environment(switches), _keeping_sigterm(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
            ray = import_module("ray")
            # Ray reads these switches when it is imported, which may have been long before.
            constants: Any = import_module("ray._private.ray_constants")
            uses_uv = switches[RAY_UV_SWITCH].lower() in ("1", "true")
            for name, value in {"ENABLE_RAY_CLUSTER": False, RAY_UV_SWITCH: uses_uv}.items():
                stack.callback(setattr, constants, name, getattr(constants, name))
                setattr(constants, name, value)
            stack.callback(ray.shutdown)
            try:
                ray.init(logging_level=logging.ERROR, log_to_driver=False, **settings)
            except Exception as error:  # Ray raises this very class when it times out
                if settings["address"] == "local":
                    raise InputError(f"Ray cannot start: {error}") from error
                raise InputError(
                    f"cannot join the Ray cluster at {settings['address']}: {error}. fedcl has to "
                    "run on one of its nodes, with the same versions of Python and Ray."
                ) from error
        yield ray


@contextmanager
def _changed_environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` puts a handler of its own in place, for good."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
