"""Clients on Ray actors. Ray itself is imported only by `session`, once its switches are set."""

from fedcl.runtimes.ray.options import RayOptions, RuntimeChoice, ray_options
from fedcl.runtimes.ray.runtime import RayRuntime
from fedcl.runtimes.ray.session import RaySession, connect

__all__ = ["RayOptions", "RayRuntime", "RaySession", "RuntimeChoice", "connect", "ray_options"]
