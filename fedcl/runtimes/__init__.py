"""Where clients run."""

from fedcl.runtimes.launch import describe, launch

__all__ = ["describe", "launch"]
