"""The coordinator: one loop that plays any schedule, on a virtual clock or a real one."""

from fedcl.server.conduct import conduct
from fedcl.server.plan import Plan

__all__ = ["Plan", "conduct"]
