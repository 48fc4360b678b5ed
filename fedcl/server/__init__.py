"""The coordinator: one loop that plays any schedule, on a virtual clock or a real one."""

from fedcl.server.conduct import conduct, is_finished, reopen
from fedcl.server.plan import Plan

__all__ = ["Plan", "conduct", "is_finished", "reopen"]
